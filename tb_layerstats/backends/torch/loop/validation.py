"""What the calls of the loss under `no_grad` show of a validation pass."""

import math
from collections.abc import Callable

import torch
from torch import nn

from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors.scalars import OverRanks, held
from tb_layerstats.core.precision_recall import CurveCollector, Head
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage import files


class ValidationPasses:
    """Adds each pass to the record of the step that it follows."""

    def __init__(
        self,
        training: TrainingRun,
        log_dir: str,
        ranks: Ranks | None,
        may_measure: bool,
        find_head: Callable[[], Head | None],
    ) -> None:
        """With `may_measure`, a pass may bring about a measurement of its own."""
        self._training, self._ranks = training, ranks
        self._may_measure, self._find_head = may_measure, find_head
        network, faults = training.instrument.network, training.faults
        self._writer = network.writer(files.join(log_dir, "validation"), faults)
        self._present: _Pass | None = None
        self._previous_step = training.step

    def add(self, loss: nn.Module, arguments: list[torch.Tensor], value: torch.Tensor) -> None:
        if self._present is None:
            self.measure_if_far()
            timeline = self._training.timeline
            is_wanted = timeline.clock.measured == timeline.clock.step or timeline.epoch_is_due
            # One rank sees only its share of the examples.
            head = self._find_head() if is_wanted and not self._ranks else None
            self._present = _Pass(head, self._training.instrument.network.reducer)
        self._present.add(loss, arguments, value)

    def measure_if_far(self) -> None:
        """A loop that never ends an epoch would otherwise have few of its passes recorded."""
        training, clock = self._training, self._training.timeline.clock
        if not self._may_measure or clock.epoch:
            return
        if clock.step >= _far_from(clock.measured):
            training.record()
        if period := clock.step - self._previous_step:  # Later passes will likely be as far apart.
            passes = max(math.ceil((_far_from(clock.measured) - clock.step) / period), 1)
            training.timeline.appointments.steps["validation"] = clock.step + passes * period
        self._previous_step = clock.step
        training.prepare()

    def end(self) -> dict[str, object]:
        """Leaves the pass's curves for the record of this step, and returns its logs."""
        ended, self._present = self._present, None
        if ended is None or not ended.count:
            return {}
        if ended.curves:
            self._training.latest.validation = ended.curves, self._writer
        loss, topic = ended.loss(), f"validation/{self._training.step}"
        if self._ranks:  # Many loops validate on the first rank only.
            loss = OverRanks(self._ranks, topic, loss, ended.count, stands_alone=True)
        return {"val_loss": loss}


def _far_from(step: int) -> float:
    """A pass gets a measurement of its own from there on."""
    return max(step + 32, 1.05 * step)


class _Pass:
    def __init__(self, head: Head | None, reducer: Reducer) -> None:
        """With a `head`, precision-recall is collected too."""
        self.curves = CurveCollector() if head else None
        self.count = 0
        self._head, self._reducer = head, reducer
        self._total: torch.Tensor | float = 0.0

    def add(self, loss: nn.Module, arguments: list[torch.Tensor], value: torch.Tensor) -> None:
        scores = arguments[0] if arguments else value
        # A smaller last batch must not count as much as the others.
        averages = getattr(loss, "reduction", "mean") != "sum"
        weight = len(scores) if scores.ndim and averages else 1
        self._total = self._total + weight * value.detach().float().mean()
        self.count += weight
        if self._head and self.curves and len(arguments) > 1:
            by_class = isinstance(loss, heads.CATEGORICAL) or scores.ndim > arguments[1].ndim
            axis = 1 if by_class else getattr(self._head, "class_axis", None)
            # The loss may have been given a flattened view.
            axis = None if axis is None or scores.ndim == 1 else min(axis, scores.ndim - 1)
            self.curves.add(
                [(self._head, heads.scored(self._reducer, scores, arguments[1], axis)())]
            )

    def loss(self) -> object:
        return held(self._total / self.count)
