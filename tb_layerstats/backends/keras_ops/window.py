"""Sums training's gradients over a window of steps, on the device where they are."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tb_layerstats.backends.keras.arrays import on_host, reducible
from tb_layerstats.core.calls import Key
from tb_layerstats.stats.gradients import GradientSums

COPIES = 6
"""Of each variable: the sum, the last gradient and the weight before it, both old and new."""
_MOST_PENDING = 64
Arrays = dict[int, Any]
"""By the weights' keys."""


@dataclass
class Update:
    """What one call of an optimizer was given, in arrays that training will not change."""

    keys: tuple[int, ...]
    suspects: tuple[Key, ...]
    """Under `check_numerics`, the outputs since the update before, in forward order."""
    squares: Any
    """‖g‖² for each of `keys`, without the loss scale."""
    nonfinite: Any
    """Whether each gradient holds NaN or Inf. None unless that matters."""
    scale: Any
    """The loss scale, if there is one."""
    changes_weights: Any
    """False where gradient accumulation holds the update back. None if it never does."""
    gradients: Arrays
    """Those of the variables that are recorded, with the loss scale."""
    before: Arrays


class GradientWindow:
    """`compiled` may turn a function of arrays into a faster one."""

    def __init__(self, compiled: Callable[[Any], Any]) -> None:
        self._added, self._divided = compiled(_added), compiled(_divided)
        self._totals: Arrays = {}
        self._last: Arrays = {}
        self._before: Arrays = {}
        self._pending: list[tuple[tuple[int, ...], Any]] = []
        self._squares: dict[int, tuple[int, float, float]] = {}
        """The count of updates, Σ ‖g‖², and the last ‖g‖²."""

    def add(self, update: Update) -> None:
        gradients = update.gradients
        if update.scale is not None:
            gradients = self._divided(gradients, update.scale)
        earlier = {key: self._totals[key] for key in gradients if key in self._totals}
        self._totals |= gradients | (self._added(earlier, gradients) if earlier else {})
        self._last |= gradients
        if update.changes_weights is None or update.changes_weights:
            self._before |= update.before
        self._pending.append((update.keys, update.squares))
        if len(self._pending) >= _MOST_PENDING:
            self._fetch_squares()

    def collect(self) -> dict[int, Callable[[], GradientSums]]:
        """Each function brings one variable's sums to the host."""
        self._fetch_squares()
        arrays = self._totals, self._last, self._before
        return {
            key: functools.partial(_sums, *squares, *(each.get(key) for each in arrays))
            for key, squares in self._squares.items()
        }

    def _fetch_squares(self) -> None:
        """They are summed on the host, since not every device has float64."""
        pending, self._pending = self._pending, []
        for keys, squares in pending:
            for key, last in zip(keys, on_host(squares).tolist(), strict=True):
                count, total, _ = self._squares.get(key, (0, 0.0, 0.0))
                self._squares[key] = count + 1, total + last, last


def _added(totals: Arrays, gradients: Arrays) -> Arrays:
    return {key: total + gradients[key] for key, total in totals.items()}


def _divided(gradients: Arrays, scale: Any) -> Arrays:
    return {key: gradient / scale for key, gradient in gradients.items()}


def _sums(count: int, squares: float, last_squares: float, *arrays: Any) -> GradientSums:
    total, last, before = (None if array is None else reducible(array) for array in arrays)
    total = np.empty(0) if total is None else total
    return GradientSums(count, total, squares, math.sqrt(last_squares), last, before)
