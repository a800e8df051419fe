"""Count, extremes, mean and spread of the finite values in a stream of arrays."""

import math

import numpy as np

from tb_layerstats.measure.blocks import Block, finite_blocks, sum_of_squares


class Moments:
    """Blocks are merged by Chan et al.'s rule, which keeps a small spread beside a large mean."""

    def __init__(self) -> None:
        self.size = 0
        self.finite = 0
        self.low = math.inf
        self.high = -math.inf
        self.mean = 0.0
        self._deviations = 0.0

    @classmethod
    def of(cls, array: np.ndarray) -> "Moments":
        moments = cls()
        moments.size = array.size
        for block in finite_blocks(array):
            moments.add(block)
        return moments

    def add(self, block: Block) -> None:
        """Takes in finite values. The caller keeps `size`, which counts the others too."""
        count, origin = block.values.size, float(block.values[0])
        shifted = block.values.astype(np.float64)
        shifted -= origin
        total = float(np.einsum("i->", shifted))
        gap = origin + total / count - self.mean
        share = count / (self.finite + count)
        self._deviations += max(sum_of_squares(shifted) - total * (total / count), 0.0)
        self._deviations += gap * (gap * self.finite * share)
        self.mean += gap * share
        self.finite += count
        self.low, self.high = min(self.low, block.low), max(self.high, block.high)

    @property
    def nonfinite(self) -> int:
        return self.size - self.finite

    @property
    def std(self) -> float:
        return math.sqrt(self._deviations / self.finite)

    @property
    def norm(self) -> float:
        return math.sqrt(self._deviations + self.finite * self.mean * self.mean)
