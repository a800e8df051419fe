"""The `Recorder` that `watch` returns, which counts steps by itself."""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any, ClassVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tb_layerstats.arguments import directory
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop import notes, updates
from tb_layerstats.backends.torch.loop.arguments import check_against
from tb_layerstats.backends.torch.loop.capture import Capture
from tb_layerstats.backends.torch.loop.tap import HookTap
from tb_layerstats.backends.torch.loop.validation import ValidationPasses
from tb_layerstats.backends.torch.model.conventions import is_sequence_first
from tb_layerstats.backends.torch.model.hooks import Listener
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.ranks.shards import RankInstrument
from tb_layerstats.backends.torch.ranks.steps import RankSteps
from tb_layerstats.backends.torch.ranks.store import Ranks, world_size
from tb_layerstats.backends.torch.task.audit import Habits
from tb_layerstats.backends.torch.task.batches import ValidationBatches, count_inputs
from tb_layerstats.backends.torch.task.graph import call_behind
from tb_layerstats.backends.torch.task.source import TorchTask
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.scalars import OverRanks, held, held_if_single
from tb_layerstats.core import resume
from tb_layerstats.core.options import Options
from tb_layerstats.core.precision_recall import Head
from tb_layerstats.core.timeline import Mode
from tb_layerstats.core.variables import fingerprint
from tb_layerstats.faults import Faults
from tb_layerstats.recorder import Recorder
from tb_layerstats.storage import files

_MOST_CHECKS = 8
"""Checking an optimizer takes a while, and some loops make one for every step."""
_PATIENCE = 1000
"""Backward passes without an update, after which none will come."""


