"""How much the entries of an output vary from one example to the next."""

import math

import numpy as np

from tb_layerstats.stats.blocks import BLOCK, dot


class Spread:
    """Compares the examples within each group of consecutive ones that have the same shape.

    It sums each entry's squared deviations by Welford's rule, so equal examples give exactly 0.
    """

    def __init__(self) -> None:
        self._deviations = self._squares = self._uncompared_squares = 0.0
        self._has_compared = False
        self._mean = np.empty(0)

    def add(self, rows: np.ndarray, earlier: int, squares: float) -> None:
        """Takes a row for each example. The other arguments are those of `add_sums`."""
        if not earlier:
            self._mean = rows[0].copy()
        gap_squares = total_squares = 0.0
        width = max(BLOCK // len(rows) // 256, 1) * 256
        for start in range(0, rows.shape[1], width):
            mean = self._mean[start : start + width]
            gaps = rows[:, start : start + width] - mean
            total = gaps.sum(0)
            gap_squares += _squares(gaps)
            total_squares += _squares(total)
            mean += total / (earlier + len(rows))
        self.add_sums(len(rows), earlier, squares, gap_squares, total_squares)

    def forget_mean(self) -> None:
        """No more examples come."""
        self._mean = np.empty(0)

    def add_sums(
        self, examples: int, earlier: int, squares: float, gap_squares: float, total_squares: float
    ) -> None:
        """Takes the sums of a batch, wherever they were made.

        Args:
            examples: The number of examples x in the batch.
            earlier: The number of examples that its group had before it.
            squares: Σ ‖x‖².
            gap_squares: Σ ‖x − m‖², where m is the earlier examples' mean, or else the first x.
            total_squares: ‖Σ (x − m)‖².
        """
        self._deviations += gap_squares - total_squares / (earlier + examples)
        if earlier + examples == 1:  # A lone example counts only once another joins it.
            self._uncompared_squares = squares
        else:
            self._squares += squares + (self._uncompared_squares if earlier == 1 else 0)
            self._has_compared = True

    @property
    def share(self) -> float:
        """The share of the compared examples' Σ ‖x‖² that lies in their deviations."""
        if not self._has_compared or not math.isfinite(self._deviations + self._squares):
            return math.nan
        return min(max(self._deviations / self._squares, 0.0), 1.0) if self._squares else 0.0


def _squares(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        squares = dot(values, values)
    if not 1e-20 < squares < math.inf:
        values = values.astype(np.float64)
        squares = dot(values, values)
    return squares
