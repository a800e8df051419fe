"""Count, extremes, mean and spread of the finite values in a stream of arrays."""

import math

import numpy as np

from tb_layerstats.stats.blocks import LARGE, RUN, Block, dot, finite_blocks, sum_of, sum_of_squares
from tb_layerstats.stats.threads import in_parts


class Moments:
    """Blocks are merged by Chan et al.'s rule, which keeps a small spread beside a large mean.

    The mean, the deviation and the norm are NaN until there is a finite value.
    """

    def __init__(self) -> None:
        self.size = 0
        self.finite = 0
        self.low = math.inf
        self.high = -math.inf
        self._mean = 0.0
        self._deviations = 0.0

    @classmethod
    def of(cls, array: np.ndarray) -> "Moments":
        def of_part(part: np.ndarray) -> Moments:
            moments = cls()
            moments.size = part.size
            for block in finite_blocks(part):
                moments.add(block, quick=array.size >= LARGE)
            return moments

        whole, *others = in_parts(of_part, array)
        for other in others:
            whole.merge(other)
        return whole

    def add(self, block: Block, quick: bool = False) -> None:
        """Takes in finite values. The caller keeps `size`, which counts the others too.

        `quick` allows sums in float32, which err by 1e-6 times the values' spread.
        """
        self._add_block(block, *((quick and _in_float32(block)) or _in_float64(block.values)))

    def merge(self, other: "Moments") -> None:
        self.size += other.size
        if other.finite:
            self.add_sums(other.finite, other._mean, other._deviations, other.low, other.high)

    def add_sums(self, count: int, mean: float, deviations: float, low: float, high: float) -> None:
        """As `add`, for values that were reduced elsewhere. `deviations` is Σ (x − mean)²."""
        gap, share = mean - self._mean, count / (self.finite + count)
        self._deviations += deviations + gap * (gap * self.finite * share)
        self._mean += gap * share
        self.finite += count
        self.low, self.high = min(self.low, low), max(self.high, high)

    @property
    def nonfinite(self) -> int:
        return self.size - self.finite

    @property
    def mean(self) -> float:
        return self._mean if self.finite else math.nan

    @property
    def std(self) -> float:
        return math.sqrt(self._deviations / self.finite) if self.finite else math.nan

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares) if self.finite else math.nan

    @property
    def squares(self) -> float:
        return self._deviations + self.finite * self._mean * self._mean

    @property
    def abs_max(self) -> float:
        return max(abs(self.low), abs(self.high)) if self.finite else math.nan

    def _add_block(self, block: Block, mean: float, deviations: float) -> None:
        self.add_sums(block.values.size, mean, deviations, block.low, block.high)


def _in_float64(values: np.ndarray) -> tuple[float, float]:
    """The mean, and the sum of squared deviations from it."""
    origin = float(values[0])
    shifted = values.astype(np.float64)
    shifted -= origin
    total = float(np.einsum("i->", shifted))
    mean = total / values.size
    return origin + mean, max(sum_of_squares(shifted) - total * mean, 0.0)


def _in_float32(block: Block) -> tuple[float, float] | None:
    """As `_in_float64`. None if squares would leave the range, or the mean drown the spread."""
    values, largest = block.values, max(-block.low, block.high)
    if values.dtype != np.float32 or values.size % RUN or not 1e-12 < largest < 1e12:
        return None
    total, squares = sum_of(values), dot(values, values)
    deviations = squares - total * total / values.size
    return (total / values.size, deviations) if deviations > 0.25 * squares else None
