"""Makes each step's row of the trace from tensors that stay on their device until it is fetched."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tb_layerstats.backends.steps import Part, Rows, RowSteps
from tb_layerstats.backends.torch.loop.events import GradientSet, Listener, Update
from tb_layerstats.backends.torch.tensors.norms import Norms
from tb_layerstats.backends.torch.tensors.scalars import Number
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.core import tracing
from tb_layerstats.storage.trace import ABSENT

_MOST_UPDATES = 1 << 14
"""In one step. Others may go on updating after the optimizer that makes the steps has stopped."""


class _Update(NamedTuple):
    optimizer: int
    rates: Sequence[object] = ()
    norms: Sequence[tuple[Norms, tuple[int | None, ...]]] = ()
    """Each comes with its keys, in which None replaces those that the update has not used."""
    skipped: object = False
    """A fused optimizer is called even for a step that the scaler skips."""


class _Row(NamedTuple):
    losses: Sequence[object]
    updates: Sequence[_Update]
    ndim: int = 1
    """`RowSteps` tells one step from a block of them by this."""

    def parts(self) -> tuple[Part, ...]:
        """An update has a part for its smallest rate, for its largest, and for each `Norms`."""
        places = {update.optimizer: at for at, update in enumerate(self.updates)}
        return tuple(
            Part(keys, places[update.optimizer], skips=False)
            for update in self.updates
            for keys in ((), (), *(keys for _, keys in update.norms))
        )

    def held(self) -> list[object]:
        held = list(self.losses)
        for update in self.updates:
            held += [*update.rates, update.skipped]
            held += [each for norms, _ in update.norms for each in (norms.values, norms.scale)]
        return held


class _RowTransfer:
    """Brings the rows' tensors to the host together, and lays the rows out there."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        self._rows = rows
        self._tensors = [t for row in rows for t in row.held() if isinstance(t, torch.Tensor)]
        self._transfer = Transfer(self._tensors)
        self._arrived: dict[int, np.ndarray] = {}

    def is_done(self) -> bool:
        return self._transfer.is_done()

    def result(self) -> list[np.ndarray]:
        self._arrived = dict(zip(map(id, self._tensors), self._transfer.result(), strict=True))
        with np.errstate(all="ignore"):
            return [self._laid_out(row) for row in self._rows]

    def _laid_out(self, row: _Row) -> np.ndarray:
        values = [sum(map(self._number, row.losses)) / len(row.losses)] if row.losses else []
        for update in row.updates:
            rates = [*map(self._number, update.rates)] or [np.nan]
            values += [min(rates), max(rates)]
            for norms, keys in update.norms:
                scale = 1.0 if norms.scale is None else self._number(norms.scale)
                squares = (self._arrived[id(norms.values)] / np.array([scale])) ** 2
                is_skipped = self._number(update.skipped)
                values += [np.nan, *([ABSENT] * len(keys) if is_skipped else squares.tolist())]
        return np.array(values)

    def _number(self, held: object) -> float:
        value = np.asarray(self._arrived.get(id(held), held))
        return float(value.item() if value.size == 1 else value.mean(dtype=np.float64))


class TraceListener(Listener):
    part = tracing.PART

    def __init__(self) -> None:
        self.source = RowSteps(_RowTransfer)
        self._updates: deque[_Update] = deque(maxlen=_MOST_UPDATES)
        self._has_other = self._logs_late = False
        self._last: Rows | None = None

    def on_gradients(self, gradients: GradientSet) -> None:
        _ = gradients.norms  # They have to be computed before the loop clips the gradients.

    def on_update(self, update: Update) -> None:
        optimizer, used = update.optimizer, update.used
        norms = [
            (each, tuple(key if used.get(key) is source else None for key in each.keys))
            for source in dict.fromkeys(used.values())
            for each in source.norms
        ]
        groups = (group for group in optimizer.param_groups if group["params"])
        rates = [_copied(group["lr"]) for group in groups if group.get("lr") is not None]
        skipped = _copied(getattr(optimizer, "found_inf", False))
        self._updates.append(_Update(update.author, rates, norms, skipped))

    def on_other_update(self) -> None:
        """A model that is not watched may be this one's adversary."""
        self._has_other = True

    def on_step_end(self, count: int, losses: Sequence[object]) -> None:
        """Lightning counts each optimizer's update as a step, and tells of them together."""
        updates, others = list(self._updates), [_Update(0)] * self._has_other
        self._updates.clear()
        self._has_other = False
        steps: list[list[_Update]] = [*([] for _ in range(count - 1)), updates]
        if len(updates) == count > 1:
            steps = [[own, *(_Update(each.optimizer) for each in updates)] for own in updates]
        for place, step in enumerate(steps, 1):
            row = _Row(_tensors(losses) if place == count else (), step + others)
            last = Rows(bool(row.losses), row.parts(), row)
            self.source.add(last)
        # The first step shows whether the loop logs a step's loss after its update.
        self.source.holds_last, self._last = self._logs_late or self._last is None, last

    def on_late_loss(self, losses: Sequence[object]) -> None:
        self._logs_late = True
        if self._last:
            self._last.has_loss = True
            self._last.values = self._last.values._replace(losses=_tensors(losses))


def _tensors(losses: Sequence[object]) -> list[object]:
    return [each.tensor if isinstance(each, Number) else each for each in losses]


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
