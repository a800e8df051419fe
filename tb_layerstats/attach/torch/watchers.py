"""The watchers that are set without the program's asking."""

import dataclasses
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.attach.torch.loop import innermost_loop
from tb_layerstats.attach.torch.models import parameters_of
from tb_layerstats.attach.torch.restarts import FirstWeights
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.arguments import Settings
from tb_layerstats.backends.torch.loop.events import BackwardPass, Listener
from tb_layerstats.backends.torch.model.hooks import ModuleHook
from tb_layerstats.backends.torch.model.walk import by_key
from tb_layerstats.backends.torch.oversight import Oversight
from tb_layerstats.backends.torch.probe.graph import sources_of
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.trainers.common import TrainerWatcher
from tb_layerstats.backends.torch.watcher import Watcher
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.diagnosis.rules.not_optimized import PATIENCE
from tb_layerstats.faults import Faults
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.task.summary import Recipe

_MOST_PASSES, _MOST_CALLS = 64, 4096
"""A model that has not been updated after so many, and is not expected to be, fails its trial."""


class _HeldFaults(Faults):
    """Keeps its warnings back until `release`."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, str] | None = {}

    def warn(self, message: str, key: str | None = None) -> None:
        if self._held is None:
            return super().warn(message, key)
        self._held.setdefault(key or message, message)

    def release(self) -> None:
        held, self._held = self._held or {}, None
        for key, message in held.items():
            self.warn(message, key)


class _HeldWriter(EventWriter):
    """Leaves no trace until the run takes its directory, as the first step does."""

    def __init__(self, directory: str, faults: Faults) -> None:
        super().__init__(directory, faults)
        self._held = []

    def open_or_explain(self) -> None:
        pass


class _Trial(Listener):
    """Counts what happens to the model until its first update."""

    part = "waiting for the first update"

    def __init__(self, models: list[nn.Module], on_update: Callable[[Optimizer], None]) -> None:
        self.calls = self.passes = self.passes_in_training = self.other_passes = 0
        self._models, self._on_update = models, on_update

    def before_call(self) -> None:
        self.calls += 1

    def on_pass(self, backward: BackwardPass) -> None:
        if backward.reached:
            self.passes += 1
            self.passes_in_training += any(model.training for model in self._models)
        else:
            self.other_passes += 1

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.leave()
        self._on_update(optimizer)


class _Meeting(Listener):
    """Ranks pair their watchers by number, and a forward pass may be one rank's alone."""

    part = _Trial.part

    def __init__(self, meet: Callable[[], None]) -> None:
        self._meet = meet

    def before_autograd(self, roots: object, weights: object) -> None:
        self.leave()
        self._meet()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.before_autograd(None, None)


