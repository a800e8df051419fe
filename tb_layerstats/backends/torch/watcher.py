"""What `watch` returns: it sets the listeners of `loop/` on a model, and takes them off again."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Mapping
from typing import ClassVar, NoReturn

import torch

from tb_layerstats.arguments import directory
from tb_layerstats.backends.torch import oversight
from tb_layerstats.backends.torch.arguments import Settings
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop import notes, steps
from tb_layerstats.backends.torch.loop.audit import LoopAudit
from tb_layerstats.backends.torch.loop.backward import BackwardPasses
from tb_layerstats.backends.torch.loop.by_hand import HandUpdates
from tb_layerstats.backends.torch.loop.calls import ModelCalls
from tb_layerstats.backends.torch.loop.capture import Capture
from tb_layerstats.backends.torch.loop.data import LoopData
from tb_layerstats.backends.torch.loop.early import EarlySigns
from tb_layerstats.backends.torch.loop.events import Events
from tb_layerstats.backends.torch.loop.growth import LargerCalls, StateGrowth
from tb_layerstats.backends.torch.loop.lines import LoopLines
from tb_layerstats.backends.torch.loop.listening import Listening
from tb_layerstats.backends.torch.loop.loss_calls import LossCalls
from tb_layerstats.backends.torch.loop.losses import StepLoss
from tb_layerstats.backends.torch.loop.numerics import NumericsCheck
from tb_layerstats.backends.torch.loop.optimizers import OptimizerUpdates
from tb_layerstats.backends.torch.loop.passes import BackwardRoots
from tb_layerstats.backends.torch.loop.recipe import RecipeListener
from tb_layerstats.backends.torch.loop.rollouts import Rollouts
from tb_layerstats.backends.torch.loop.start import Checkpoints, FirstPass, FirstSign, Start
from tb_layerstats.backends.torch.loop.study import TrainingBatches
from tb_layerstats.backends.torch.loop.tap import TorchTap
from tb_layerstats.backends.torch.loop.targets import TargetListener
from tb_layerstats.backends.torch.loop.trace import TraceListener
from tb_layerstats.backends.torch.loop.trust import GradientTrust
from tb_layerstats.backends.torch.loop.validation import ValidationPasses
from tb_layerstats.backends.torch.loop.window import WindowListener
from tb_layerstats.backends.torch.loop.wrappers import Wrappers
from tb_layerstats.backends.torch.model.reachability import is_abandoned
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.backends.torch.ranks.shards import RankInstrument
from tb_layerstats.backends.torch.ranks.steps import RankSteps
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors.scalars import held_if_single
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.recording import Recording
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.core.tap import StepSource
from tb_layerstats.core.training import LoopTraits, TrainingRun
from tb_layerstats.exiting import at_exit
from tb_layerstats.faults import Faults
from tb_layerstats.storage import files
from tb_layerstats.task.summary import Recipe

_NOT_NEEDED = {
    "step": "watch() counts the steps by itself. Leave the call of step() out.",
    "observe": "watch() sees the gradients by itself. Leave the call of observe() out.",
}


class Watcher(Recording):
    """See `watch`. A `trainer` says where it stands, and then ends the steps itself."""

    _live: ClassVar[list["Watcher"]] = []
    _inherited: ClassVar[list["Watcher"]] = []
    _stated_recipe = Recipe()
    """What a trainer says of itself."""
    is_held = False
    """Whether an optimizer is known to have held some of the parameters when it was set."""
    _kind_of_faults: ClassVar[type[Faults]] = Faults

    def __init__(
        self,
        model: object,
        log_dir: str | os.PathLike[str],
        settings: Settings,
        trainer: TrainingState | None = None,
    ) -> None:
        path = directory("log_dir", log_dir)
        # The working directory may have changed by the time that the process exits.
        self._path = path if files.is_remote(path) else os.path.abspath(path)
        self._ended_because = ""
        """Why it has closed, if the user did not ask for that."""
        self.faults = self._kind_of_faults()
        network = self._network = TorchNetwork(model, settings.options.selection)
        network.loss = settings.loss
        settings.check_against(network)
        ranks = self._ranks = Ranks()
        instrument = RankInstrument(network, settings.options, self.faults, ranks)
        if settings.data is not None:
            instrument.probes.read(settings.data, settings.batch_size)
        instrument.probes.can_listen = not network.rank
        if network.rank:
            instrument.probes.examples.clear()
        elif obstacle := network.obstacle_to_probing():
            instrument.probes.stop_probing(obstacle)
        elif network.is_built():
            instrument.probes.prepare()  # Wrong data must not end an earlier run.
        self._oversight = self._find_oversight()
        self._make_way()
        self._attach(instrument, ranks, settings, trainer)
        self._live.append(self)
        at_exit(self._close_at_exit)

    log = torch.compiler.disable(Recording.log)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_NEEDED.get(name, f"The recorder of watch() has no {name!r}."))

    def _attach(
        self,
        instrument: RankInstrument,
        ranks: Ranks,
        settings: Settings,
        trainer: TrainingState | None,
    ) -> None:
        network, options, has_trainer = self._network, settings.options, trainer is not None
        obstacle, network.scored_by = network.obstacle_to_probing(), settings.loss
        events = self._events = Events(self.faults)
        said = notes.Notes(self.faults, warns=not network.rank)

        calls = ModelCalls(network, events)
        roots = BackwardRoots(events, settings.scaler)
        backward = self._backward = BackwardPasses(network, events, roots)
        self._updates = OptimizerUpdates(network, events, settings.optimizer)
        may_be_by_hand = not has_trainer and settings.optimizer is None
        self._by_hand = HandUpdates(network, events) if may_be_by_hand else None

        trust = GradientTrust(network, backward, roots, ranks, said)
        numerics = NumericsCheck(backward) if options.check_numerics else None
        window = WindowListener(network, backward, said, roots, bool(options.statistics))
        trace = TraceListener() if options.trace else None
        source: StepSource | None = trace
        if trace and world_size() > 1:
            source = RankSteps(trace, network, ranks)
        recipe = RecipeListener(self._stated_recipe)
        tap = TorchTap(window, source, numerics, self._updates, said, recipe)
        rollouts, lines = Rollouts(calls), LoopLines(network)
        audit = self._audit = LoopAudit(network, ranks, rollouts)
        batches = TrainingBatches(network, tap, audit, calls)
        copies_examples = not (obstacle or network.rank or settings.data is not None)
        wanted = options.most_examples if copies_examples else 0
        capture = self._capture = Capture(network, instrument.probes, wanted, said)
        targets = None if network.rank else TargetListener(batches.study, capture, batches.keeper)
        loss_calls = LossCalls(
            settings.loss,
            events,
            calls,
            roots,
            lambda: (
                batches.wants_calls
                or capture.wants_targets
                or bool(targets and targets.is_listening)
            ),
        )

        self._writer = self._new_writer()
        traits = LoopTraits(has_callbacks=has_trainer, is_collective=network.is_sharded())
        self._limit = settings.limit or self._oversight.limit
        training = TrainingRun(
            instrument, tap, batches.study, self._writer, self._path, traits, limit=self._limit
        )
        self._training, training.batch_size = training, settings.batch_size
        writer = network.writer(files.join(self._path, "validation"), self.faults)
        self._validation = ValidationPasses(
            training, instrument, batches.study, writer, ranks, calls, capture, has_trainer
        )
        self._data = LoopData(
            training, network, calls, ranks, self._validation, batches.keeper, has_trainer
        )
        batches.study.audit_data = self._data.describe
        loss = StepLoss(
            training, network, trust, said, not has_trainer and settings.loss is not None
        )
        after_step = self._stop_at_limit if self._limit else self._flush
        self._counter = steps.StepCounter(
            training, events, ranks, calls, loss, not has_trainer, after_step
        )
        state = trainer or TrainingState(settings.initial_step)
        start = self._start = Start(
            training, state, network, events, backward, self._updates, self._give_up
        )

        # The order matters: an update by hand or a validation pass ends before the next step is
        # heard, the start is settled before gradients are kept, and the core hears last.
        listeners = (
            *(self._by_hand, self._validation, start, loss_calls, calls, self._updates),
            *(
                trust,
                backward,
                roots,
                numerics,
                trace,
                StateGrowth(network.reducer.memory, window.make_room),
                LargerCalls(network.reducer.memory, window.give_way, batches.keeper),
                window,
                tap,
                recipe,
                lines,
                rollouts,
                *rollouts.others,
                audit,
                *audit.helpers,
                batches,
                capture,
                *self._data.listeners,
                targets,
                loss,
            ),
            Listening(network, instrument.probes, tap, calls, self.faults),
            steps.MissingUpdates(said),
            steps.FirstStep(training, network, ranks, said),
            FirstPass(training, network),
            Checkpoints(training),
            FirstSign(self._oversight.on_training) if self._oversight.on_training else None,
            targets and EarlySigns(training, network, audit, targets),
            self._counter,
        )
        events.add(*filter(None, listeners))
        try:
            start.begin()
        except BaseException:
            events.close()
            raise
        backward.find_parameters()
        self._meet_ranks()
        if numerics:
            numerics.begin(network.nodes(), self.faults)
        calls.begin()
        with self.faults.guard(lines.part):
            lines.begin()
        self._updates.begin()
        loss_calls.begin()
        events.add(Wrappers(events))

    def _log(self, numbers: Mapping[str, object]) -> None:
        with self.faults.guard("logging"):
            self._end_update_by_hand()
            self._data.note_logs(numbers)
            if "val_loss" in numbers:  # It overrides what was inferred, which has to come first.
                self._validation.report()
            self._defer(self._counter.log(numbers))

    def _end_epoch(self, logs: Mapping[str, object]) -> None:
        self._end_update_by_hand()
        self._capture.stop()
        self._data.note_logs(logs)
        self._data.end_epoch()
        given = {name: held_if_single(value) for name, value in logs.items()}
        super()._end_epoch(self._validation.end() | given)

    def _record(self) -> None:
        self._catch_up()
        super()._record()

    def _catch_up(self) -> None:
        """Ends what only the next step would have shown to be over."""
        self._end_update_by_hand()
        self._validation.report()

    def _end_update_by_hand(self) -> None:
        if self._by_hand:
            with self.faults.guard(self._by_hand.part):
                self._by_hand.check()

    def _accepts(self, method: str) -> bool:
        """A loop must not fail over a recorder that it has not closed itself."""
        if self._ended_because:
            self.faults.warn(f"this recorder is closed: {self._ended_because}.", "closed")
        return not self._ended_because and super()._accepts(method)

    @property
    def _models(self) -> list[torch.nn.Module]:
        return [node.module for node in self._network.nodes() if node.parent is None]

    def _find_oversight(self) -> oversight.Oversight:
        return oversight.announce(self, self._path, self._models)

    def _meet_ranks(self) -> None:
        with self.faults.guard("meeting the other ranks"):
            self._ranks.connect([weight.layer for weight in self._network.weights()])

    def _new_writer(self) -> Writer:
        return self._network.writer(self._path, self.faults)

    def _make_way(self) -> None:
        if self._live:
            gc.collect()  # Garbage may be all that still refers to an earlier model.
        for other in list(self._live):
            with other.faults.guard("making way for a later watch()"):
                other._make_way_for(self)

    def _make_way_for(self, new: "Watcher") -> None:
        """A notebook's cell has run again, a sweep has gone on, or models take turns."""
        if set(map(id, self._models)) == set(map(id, new._models)):
            self._ended_because = f"a later watch() records the model, in {new._path}"
            if self._path != new._path:
                self.faults.warn(
                    f"the run in {self._path} ends here: {self._ended_because}. Call close() "
                    "first if that is what you mean.",
                    key="closed",
                )
            self.close()
        elif is_abandoned({id(p) for model in self._models for p in model.parameters()}, self):
            self._ended_because = "its model was dropped"
            self.close()
        elif self._path == new._path or self._updates.are_over:
            # It may be finished, and the new one may resume from its last weights.
            is_busy = self._training.is_waiting or self._updates.is_under_way
            if self._start.has_trained and not is_busy:
                self._record()

    @classmethod
    def _leave_to_parent(cls) -> None:
        """Runs in a forked child. It must free nothing, as it cannot use the parent's GPU."""
        for watcher in cls._live:
            watcher._events.mute()
        cls._inherited += cls._live
        cls._live.clear()

    def _stop_at_limit(self) -> None:
        self._flush()
        if self._limit and self._training.is_at_limit and not self._ended_because:
            self._ended_because = f"its {self._limit.steps:,} steps are over"
            with self.faults.guard("closing"):
                self.close()
            self._limit.on_reached()

    def _give_up(self) -> None:
        self.faults.warn(notes.SHARDED_LATER)
        self._ended_because = "the model was sharded after watch()"
        self._training.detach()
        self._close(interrupted=True)

    def _close_at_exit(self) -> None:
        with self.faults.guard("closing"):
            self._close(interrupted=hasattr(sys, "last_value") and not hasattr(sys, "ps1"))

    def _close(self, interrupted: bool) -> None:
        if self._is_closed or self.faults.is_inherited:
            return
        atexit.unregister(self._close_at_exit)
        self._live.remove(self)
        oversight.withdraw(self)
        try:
            with self.faults.guard("closing"):
                self._catch_up()
                if self._start.has_trained and not interrupted:  # No step may ever have ended.
                    self._training.take_directory()
                elif not (interrupted or self._ended_because) and self._start.is_untouched():
                    self._audit.note_end(self.is_held)
        finally:
            self._events.close()
            with contextlib.ExitStack() as afterwards:
                if self._oversight.on_closed:
                    afterwards.callback(self._oversight.on_closed)
                afterwards.callback(self._ranks.close)
                super()._close(interrupted or self._updates.is_under_way)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Watcher._leave_to_parent)
