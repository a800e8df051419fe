"""Decides when a step has ended, and tells the listeners and the core."""

from collections.abc import Container

import torch
from torch import nn

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop import notes
from tb_layerstats.backends.torch.loop.events import Events, Listener, Update
from tb_layerstats.backends.torch.loop.optimizers import OptimizerUpdates
from tb_layerstats.backends.torch.model.conventions import is_sequence_first
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.examples import Call
from tb_layerstats.backends.torch.ranks.mean import OverRanks
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors.scalars import held
from tb_layerstats.core.measurement import Mean
from tb_layerstats.core.training import TrainingRun

_PART = "counting a step"
_PATIENCE = 1000
"""Backward passes without an update, after which none will come."""


class StepCounter(Listener):
    """Sends `on_step_end` and `on_step_begin`. It has to be the last to hear of an update."""

    part = _PART

    def __init__(
        self, training: TrainingRun, events: Events, ranks: Ranks, counts_updates: bool
    ) -> None:
        """Without `counts_updates`, a trainer calls `end_steps`."""
        self._training, self._events, self._ranks = training, events, ranks
        self._counts_updates = counts_updates
        self._losses: list[object] = []
        self._backwards = 0

    def on_loss(self, value: object) -> None:
        self._losses.append(held(value))

    def on_backward(self) -> None:
        self._backwards += 1
        if self._backwards > _PATIENCE:  # No step may ever end, and the list must not grow forever.
            del self._losses[:-_PATIENCE]

    def on_update(self, update: Update) -> None:
        if update.is_step and self._counts_updates:
            self.end_steps(1)

    def end_steps(self, count: int) -> None:
        losses, self._losses, self._backwards = self._losses, [], 0
        self._events.send(Listener.on_step_end, count, losses)
        logs: dict[str, object] = {"loss": Mean(losses)} if losses else {}
        if logs and self._ranks.all_are_watching:
            topic = f"loss/{self._training.progress.step}"
            logs["loss"] = OverRanks(self._ranks, topic, logs["loss"])
        self._training.on_steps_end(count, logs)
        self._events.send(Listener.on_step_begin, self._training.progress.step)


class SkippedSteps(Listener):
    """Ends the steps that a `GradScaler` skips. It has to be the first to hear of any event.

    A scaler has no hooks, so a skip shows only later, as a round of it without an update.
    """

    part = _PART

    def __init__(
        self, scaler: torch.amp.GradScaler, counter: StepCounter, updates: OptimizerUpdates
    ) -> None:
        self._scaler, self._counter, self._updates = scaler, counter, updates
        self._round: Container[int] | None = None
        """The scaler's round in which the step under way had a backward pass."""

    def check(self) -> None:
        ended = self._round
        if ended is not None and ended is not private.optimizers_served(self._scaler):
            self._round, leader = None, self._updates.leader
            if ended and (leader is None or id(leader) in ended):
                self._counter.end_steps(1)

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        self.check()

    def on_loss(self, value: object) -> None:
        self.check()

    def on_validation_loss(self, loss: nn.Module, arguments: object, value: object) -> None:
        self.check()

    def on_backward(self) -> None:
        self.check()
        self._round = private.optimizers_served(self._scaler)

    def on_step_end(self, count: int, losses: object) -> None:
        self._round = None


class MissingUpdates(Listener):
    """Says so if the model has backward passes or steps, and no optimizer updates it."""

    part = _PART

    def __init__(self, said: notes.Notes, has_scaler: bool) -> None:
        self._notes, self._has_scaler = said, has_scaler
        self._backwards = 0
        self._has_updated = False

    def on_backward(self) -> None:
        self._backwards += 1
        if self._backwards == _PATIENCE:
            self._say()

    def before_update(self, update: Update) -> None:
        self._has_updated = True
        self._notes.withdraw(notes.NO_UPDATES)

    def on_step_end(self, count: int, losses: object) -> None:
        self._backwards = 0
        if not self._has_scaler:  # A scaler skips the first updates while it finds its scale.
            self._say()

    def on_close(self) -> None:
        if self._backwards:
            self._say()

    def _say(self) -> None:
        if not self._has_updated:
            self._notes.add(notes.NO_UPDATES)


class FirstStep(Listener):
    """Learns from the first step how large a batch is, and whether every rank is watching."""

    part = _PART

    def __init__(
        self, training: TrainingRun, tree: ModuleTree, ranks: Ranks, said: notes.Notes
    ) -> None:
        self._training, self._tree, self._ranks, self._notes = training, tree, ranks, said
        self._sizes: list[int] = []
        self._backwards = 0
        self._is_over = False

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if node.parent is None and not self._is_over:
            self._sizes.append(Call((args, kwargs)).size())

    def on_backward(self) -> None:
        self._backwards += 1

    def on_step_end(self, count: int, losses: object) -> None:
        if self._is_over:
            return
        self._is_over = True
        self._ranks.check_all_watch()
        if self._ranks.is_connected and not self._ranks.all_are_watching:
            self._notes.add(notes.ALONE, warns=False)
        # The size is clear if each backward pass followed one call, with the examples first.
        is_clear = len(self._sizes) == self._backwards and len(self._tree.models) == 1
        if is_clear and not any(is_sequence_first(node.module) for node in self._tree.nodes()):
            self._training.batch_size = self._training.batch_size or sum(self._sizes) * world_size()
