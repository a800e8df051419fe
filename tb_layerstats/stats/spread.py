"""How much the entries of an output vary from one example to the next."""

import math

import numpy as np

from tb_layerstats.stats import sketch
from tb_layerstats.stats.blocks import BLOCK, dot

WIDEST = (1 << 17) - 1
"""A wider example is folded to this prime, which keeps the sum of variances to about 0.4%."""


class Spread:
    """Sums each entry's squared deviations by Welford's rule, so equal examples give exactly 0."""

    def __init__(self) -> None:
        self.examples = 0
        self.deviations = 0.0
        self._mean = np.empty(0)

    def add(self, rows: np.ndarray) -> None:
        """One row an example."""
        rows = sketch.fold(rows, WIDEST) if rows.shape[1] > WIDEST else rows
        if not self.examples:
            self._mean = rows[0].copy()
        self.examples += len(rows)
        width = max(BLOCK // len(rows) // 256, 1) * 256
        for start in range(0, rows.shape[1], width):
            mean = self._mean[start : start + width]
            gaps = rows[:, start : start + width] - mean
            total = gaps.sum(0)
            self.deviations += _squares(gaps) - _squares(total) / self.examples
            mean += total / self.examples

    def share_of(self, squares: float) -> float:
        """`squares` is Σ x² over the same values."""
        if self.examples < 2 or not math.isfinite(self.deviations + squares):
            return math.nan
        return min(max(self.deviations / squares, 0.0), 1.0) if squares else 0.0


def _squares(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        squares = dot(values, values)
    if not 1e-20 < squares < math.inf:
        values = values.astype(np.float64)
        squares = dot(values, values)
    return squares
