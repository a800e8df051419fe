"""The third and fourth moments of a stream of arrays, beside the first two."""

import math

import numpy as np

from tb_layerstats.stats.blocks import Block, dot
from tb_layerstats.stats.moments import Moments


class FourMoments(Moments):
    """Blocks are merged by Pébay's rule, which extends Chan's."""

    def __init__(self) -> None:
        super().__init__()
        self._third = self._fourth = 0.0

    def add_higher(
        self, count: int, mean: float, deviations: float, shift: float, third: float, fourth: float
    ) -> None:
        """Takes Σ (x − mean + shift)ᵏ for k of 3 and 4. `add_sums` of the same values follows."""
        third -= _moved(count, deviations, 0.0, 0.0, -shift)[0]
        fourth -= _moved(count, deviations, third, 0.0, -shift)[1]
        gap, share = mean - self._mean, count / (self.finite + count)
        ours = _moved(self.finite, self._deviations, self._third, self._fourth, gap * share)
        theirs = _moved(count, deviations, third, fourth, gap * (share - 1))
        self._third, self._fourth = ours[0] + theirs[0], ours[1] + theirs[1]

    @property
    def kurtosis(self) -> float:
        variance = self._deviations / (self.finite or math.nan)
        # Below this, fourth powers are lost even in float64.
        return self._fourth / self._deviations / variance if variance > 1e-140 else math.nan

    def _add_block(self, block: Block, mean: float, deviations: float) -> None:
        values, count = block.values, block.values.size
        shift = third = fourth = 0.0
        if block.low < block.high:
            if not 1e-7 < block.high - block.low < 1e7:
                values = values.astype(np.float64, copy=False)
            # A mean that is small beside the spread needs no pass to take it out.
            origin = values.dtype.type(0 if count * mean * mean < deviations else mean)
            shifted = values - origin if origin else values
            squares = shifted * shifted
            shift, third, fourth = (
                mean - float(origin),
                dot(squares, shifted),
                dot(squares, squares),
            )
        self.add_higher(count, mean, deviations, shift, third, fourth)
        super()._add_block(block, mean, deviations)


def _moved(count: int, second: float, third: float, fourth: float, by: float) -> list[float]:
    """From sums of powers about the mean, the third and fourth about a point `by` above it."""
    if not count:
        return [0.0, 0.0]
    return [
        third - by * (3 * second + count * by * by),
        fourth - by * (4 * third - by * (6 * second + count * by * by)),
    ]
