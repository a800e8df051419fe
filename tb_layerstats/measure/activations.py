"""Reduces one layer's output over the probe, batch by batch."""

import math

import numpy as np

from tb_layerstats.measure import sketch
from tb_layerstats.measure.blocks import finite_blocks
from tb_layerstats.measure.histogram import GridHistogram, histogram
from tb_layerstats.measure.moments import Moments

RANGES = {
    "sigmoid": (0.0, 1.0),
    "hard_sigmoid": (0.0, 1.0),
    "softmax": (0.0, 1.0),
    "tanh": (-1.0, 1.0),
    "hard_tanh": (-1.0, 1.0),
    "softsign": (-1.0, 1.0),
    "relu6": (0.0, 6.0),
}
"""The bounded activations."""
NARROW = 1024
"""Outputs up to this many values an example are kept whole."""


class ActivationReducer:
    """Keeps the values if `whole`, and otherwise a grid histogram and a sketch of them."""

    def __init__(self, whole: bool, bounds: tuple[float, float] | None = None) -> None:
        self.whole = whole
        self._bounds = bounds
        self._moments = Moments()
        self._saturated = 0
        self._alive: np.ndarray | None = None
        self._shapes: set[tuple[int, ...]] = set()
        self._per_example = True
        self._batches: list[np.ndarray] = []
        self._grid = GridHistogram()
        self._sketch = sketch.Sketch()

    @staticmethod
    def memory(whole: bool, width: int, examples: int) -> int:
        """The bytes that a reducer holds once all examples are in."""
        return examples * (4 * width if whole else 2 * sketch.COLUMNS)

    def add(self, batch: np.ndarray, examples: int) -> None:
        batch = np.atleast_1d(batch)
        self._shapes.add(batch.shape[1:])
        self._per_example &= len(batch) == examples and len(self._shapes) == 1 and batch.size > 0
        self._moments.size += batch.size
        for block in finite_blocks(batch):
            self._moments.add(block, quick=True)
            if not self.whole:
                self._grid.add(block)
            if self._bounds:
                low, high = self._bounds
                margin = 0.01 * (high - low)
                self._saturated += int(np.count_nonzero(block.values <= low + margin))
                self._saturated += int(np.count_nonzero(block.values >= high - margin))
        if batch.size and not self._units_vary():
            self._find_alive(batch.reshape(-1, batch.shape[-1] if batch.ndim > 1 else 1))
        if self.whole:
            self._batches.append(batch)
        elif self._per_example:
            self._sketch.add(batch.reshape(examples, -1))

    def statistics(self) -> dict[str, float]:
        moments = self._moments
        statistics = {"activation_nonfinite": float(moments.nonfinite)}
        if not moments.finite:
            return statistics
        statistics |= {"activation_mean": moments.mean, "activation_std": moments.std}
        if self._alive is not None and not self._units_vary():
            statistics["dead_fraction"] = 1 - float(self._alive.mean())
        if self._bounds:
            statistics["saturated_fraction"] = self._saturated / moments.finite
        return statistics

    def histogram(self) -> np.ndarray:
        if self.whole:
            return histogram(self.value(), moments=self._moments)
        return self._grid.buckets()

    def value(self) -> np.ndarray:
        """All values of a `whole` reducer; flat if their shape varied."""
        if len(self._batches) > 1:
            same = len(self._shapes) == 1
            self._batches = [np.concatenate([b if same else b.ravel() for b in self._batches])]
        return self._batches[0]

    def matrix(self) -> np.ndarray | None:
        """One row an example, exact or sketched; None if examples have no common width."""
        if not self._per_example:
            return None
        if self.whole:
            return self.value().reshape(-1, math.prod(next(iter(self._shapes))))
        return self._sketch.matrix()

    def _units_vary(self) -> bool:
        return len({shape[-1:] for shape in self._shapes}) > 1

    def _find_alive(self, rows: np.ndarray) -> None:
        if self._alive is None:
            self._alive = (rows[:8] != 0).any(axis=0)
        if not self._alive.all():
            # NumPy reduces a few long rows several times as fast as many short ones.
            units = rows.shape[1]
            long = rows.reshape(-1, units * math.gcd(len(rows), 64 if units < 1024 else 1))
            self._alive |= (long != 0).any(axis=0).reshape(-1, units).any(axis=0)