class LoopWatcher(Watcher):
    """It is on trial until the first update, and writes and says nothing if there is none."""

    faults: _HeldFaults
    _kind_of_faults = _HeldFaults

    def __init__(
        self,
        model: nn.Module | dict[str, nn.Module],
        log_dir: str,
        settings: Settings,
        oversight: Oversight,
        is_late: bool,
    ) -> None:
        """If it `is_late`, the first forward pass is over."""
        self.models = list(by_key(model).values())
        self.has_begun = self.has_failed_trial = False
        self.may_be_idle = False
        """Whether a model that is never updated is a fault to report, and no mere helper."""
        self.only_waits = False
        """It was set at a call without gradients, and gives way once anything begins to train."""
        self.reaches_inputs = False
        """Its first backward pass also gave gradients to what is no parameter."""
        self.thread = threading.get_ident()
        self._given, self._is_late = oversight, is_late
        self._first_call: tuple[int, object] | None = None
        self._loss_hook: ModuleHook | None = None
        self._first_weights: FirstWeights | None = None
        self._stage_began = 0
        self._has_new_optimizer = False
        self._trial = _Trial(self.models, self._on_first_update)
        self.refresh()
        super().__init__(model, log_dir, settings)
        self._events.add(self._trial)
        self._state = self._present_state()
        if settings.loss is not None:
            self._loss_hook = ModuleHook(self._mark, self.faults, self._trial.part)
            self._loss_hook.after(settings.loss)
        for each in (m for model in self.models for m in model.modules()):
            if private.has_been_called(each):
                self._events.send(Listener.on_data_parallel, each)

    @property
    def is_untried(self) -> bool:
        return not (self.has_begun or self._trial.passes)

    @property
    def step(self) -> int:
        return self._training.progress.step

    @property
    def has_lost_optimizers(self) -> bool:
        return self.is_held and self._updates.are_over

    @property
    def idle_passes(self) -> int:
        """The backward passes that were meant to train the model, if none has led to an update."""
        is_meant = self.may_be_idle and not (self.has_begun or self.reaches_inputs)
        return self._trial.passes_in_training if is_meant else 0

    @property
    def is_hopeless(self) -> bool:
        if self.is_untried and self._trial.other_passes > _MOST_PASSES:
            return True
        if self.has_begun or self.idle_passes or (self.is_held and self.may_be_idle):
            return False
        return self._trial.passes > _MOST_PASSES or self._trial.calls > _MOST_CALLS

    def refresh(self) -> None:
        """Notes the ids of the modules and of their parameters."""
        self.modules = {id(each) for model in self.models for each in model.modules()}
        self.keys = {id(each) for model in self.models for each in model.parameters()}

    def note_first_call(self, module: nn.Module) -> None:
        self._first_call = id(module), innermost_loop()

    def note_new_optimizer(self) -> bool:
        """Returns whether the next call has to be looked at. Some loops make one for each step."""
        self._has_new_optimizer |= self.has_begun and self.step > self._stage_began + 1
        self._stage_began = self.step
        return self._has_new_optimizer

    def has_started_over(self) -> bool:
        """Whether a new optimizer has come with weights that are untrained again."""
        is_due, self._has_new_optimizer = self._has_new_optimizer, False
        return bool(is_due and self._first_weights and self._first_weights.are_back())

    def end_unmeasured(self) -> None:
        """The weights are no longer those of its last step."""
        self._training.forget_the_latest_step()
        self.close()

    def was_set_too_soon(self, module: nn.Module) -> bool:
        """Whether the earlier calls only tried the model out, before it was ready to train."""
        if not self.is_untried:
            return False
        if self.only_waits:
            return True
        if self._first_call and self._first_call[0] == id(module):
            loop, self._first_call = self._first_call[1], None
            if loop != innermost_loop():
                return True
        is_wrapped = id(module) not in self.modules and private.wrapped_by(module) is not None
        return is_wrapped or (self._state is not None and self._state != self._present_state())

    def has_right_loss(self, root: torch.Tensor) -> bool:
        """Whether the loss module, if one was guessed, has made all of this pass's loss."""
        hook, self._loss_hook = self._loss_hook, None
        if hook:
            hook.remove()
        return not hook or any(node.metadata.get(id(self)) for node in sources_of(root))

    def note_scalers(self, scalers: list[torch.amp.GradScaler], root: torch.Tensor) -> None:
        """One of them has scaled the pass that is about to begin, perhaps unheard."""
        if len(scalers) == 1:
            self._events.send(Listener.on_scale, scalers[0], root)

    def join_update(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None:
        """The optimizer's `step` has been called already."""
        if self._is_late:
            self._backward.note_missed_pass()
        self._updates.enter(optimizer, args, kwargs)

    def dismiss(self) -> None:
        self.may_be_idle = False
        self.close()

    def end(self, is_interrupted: bool) -> None:
        with self.faults.guard("closing"):
            self._close(is_interrupted or (hasattr(sys, "last_value") and not hasattr(sys, "ps1")))

    def _find_oversight(self) -> Oversight:
        return self._given._replace(on_training=None)

    def _make_way(self) -> None:
        """`Runs` has seen to that."""

    def _make_way_for(self, new: Watcher) -> None:
        """`Runs.adopt` has seen to that."""

    def _meet_ranks(self) -> None:
        self._events.add(_Meeting(super()._meet_ranks))

    def _new_writer(self) -> Writer:
        is_silent = self._network.rank
        return super()._new_writer() if is_silent else _HeldWriter(self._path, self.faults)

    def _attach(self, *parts: Any) -> None:
        self._network.has_run = self._network.is_late = self._is_late
        super()._attach(*parts)

    def _present_state(self) -> list[tuple] | None:
        """None where a forward pass itself exchanges or makes parameters."""
        if not self._is_plain():
            return None
        parameters = (each for model in self.models for each in model.parameters())
        return [(id(each), each.device, private.version_of(each)) for each in parameters]

    def _is_plain(self) -> bool:
        parameters = (each for model in self.models for each in model.parameters())
        return not (self._network.is_sharded() or any(map(nn.parameter.is_lazy, parameters)))

    def _mark(self, args: tuple, result: object) -> None:
        for value in nested.tensors(result)[:1]:
            if value.grad_fn is not None:
                value.grad_fn.metadata[id(self)] = True

    def _on_first_update(self, optimizer: Optimizer) -> None:
        self._begin()
        self._stage_began = self.step
        if self.is_held:
            self._first_weights = FirstWeights(parameters_of(optimizer))

    def _begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self.faults.release()
            if self._given.on_training:
                self._given.on_training()

    def _close(self, interrupted: bool) -> None:
        if self._is_closed or self.faults.is_inherited:
            return
        if self._loss_hook:
            self._loss_hook.remove()
        if not (self.has_begun or interrupted):
            self._end_update_by_hand()
        if not (self.has_begun or interrupted) and self._shows_a_fault():
            self._begin()
            self._training.take_directory()
        if not self.has_begun:
            self._training.forget_the_start()
        super()._close(interrupted or not self.has_begun)

    def _report(self) -> None:
        if self.has_begun:  # The user has never heard of a model that was only tried.
            super()._report()

    def _shows_a_fault(self) -> bool:
        """Whether the rule `not_optimized` may have something to say of it."""
        if self._trial.passes:
            return self.idle_passes >= PATIENCE
        is_awaited = self.may_be_idle and self.is_held and self._trial.calls >= PATIENCE
        return is_awaited and all(model.training for model in self.models)


class TrainersWatcher(TrainerWatcher):
    """A new trainer counts from 0 again, so `earlier` steps of the same run are added."""

    def __init__(
        self,
        model: nn.Module,
        log_dir: str,
        settings: Settings,
        oversight: Oversight,
        state: TrainingState,
        recipe: Recipe,
        earlier: tuple[int, int],
    ) -> None:
        """`earlier` has the steps and the epochs."""
        self.model, self.thread = model, threading.get_ident()
        self._given, self._earlier_steps = oversight, earlier[0]
        state = dataclasses.replace(
            state,
            step=(state.step or 0) + earlier[0],
            epoch=(state.epoch or 0) + earlier[1],
            last_step=state.last_step and state.last_step + earlier[0],
        )
        super().__init__(model, log_dir, settings, state, recipe)

    @property
    def position(self) -> tuple[int, int]:
        return self._training.progress.step, self._training.progress.epoch

    def reach(self, step: int) -> None:
        super().reach(step + self._earlier_steps)

    def _find_oversight(self) -> Oversight:
        return self._given

    def _make_way(self) -> None:
        """`Runs` has seen to that."""
