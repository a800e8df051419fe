"""Reduces one layer's output over the probe, batch by batch."""

import math
from collections.abc import Callable

import numpy as np

from tb_layerstats.stats import Array, sketch
from tb_layerstats.stats.blocks import count_minus_inf, finite_blocks
from tb_layerstats.stats.histogram import GridHistogram, histogram
from tb_layerstats.stats.moments import FourMoments
from tb_layerstats.stats.spread import WIDEST, Spread

RANGES = {
    "sigmoid": (0.0, 1.0),
    "hard_sigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "hard_tanh": (-1.0, 1.0),
    "softsign": (-1.0, 1.0),
    "relu6": (0.0, 6.0),
}
"""The range of each bounded activation function."""
NARROW = 1024
"""Outputs up to this many values an example are kept whole."""


class ReducedActivation:
    """An output's sums, and the statistics that follow from them. An undefined one is NaN.

    It keeps the values if `whole`, and otherwise a grid histogram and a sketch of them. `bounds`
    is the range of the activation function, and `unit_axis` counts the axes of one example.
    `to_numpy` converts each batch.
    """

    def __init__(
        self,
        whole: bool,
        bounds: tuple[float, float] | None = None,
        unit_axis: int = -1,
        to_numpy: Callable[[Array], np.ndarray] = np.asarray,
    ) -> None:
        self.whole, self._to_numpy = whole, to_numpy
        margin = 0.01 * (bounds[1] - bounds[0]) if bounds else 0
        self._ends = bounds and (bounds[0] + margin, bounds[1] - margin)
        """A value is saturated unless it lies between these two."""
        self._unit_axis = unit_axis + (unit_axis >= 0)
        self._widths: set[int] = set()
        self.moments = FourMoments()
        self._spread = Spread()
        self._saturated = 0
        self._alive: np.ndarray | None = None
        self._shapes: set[tuple[int, ...]] = set()
        self._has_example_axis = True
        """Whether each batch so far had one entry an example along its first axis."""
        self._group: tuple[tuple[int, ...], int] = (), 0
        """The shape of the latest example, and how many in a row have had that shape."""
        self._batches: list[np.ndarray] = []
        self._grid = GridHistogram()
        self._sketch = sketch.Sketch()

    @staticmethod
    def memory(whole: bool, width: int, examples: int) -> int:
        """The bytes that an instance holds once all examples are in."""
        return examples * (4 * width if whole else 2 * sketch.COLUMNS) + 4 * min(width, WIDEST)

    def add(self, batch: Array, examples: int) -> None:
        with np.errstate(all="ignore"):  # A back end may call this from a thread of its own.
            self._add(np.ascontiguousarray(self._to_numpy(batch)), examples)

    def _add(self, batch: np.ndarray, examples: int) -> None:
        earlier, before = self._note_shape(batch.shape, examples), self.moments.squares
        for block in finite_blocks(batch):
            self.moments.add(block, quick=True)
            if not self.whole:
                self._grid.add(block)
            if self._ends:
                self._saturated += int(np.count_nonzero(block.values <= self._ends[0]))
                self._saturated += int(np.count_nonzero(block.values >= self._ends[1]))
        if self.moments.nonfinite:
            self.moments.minus_inf += count_minus_inf(batch)
        if batch.size and len(self._widths) == 1:
            units = np.moveaxis(batch, self._unit_axis, -1) if batch.ndim > 1 else batch[:, None]
            self._find_alive(units)
        if self._has_spread:
            self._spread.add(batch.reshape(examples, -1), earlier, self.moments.squares - before)
        if self.whole:
            self._batches.append(batch)
        elif self._has_matrix:
            self._sketch.add(batch.reshape(examples, -1))

    def finish(self) -> bool:
        """Ends the pass. False asks for the output again, with allowance for extreme values."""
        return True

    @property
    def dead_fraction(self) -> float:
        if self._alive is None or len(self._widths) > 1 or not self.moments.finite:
            return math.nan
        return 1 - float(self._alive.mean())

    @property
    def saturated_fraction(self) -> float:
        return self._saturated / (self.moments.finite or math.nan) if self._ends else math.nan

    @property
    def spread(self) -> float:
        return self._spread.share if self._has_spread else math.nan

    @property
    def _has_spread(self) -> bool:
        return self._has_example_axis and not self.moments.nonfinite

    @property
    def _has_matrix(self) -> bool:
        return self._has_example_axis and len(self._shapes) == 1

    def histogram(self) -> np.ndarray:
        if self.whole:
            return histogram(self.value(), moments=self.moments)
        return self._grid.buckets()

    def value(self) -> np.ndarray:
        """All values, if they are kept whole. They are flat if their shape varied."""
        if len(self._batches) > 1:
            same = len(self._shapes) == 1
            self._batches = [np.concatenate([b if same else b.ravel() for b in self._batches])]
        return self._batches[0]

    def matrix(self) -> np.ndarray | None:
        """Gives a row for each example, exact or sketched, or None if their shapes differ."""
        if not self._has_matrix:
            return None
        if self.whole:
            return self.value().reshape(-1, math.prod(next(iter(self._shapes))))
        return self._sketch.matrix()

    def _note_shape(self, shape: tuple[int, ...], examples: int) -> int:
        """Returns how many examples just before this batch had the same shape."""
        self._shapes.add(shape[1:])
        self._has_example_axis &= shape[0] == examples and all(shape)
        self.moments.size += math.prod(shape)
        self._widths.add(shape[self._unit_axis] if len(shape) > 1 else 1)
        earlier = self._group[1] if self._group[0] == shape[1:] else 0
        self._group = shape[1:], earlier + examples
        return earlier

    def _find_alive(self, values: np.ndarray) -> None:
        """`values` has the units on its last axis."""
        if self._alive is not None and self._alive.all():
            return
        rows = values.reshape(-1, values.shape[-1])
        if self._alive is None:
            self._alive = (rows[:8] != 0).any(axis=0)
        if not self._alive.all():
            # NumPy reduces a few long rows several times as fast as many short ones.
            units = rows.shape[1]
            long = rows.reshape(-1, units * math.gcd(len(rows), 64 if units < 1024 else 1))
            self._alive |= (long != 0).any(axis=0).reshape(-1, units).any(axis=0)
