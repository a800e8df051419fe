"""Two runs with their tensors and measurements matched, and a difference between them."""

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats.catalog import depends_on_source
from tb_layerstats.storage.history import History
from tb_layerstats.storage.keras_conventions import layer_keys

Value = float | str | bool | None


@dataclass(frozen=True)
class Difference:
    layer: str
    """It is the other run's name for the layer, and empty for the whole model."""
    tensor: str
    statistic: str
    step: int
    base: Value
    other: Value
    """Either value is None where its run has no such value, or one that is not finite."""


class Rank(enum.IntEnum):
    """Orders the differences that show at the same measurement, from causes to effects."""

    SET_UP = enum.auto()
    FIRST_LOSS = enum.auto()
    DATA = enum.auto()
    BROKEN = enum.auto()
    WEIGHTS = enum.auto()
    UPDATES = enum.auto()
    OUTPUTS = enum.auto()
    GRADIENTS = enum.auto()
    LOSS = enum.auto()


class Clue(NamedTuple):
    """A difference, with what decides its place in the list."""

    difference: Difference
    rank: Rank
    order: float = 0
    """Within a rank, the lowest goes first."""


class Pair:
    """`tensors` are those that both runs have, as the other describes them, in its forward order.

    `steps` are the other's measurements within the steps that the base covers.
    """

    def __init__(self, base: History, other: History) -> None:
        self.base, self.other = base, other
        named = {key: name for name, key in layer_keys(base.framework, base.layers).items()}
        keys = layer_keys(other.framework, other.layers)
        self.base_name = {"": ""} | {n: named[key] for n, key in keys.items() if key in named}
        base_row = {tensor.key: row for row, tensor in enumerate(base.tensors)}
        rows = [
            (base_row[key], row)
            for row, tensor in enumerate(other.tensors)
            if (key := (self.base_name.get(tensor.layer), tensor.name)) in base_row
        ]
        self._rows = np.array(rows, np.intp).reshape(-1, 2).T
        self.tensors = [other.tensors[row] for _, row in rows]
        self.base_tensors = [base.tensors[row] for row, _ in rows]

        if not (base.records and other.records):
            raise ValueError("One of the runs has no readable measurement.")
        is_covered = (base.steps[0] <= other.steps) & (other.steps <= base.steps[-1])
        self.columns = np.flatnonzero(is_covered)
        if not len(self.columns):
            raise ValueError("The runs have no steps in common, so they cannot be compared.")
        self.steps = other.steps[self.columns]
        self.nearest = np.array([np.abs(base.steps - step).argmin() for step in self.steps])
        """The index of the base's measurement that is nearest to each of `steps`."""

    def kind_of(self, layer: str) -> str:
        """The class of a difference's layer, which only the base may have."""
        return self.other.kind_of(layer) or self.base.kind_of(layer)

    def tables(self, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        """The base's values and the other's, for `tensors` and each run's own measurements."""
        runs = zip((self.base, self.other), self._rows, strict=True)
        base, other = (run.built_in(statistic)[rows] for run, rows in runs)
        if self.base.listens != self.other.listens and depends_on_source(statistic):
            return np.full_like(base, np.nan), np.full_like(other, np.nan)
        return base, other

    def matched(self, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        """The base's values and the other's, for `tensors` and `steps`."""
        base, other = self.tables(statistic)
        return base[:, self.nearest], other[:, self.columns]

    def traced(self, statistic: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps at which both traces have the statistic, the base's values and the other's."""
        base, other = (run.trace.rows[run.trace.has(statistic)] for run in (self.base, self.other))
        steps, i, j = np.intersect1d(base["step"], other["step"], True, return_indices=True)
        return steps, base[statistic][i], other[statistic][j]

    def at(self, row: int, column: int, statistic: str, base: float, other: float) -> Difference:
        step = int(self.steps[column])
        return Difference(*self.tensors[row].key, statistic, step, finite(base), finite(other))


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
