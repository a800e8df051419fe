"""Notes the lines of the training loop, during its first steps and its first evaluations."""

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.backends.patch import Place, SharedPatch
from tb_layerstats.backends.torch import making, private
from tb_layerstats.backends.torch.loop.by_hand import ByHand
from tb_layerstats.backends.torch.loop.call_sites import feeding_loop
from tb_layerstats.backends.torch.loop.events import BackwardPass, Listener, LossResult, Update
from tb_layerstats.backends.torch.loop.optimizers import innermost, keys_of
from tb_layerstats.backends.torch.model.lines import note_layers
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode, TorchWeight
from tb_layerstats.lines import Line, line_of, user_line
from tb_layerstats.task.sources import Site

_STEPS, _PASSES, _EVALUATIONS = 4, 256, 256
"""It listens for so many steps, or backward passes if no step comes, and calls of an evaluation."""
_MOST_LOSSES, _MOST_OPTIMIZERS = 64, 16
_FAR_BELOW = 0.01
"""A rate that stays under this share of the optimizer's own is the doing of what has lowered it."""
_listening: "weakref.WeakSet[LoopLines]" = weakref.WeakSet()


class LoopLines(Listener):
    part = "finding the program's lines"

    def __init__(self, tree: ModuleTree) -> None:
        self._tree, self._notes = tree, tree.sources
        self._throughout, self._at_first = contextlib.ExitStack(), contextlib.ExitStack()
        self._steps = self._passes = self._evaluations = 0
        self._backward: Line | None = None
        self._losses: dict[LossResult, tuple[str, Line | None, Line | None]] = {}
        """Each call's name, its line, and that at which its module was made."""
        self._awaits_update = False
        self._optimizers: list[tuple[set[int], Line | None, Line | None]] = []
        """Each one's parameters, and where it was made and first called."""
        self._optimizer: weakref.ref[Optimizer] | None = None
        self._shares: list[float] = []
        """The rate of each update, as a share of the one that the optimizer was made with."""
        self._schedule_steps: list[Line | None] = []
        self._drawn: dict[int, making.LoaderPass] | None = None
        self._training_loaders: set[int] = set()
        self._validates_from_loader = False

    def begin(self) -> None:
        self._throughout.enter_context(making.noting_lines())
        self._at_first.enter_context(_PATCH.applied())
        _listening.add(self)
        self._at_first.callback(_listening.discard, self)

    def on_parameters(self, weights: Mapping[int, TorchWeight]) -> None:
        note_layers(self._tree)

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        line, is_first = user_line(), self._drawn is None
        self._notes.note(Site.CALLED, line, node.name)
        drawn = self._drawn_since()
        if is_first:
            self._notes.replace(Site.INPUTS, line)
            if not drawn and (loop := feeding_loop()):
                self._notes.note(Site.DATA, loop)
        # At first, any loader that the program has ever drawn from would count.
        for each in drawn if len(drawn) == 1 or not is_first else ():
            self._training_loaders.add(each.loader)
            if each.line:
                self._notes.note(Site.DATA, each.line)

    def on_loss_call(
        self, loss: nn.Module, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        if len(self._losses) < _MOST_LOSSES:
            module = _running_loss() if self._tree.loss is None else self._tree.loss
            made = None if module is None else making.line_at(Site.MADE, module)
            self._losses[result] = type(loss).__name__, user_line(), made

    def before_autograd(self, roots: object, weights: object) -> None:
        self._backward = user_line()

    def on_pass(self, backward: BackwardPass) -> None:
        taken = [self._losses.pop(each) for each in backward.results if each in self._losses]
        # A loss that reaches no weight is still the one to look at, if no other ever does.
        for name, line, made in taken if backward.reached or not self._passes else ():
            for subject in "", name:
                self._notes.note(Site.LOSS, line, subject)
                self._notes.note(Site.LOSS_MADE, made, subject)
        if backward.reached:
            self._notes.note(Site.BACKWARD, self._backward)
            self._passes, self._awaits_update = self._passes + 1, True
        elif not self._passes:
            self._notes.note(Site.IDLE_BACKWARD, self._backward)
        if self._passes >= _PASSES:
            self._end_first_steps()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, ByHand):  # Its update was over before it was noticed.
            return
        inner = innermost(optimizer)
        self._optimizer = weakref.ref(inner)
        made, called = making.line_at(Site.MADE, inner), user_line()
        self._notes.note(Site.OPTIMIZER, made)
        self._notes.note(Site.UPDATE, called)
        schedules = (making.line_at(Site.SCHEDULE, each) for each in (inner, optimizer))
        self._notes.note(Site.SCHEDULE, next(filter(None, schedules), None))
        if len(self._optimizers) < _MOST_OPTIMIZERS:
            self._optimizers.append((keys_of(optimizer), made, called))
            if len({each[1:] for each in self._optimizers}) > 1:
                self._note_optimizers_by_layer()

    def before_update(self, update: Update) -> None:
        self._awaits_update = False
        if len(self._optimizers) == 1 and (optimizer := self._optimizer and self._optimizer()):
            self._note_rate(optimizer)

    def on_other_update(self, optimizer: Optimizer) -> None:
        if all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
            made = making.line_at(Site.MADE, optimizer)
            self._notes.note(Site.IDLE_OPTIMIZER, made or user_line())

    def on_step_end(self, count: int, losses: object) -> None:
        self._steps += count
        self._losses.clear()
        if self._steps >= _STEPS:
            self._end_first_steps()

    def on_evaluation(self, inputs: torch.Tensor | None) -> None:
        self._evaluations += 1
        if self._evaluations >= _EVALUATIONS:
            self.ignore(Listener.on_evaluation, Listener.on_evaluation_loss)
        if not self._passes:  # The program may only be trying the model out.
            return
        drawn = [each for each in self._drawn_since() if each.loader not in self._training_loaders]
        self._validates_from_loader |= bool(drawn)
        for line in [each.line for each in drawn] if self._validates_from_loader else [user_line()]:
            if line:
                self._notes.note(Site.VALIDATION, line)

    def on_evaluation_loss(
        self, loss: nn.Module | None, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        if self._passes:
            self._notes.note(Site.AVERAGE, user_line())

    def on_close(self) -> None:
        self._at_first.close()
        self._throughout.close()

    def hear_clearing(self, *_: object, **__: object) -> None:
        if self._awaits_update:
            self._notes.note(Site.CLEARING, user_line())

    def hear_clipping(self, *_: object, **__: object) -> None:
        if self._awaits_update:
            self._notes.note(Site.CLIPPING, user_line())

    def hear_schedule(self, step: object, *_: object, **__: object) -> None:
        """A scheduler also steps once as it is made."""
        scheduler = private.scheduler_of(step)
        if any(keys == keys_of(scheduler.optimizer) for keys, _, _ in self._optimizers):
            if (line := user_line()) in self._schedule_steps:
                self._notes.note(Site.SCHEDULE_STEP, line)
            self._schedule_steps.append(line)

    def _note_rate(self, optimizer: Optimizer) -> None:
        """A schedule or the loop may put another rate in the place of the optimizer's own."""
        group, first = optimizer.param_groups[0], next(iter(making.first_rates(optimizer)), None)
        rate = group.get("lr")
        if not (isinstance(first, int | float) and isinstance(rate, int | float)):
            return
        _, _, called = self._optimizers[0]
        line = making.line_at(Site.SCHEDULE, optimizer) or called
        self._shares.append(rate / first if first else math.inf)
        if rate > first or group.get("initial_lr", first) != first:
            self._notes.note(Site.RATE, line)
        is_held_down = len(self._shares) > 1 and max(self._shares) == self._shares[0] <= _FAR_BELOW
        self._notes.replace(Site.LOWERED, line if is_held_down else None)

    def _note_optimizers_by_layer(self) -> None:
        for weight in self._tree.weights():
            for keys, made, called in self._optimizers:
                if weight.key in keys:
                    self._notes.note(Site.OPTIMIZER, made, weight.layer)
                    self._notes.note(Site.UPDATE, called, weight.layer)

    def _drawn_since(self) -> list[making.LoaderPass]:
        """The loaders that have given a batch since the model's call before."""
        before, self._drawn = self._drawn or {}, making.loader_passes()
        return [now for key, now in self._drawn.items() if now.batches and now != before.get(key)]

    def _end_first_steps(self) -> None:
        self._at_first.close()
        self._losses.clear()
        self.ignore(Listener.on_call, Listener.on_loss_call, Listener.before_autograd)
        self.ignore(Listener.on_pass, Listener.before_update, Listener.on_other_update)
        self.ignore(Listener.on_step_end)


def _running_loss() -> object:
    """The one of PyTorch's loss modules that has called the loss function, if any has."""
    frame: FrameType | None = sys._getframe()
    while frame and line_of(frame) is None:
        if frame.f_globals.get("__name__") == nn.CrossEntropyLoss.__module__:
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


def _tell(hear: Callable[..., None], result: object, /, *args: object, **kwargs: object) -> None:
    for listener in list(_listening):
        hear(listener, *args, **kwargs)


def _places() -> list[Place]:
    hearers: list[tuple[object, str, Callable[..., None]]] = [
        (Optimizer, "zero_grad", LoopLines.hear_clearing),
        (nn.Module, "zero_grad", LoopLines.hear_clearing),
        (*private.SCHEDULER_STEP, LoopLines.hear_schedule),
        (*private.CLIPPING, LoopLines.hear_clipping),
    ]
    return [
        (owner, name, making.heard_by(functools.partial(_tell, hear)))
        for owner, name, hear in hearers
    ]


_PATCH = SharedPatch(_places)