class Watcher(Recorder):
    """See `watch`."""

    _live: ClassVar[list["Watcher"]] = []
    _counts_updates: ClassVar[bool] = True
    """Without it, something else has to call `advance`."""
    _tap: HookTap
    _instrument: RankInstrument

    def __init__(
        self,
        model: object,
        log_dir: str | os.PathLike[str],
        loss: nn.Module | None,
        optimizer: Optimizer | None,
        scaler: Any,
        **keywords: Any,
    ) -> None:
        self._loss_module, self._optimizer, self._scaler = loss, optimizer, scaler
        self._given = {name for name, value in keywords.items() if value is not None}
        self._ranks: Ranks | None = None
        self._hooks: list[RemovableHandle] = []
        self._validation: ValidationPasses | None = None
        """It is there from the first step on."""
        self._ended_because = ""
        """Set where it has closed without the user's asking."""
        self._round: Container[int] | None = None
        """The scaler's round in which the step under way had a backward pass."""
        self._backwards = self._optimizers_met = 0
        self._has_called = self._has_updated = self._has_stepped = False
        self._is_copying = True
        self._process = os.getpid()
        path = directory("log_dir", log_dir)
        # The working directory may have changed by the time that the process exits.
        path = path if files.is_remote(path) else os.path.abspath(path)
        super().__init__(path, model, **keywords)

    def step(self) -> None:
        """Not for a watched model, whose steps are its optimizer's updates."""
        raise TypeError("watch() counts the steps by itself. Leave the call of step() out.")

    @torch.compiler.disable
    def log(self, *, loss: object) -> None:
        if self._has_ended("log"):
            return
        with self._instrument.faults.guard("following the loss"):
            self._catch_up()
            self.study_loss(loss)
        super().log(loss=held(loss))

    def study_loss(self, loss: object) -> None:
        """Without a loss module, the graph behind the value may show outputs and targets."""
        keeps = self._tap.mode != Mode.CLOSED
        is_wanted = self._loss_module is None and (keeps or self._study.training.wants_targets)
        if is_wanted and isinstance(loss, torch.Tensor) and (call := call_behind(loss)):
            self._count(self._task.take(call, keeps))

    def end_epoch(self, logs: Mapping[str, Any] | None = None) -> None:
        if self._has_ended("end_epoch"):
            return
        self._notice_skipped_step()
        self._stop_copying()
        self._training.timeline.appointments.steps.pop("validation", None)
        if isinstance(logs, Mapping | None):
            logs = self._end_validation() | {k: held_if_single(v) for k, v in (logs or {}).items()}
        super().end_epoch(logs)

    def record(self) -> None:
        if self._has_ended("record"):
            return
        self._catch_up()
        super().record()

    def advance(self, steps: int = 1) -> None:
        """Ends that many steps."""
        with self._instrument.faults.guard("counting a step"):
            self._report_validation()
            if not self._has_stepped:
                self._end_first_step()
            training, self._round, self._backwards = self._training, None, 0
            logs = self._take_logs()
            own_loss = logs.get("loss")
            if logs and self._ranks:
                logs["loss"] = OverRanks(self._ranks, f"loss/{training.step}", logs["loss"])
            training.advance(steps, logs, own_loss)
            self._capture.end_pass()
            if self._is_copying and (self._capture.is_full or training.journal.last):
                self._stop_copying()
                training.record_initial()
            if not self._counts_updates and training.timeline.at_expected_epoch_end:
                training.anticipate_epoch_end()
            training.prepare()
            self._tap.may_have_missed = False

    def _instrument_for(self, models: object, options: Options) -> RankInstrument:
        network = self._network = TorchNetwork(models, options.selection)
        network.loss = self._loss_module
        check_against(network, options, self._optimizer)
        return RankInstrument(network, options, Faults())

    def _begin(self, step: int) -> None:
        network, faults, tap = self._network, self._instrument.faults, self._tap
        probes, obstacle = self._instrument.probes, network.obstacle_to_probing()
        if obstacle or network.rank:
            probes.examples.clear()
        elif network.is_built():
            probes.prepare()  # Wrong data must not end an earlier run.
        for other in list(self._live):
            if other._is_superseded_by(self):
                other._ended_because = "a later watch() has taken its place"
                other.close()
        self._copies_examples = not (obstacle or network.rank or "data" in self._given)
        wanted = self._instrument.options.most_examples if self._copies_examples else 0
        self._capture = Capture(network, probes, wanted, faults, self._on_call, self._on_result)
        assert self._instrument.study
        self._study = self._instrument.study
        self._task = cast(TorchTask, self._study.source)
        self._habits = self._task.habits = Habits(network, lambda: self._training.step)
        self._held_out = ValidationBatches(self._study.validation, faults)
        if len(network.models) == 1:
            self._capture.on_inputs = functools.partial(count_inputs, self._study.training)
        self._updates = updates.Updates(
            network, self._optimizer, faults, self._before_update, self._after_update
        )
        if tap.steps:
            self._updates.on_other = tap.steps.note_other_update
        self._optimizer = None  # `Updates` notices when the loop drops it.
        self._is_built, self._is_sharded = network.is_built(), network.is_sharded()
        tap.scaler, tap.on_backward = self._scaler, self._on_backward
        tap.keeps_every_step = self._scaler is not None
        tap.withheld = network.rank > 0 and not self._is_sharded
        tap.count_steps = lambda: updates.steps_of(self._updates.leader)
        self._first_step = step if "initial_step" in self._given else None
        self._fingerprint = self._present_fingerprint()
        self._restart()
        if obstacle:
            self._explain("probe", notes.no_activations(obstacle))
        if world_size() > 1:
            with faults.guard("meeting the other ranks"):
                self._ranks = self._instrument.ranks = Ranks([w.layer for w in network.weights()])
        self._capture.begin()
        self._updates.begin()
        if self._loss_module is not None:
            self._listen_to(self._loss_module, self._on_loss)
        self._live.append(self)
        atexit.register(self._close_at_exit)

    def _listen_to(self, module: nn.Module, hear: Callable[..., None]) -> None:
        if not isinstance(module, torch.jit.ScriptModule):
            listener = Listener(hear, self._instrument.faults, "following the loss")
            self._hooks.append(module.register_forward_hook(listener, with_kwargs=True))

    def _restart(self) -> None:
        """Finds the step to start from. A checkpoint may be loaded until the first update."""
        recorded = self._earlier_records() if self._first_step != 0 else []
        moments = [record.moment for record in recorded]
        if self._first_step is None:
            counted = updates.steps_of(self._updates.leader)
            start = resume.from_the_logs(moments, lambda: self._fingerprint, counted, 0, 0)
        else:
            epochs = [moment.epoch for moment in moments if moment.step <= self._first_step]
            start = resume.Start(self._first_step, max(epochs, default=0))
        # Every rank has to send its shards for the first record, or none.
        self._start(start, recorded if start.step and not self._is_sharded else [])
        self._training.prepare()
        self._tap.may_have_missed = False

    def _present_fingerprint(self) -> int:
        network = self._network
        chosen = (w for w in network.weights() if network.selection.selects(w.layer, w.name))
        return fingerprint(network.reducer, (weight.read() for weight in chosen))

    def _on_call(self) -> None:
        self._catch_up()
        if self._has_called or self._has_stepped:
            return
        self._has_called = True
        if self._network.is_sharded() != self._is_sharded:
            self._instrument.faults.warn(notes.SHARDED_LATER)
            self._ended_because = "the model was sharded after watch()"
            self._training.forget_initial()
            return self._close(interrupted=True)
        self._tap.find_parameters()
        earlier, self._fingerprint = self._fingerprint, self._present_fingerprint()
        if earlier != self._fingerprint and self._training.journal.last is None:
            self._restart()
        self._network.has_run = True

    def _on_result(self) -> None:
        if not self._is_built:
            self._is_built = self._network.is_built()
            self._tap.find_parameters()

    def _on_loss(self, args: tuple, kwargs: dict[str, object], result: object) -> None:
        value = next(iter(nested.tensors(result)), None)
        if value is None or private.in_backward():
            return
        loss, keeps = self._loss_module, self._tap.mode != Mode.CLOSED
        if is_training := torch.is_grad_enabled():
            self.log(loss=value)
            if not (keeps or self._is_copying or self._study.training.wants_targets):
                return self._habits.note_loss()
        arguments = nested.tensors((args, kwargs))
        if is_training:
            self._count(self._task.hear(arguments, keeps))
            if self._is_copying and len(arguments) > 1 and heads.takes_targets(loss):
                self._capture.pair(loss, *arguments[:2])
        elif self._validation:
            self._notice_skipped_step()
            self._validation.add(loss, arguments, value)
            if self._study.validation.wants_inputs or self._study.validation.wants_targets:
                self._held_out.add(self._entrance, arguments)

    def _count(self, targets: torch.Tensor | None) -> None:
        self._habits.note_loss()
        if targets is not None:
            self._study.training.add_targets(targets)

    def _on_backward(self) -> None:
        self._updates.note_backward()
        self._capture.end_pass()
        self._catch_up()
        if self._scaler is not None and self._counts_updates:
            self._round = private.scaler_round(self._scaler)
        self._backwards += 1
        self._habits.note_backward()
        if self._backwards >= _PATIENCE and not self._has_updated:
            self._explain("updates", notes.NO_UPDATES)
            self._losses.clear()

    def _before_update(self, optimizer: Optimizer, has_closure: bool, is_new: bool) -> None:
        self._report_validation()
        if is_new:
            self._tap.find_parameters()
            self._habits.note_optimizer(optimizer)
            self._optimizers_met += 1
            if self._optimizers_met <= _MOST_CHECKS:
                self._check_gradients(optimizer)
        if not (self._has_updated or self._has_stepped):
            resumes = self._first_step is None and updates.steps_of(self._updates.leader) > 0
            self._network.has_run |= not has_closure
            if resumes and self._training.journal.last is None:
                self._restart()
        self._has_updated = True
        self._tap.notes.pop("updates", None)
        self._tap.begin_update(optimizer, has_closure)

    def _after_update(self, optimizer: Optimizer, is_step: bool) -> None:
        with self._instrument.faults.guard("collecting gradients"), torch.no_grad():
            self._tap.end_update(optimizer)
        self._habits.note_update(optimizer)
        if is_step and self._counts_updates:
            self.advance()

    def _check_gradients(self, optimizer: Optimizer) -> None:
        """Withholds them unless they are known to be the true ones."""
        is_scaled, is_averaged = updates.find_helpers(updates.keys_of(optimizer))
        narrow = any(w.tensor.dtype == torch.float16 for w in self._network.weights())
        if self._scaler is None and (is_scaled or narrow or self._capture.uses_float16):
            self._tap.withheld = True
            self._explain("scale", notes.MAYBE_SCALED)
        if world_size() > 1 and not (is_averaged or self._is_sharded):
            self._tap.withheld = True
            self._explain("average", notes.NOT_AVERAGED)

    def _end_first_step(self) -> None:
        self._has_stepped = True
        counts_skips = self._counts_updates and self._scaler is not None
        self._tap.always_listens = counts_skips or self._tap.steps is not None
        if not self._has_updated and self._scaler is None:
            self._explain("updates", notes.NO_UPDATES)
        if self._ranks and not self._ranks.all_watch():
            self._ranks = None
            self._tap.notes["ranks"] = notes.ALONE
        self._habits.ranks, self._entrance = self._ranks, self._capture.entrance
        if isinstance(self._tap.steps, RankSteps):
            self._tap.steps.ranks = self._ranks
        # Shards come only when every rank measures, and one rank may validate alone.
        is_free = "schedule" not in self._given and not self._is_sharded
        self._validation = ValidationPasses(
            self._training, self._path, self._ranks, is_free, self._validated_head
        )
        # The batch size is clear if each backward pass followed one call, with examples first.
        sizes, nodes = self._capture.sizes, self._network.nodes()
        is_clear = len(sizes) == self._backwards and len(self._network.models) == 1
        if (
            is_clear
            and not self._batch_size
            and not any(is_sequence_first(n.module) for n in nodes)
        ):
            self._training.timeline.batch_size = sum(sizes) * world_size()

    def _catch_up(self) -> None:
        """For when the next step turns out to have begun."""
        self._notice_skipped_step()
        self._report_validation()

    def _notice_skipped_step(self) -> None:
        """A scaler has no hooks. A round of it that ended without an update was a skipped step."""
        ended = self._round
        if ended is not None and ended is not private.scaler_round(self._scaler):
            self._round, leader = None, self._updates.leader
            if ended and (leader is None or id(leader) in ended):
                self.advance()

    def _validated_head(self) -> Head | None:
        """The output that calls of the loss score, if there can be no doubt."""
        if not self._losses:  # Otherwise a step is under way, and more examples are to come.
            self._stop_copying()
            self._training.record_initial()
        found = [head for probe in self._instrument.probes.ready for head in probe.heads]
        is_clear = len(found) == 1 and self._capture.one_loss_a_call
        selected = is_clear and self._network.selection.selects(*found[0].output.key)
        return found[0] if selected else None

    def _end_validation(self) -> dict[str, object]:
        logs = self._validation.end() if self._validation else {}
        if logs:
            self._held_out.end_pass()
        return logs

    def _report_validation(self) -> None:
        if logs := self._end_validation():
            self._training.add_logs(logs)

    def _stop_copying(self) -> None:
        if not (self._is_copying and self._has_stepped):
            return
        self._is_copying, failure = False, self._capture.failure
        self._capture.stop()
        if self._copies_examples and not self._capture.has_examples:
            sentence = notes.no_activations(failure, "Pass data=.") if failure else notes.NO_CALLS
            self._explain("probe", sentence)

    def _explain(self, topic: str, sentence: str) -> None:
        self._tap.notes[topic] = sentence
        if not self._network.rank:
            self._instrument.faults.warn(sentence)

    def _has_ended(self, method: str) -> bool:
        """A loop must not fail over a recorder that it has not closed itself."""
        if self._ended_because:
            self._instrument.faults.warn(f"this recorder is closed: {self._ended_because}.")
        else:
            self._open(method)
        return bool(self._ended_because)

    def _is_superseded_by(self, new: "Watcher") -> bool:
        """A notebook's cell has run again, or a sweep has gone on to its next model."""
        mine, theirs = (
            {id(node.module) for node in each._network.nodes() if node.parent is None}
            for each in (self, new)
        )
        same_place = self._path == new._path
        return same_place or mine == theirs or self._updates.are_over

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:
            with self._instrument.faults.guard("closing"):
                self._close(interrupted=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))

    def _close(self, interrupted: bool) -> None:
        if self._closed:
            return
        atexit.unregister(self._close_at_exit)
        self._live.remove(self)
        try:
            with self._instrument.faults.guard("closing"):
                self._catch_up()
                if self._backwards and not self._has_updated:
                    self._explain("updates", notes.NO_UPDATES)
        finally:
            self._updates.end()
            self._habits.end()
            self._held_out.end()
            self._capture.end()
            while self._hooks:
                self._hooks.pop().remove()
            super()._close(interrupted or self._updates.is_under_way)
