"""Notices that validation scores other weights than the trained ones, such as their average.

They may be swapped into the model, or belong to a copy of it.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import nn

from tb_layerstats.backends.torch.loop.calls import ModelCalls
from tb_layerstats.backends.torch.loop.events import Listener, LossResult
from tb_layerstats.backends.torch.loop.model_copies import CopyFinder, is_readable
from tb_layerstats.backends.torch.loop.reduction import Reduction
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.arrays import TorchArrays
from tb_layerstats.backends.torch.tensors.transfer import numbers
from tb_layerstats.task import lag
from tb_layerstats.task.summary import ScoredWeights

_Sample = list[torch.Tensor]
_FEWEST_ROUNDS = 8
"""If so many evaluations come with most of the steps, they are a part of them."""


@dataclasses.dataclass
class _Round:
    """The evaluations after one step."""

    step: int
    scored: list[_Sample]
    """The model's own weights, or those of each copy that may have been scored."""
    trained: _Sample | None = None
    is_copy: bool = False
    total: torch.Tensor | float = 0.0
    count: torch.Tensor | float = 0


class AveragedWeights(Listener):
    part = "comparing validation's weights with training's"

    def __init__(
        self,
        calls: ModelCalls,
        reduction: Reduction,
        arrays: TorchArrays,
        steps: Callable[[], int],
        step: Callable[[], int],
    ) -> None:
        """`steps` counts those that have been watched, and `step` gives the run's own count."""
        self._calls, self._reduction, self._steps, self._step = calls, reduction, steps, step
        self._arrays = arrays
        self._model: nn.Module | None = None
        self._names: list[str] = []
        self._first: _Sample = []
        self._open: _Round | None = None
        self._done: _Round | None = None
        self._summary = ScoredWeights()
        self._finder = CopyFinder()
        self._sampled_at = self._called_at = self._other_at = 0
        """The latest steps with a sample, an evaluation of the model, and a loss of another."""
        self._other_rounds = 0

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if node.name != self._calls.first:
            return
        self.ignore(Listener.on_call)
        if node.module is not self._model:
            trained = [
                name
                for name, each in node.module.named_parameters()
                if each.requires_grad and is_readable(each)
            ]
            self._model, self._names = node.module, lag.some_of(trained)
            self._first, self._open = self._sample_of(node.module), None
            if any(map(nn.parameter.is_lazy, node.module.parameters())) and not self._steps():
                self._model = None  # This call builds them.
                self.ignore(Listener.on_call, when=False)
        if ended := self._open:
            ended.trained = ended.trained or self._sample_of(node.module)
            self._open, self._done = None, ended

    def on_evaluation(self, inputs: torch.Tensor | None) -> None:
        steps = self._called_at = self._steps()
        if self._open and self._open.is_copy:  # The model is evaluated too.
            self._open, self._sampled_at = None, 0
        if self._model is not None and self._first and lag.is_due(steps, self._sampled_at):
            self._begin(_Round(self._step(), [self._sample_of(self._model)]))

    def on_evaluation_loss(
        self, loss: nn.Module | None, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        self.note_other_loss(is_logged=False)
        if (present := self._open) and present.is_copy:
            size = len(arguments[0]) if arguments and arguments[0].ndim else 1
            reduced = self._reduction.reduce(loss, arguments, result.value.float(), size)
            total, count = reduced or (math.nan, 1)
            present.total, present.count = present.total + total, present.count + count

    def note_other_loss(self, is_logged: bool) -> None:
        """A loss has been computed or logged for no training, perhaps of another model."""
        steps, model = self._steps(), self._model
        if not (steps and self._first) or model is None or Listener.on_other_update in self.ignored:
            return
        if self._called_at == steps:  # The model itself is validated, so a copy is only an extra.
            self._leave_copies_alone()
        elif self._other_at != steps:
            self._other_at, self._other_rounds = steps, self._other_rounds + 1
            if self._other_rounds > max(steps / 2, _FEWEST_ROUNDS):
                self._leave_copies_alone()
            elif lag.is_due(steps, self._sampled_at) and (
                copies := self._finder.copies_of(model, self._names, is_logged)
            ):
                scored = [*map(self._sample_of, copies)]
                self._begin(_Round(self._step(), scored, self._sample_of(model), is_copy=True))

    def on_other_update(self, optimizer: object) -> None:
        self._leave_copies_alone()  # The other model may be one that is trained in its own right.

    def summary(self) -> ScoredWeights:
        """It waits for the device."""
        done, self._done = self._done, None
        if done:
            self._summary = self._summary_of(done)
        return lag.later(self._summary, self._summary_of(self._open) if self._open else None)

    def _summary_of(self, found: _Round) -> ScoredWeights:
        assert self._model is not None
        samples = self._first, found.trained or self._sample_of(self._model), *found.scored
        fetched = iter(self._arrays.fetch([each for sample in samples for each in sample]))
        first, trained, *scored = ([next(fetched) for _ in sample] for sample in samples)
        total, count = numbers([found.total, found.count])
        least = min(lag.lag_of(first, trained, each) for each in scored)
        return ScoredWeights(found.step, least, found.is_copy, total / count if count else math.nan)

    def _begin(self, present: _Round) -> None:
        self._open, self._sampled_at = present, self._steps()
        self.ignore(Listener.on_call, when=False)

    def _leave_copies_alone(self) -> None:
        self.ignore(Listener.on_evaluation_loss, Listener.on_other_update)
        self._open, self._done = (None if e and e.is_copy else e for e in (self._open, self._done))
        self._summary = ScoredWeights() if self._summary.is_copy else self._summary

    def _sample_of(self, module: nn.Module) -> _Sample:
        """It is empty if a weight has since been renamed, sharded or offloaded."""
        try:
            weights = [*map(module.get_parameter, self._names)]
        except AttributeError:
            return []
        if not all(map(is_readable, weights)):
            return []
        return [self._arrays.as_float32(lag.values_in(each.detach())) for each in weights]
