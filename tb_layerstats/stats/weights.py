"""Reduces one variable's values."""

import functools
import math

import numpy as np

from tb_layerstats.stats.blocks import LARGE, RUN, raw_blocks, row_blocks, sum_of, sum_of_squares
from tb_layerstats.stats.histogram import histogram
from tb_layerstats.stats.moments import Moments
from tb_layerstats.stats.spectrum import spectral_norm
from tb_layerstats.stats.threads import in_parts


class ReducedWeight:
    """What the catalog's formulas know of a variable. A number that is undefined is NaN."""

    def __init__(self, value: np.ndarray, unit_axis: int = -1) -> None:
        self._value, self._unit_axis = value, unit_axis
        self.moments = Moments.of(value)

    def histogram(self) -> np.ndarray:
        return histogram(self._value, moments=self.moments)

    @property
    def average_norm(self) -> float:
        if self._value.ndim < 2 or not self.moments.finite:
            return abs_mean(self._value, self.moments)
        return self._row_sums[0]

    @property
    def unit_spread(self) -> float:
        moments = self.moments
        if self._value.ndim < 2 or self._oriented.shape[-1] < 2 or moments.nonfinite:
            return math.nan
        return math.sqrt(self._row_sums[1]) / moments.norm if moments.norm > 0 else moments.norm

    @property
    def zero_rows(self) -> float:
        if not self.moments.finite:
            return math.nan
        rows = self._oriented.reshape(len(self._oriented) if self._value.ndim else 1, -1)
        # Few rows start with a zero, so most of the array is never read.
        candidates = np.flatnonzero(rows[:, 0] == 0)
        group = max(1, (1 << 20) // rows.shape[1])
        return sum(
            int(np.count_nonzero((rows[candidates[start : start + group]] == 0).all(axis=1)))
            for start in range(0, len(candidates), group)
        )

    @functools.cached_property
    def spectral_norm(self) -> float:
        if self.moments.nonfinite or not self.moments.finite:
            return math.nan
        return self.moments.abs_max and self._spectral_norm()

    @property
    def stable_rank(self) -> float:
        ratio = self.moments.norm / (self.spectral_norm or math.nan)
        return max(ratio * ratio, 1.0) if ratio > 0 else math.nan

    def _spectral_norm(self) -> float:
        return spectral_norm(self._value, self._unit_axis, self.moments.abs_max)

    @functools.cached_property
    def _oriented(self) -> np.ndarray:
        """The values in the layout that definitions refer to: positions, inputs, then units."""
        if self._value.ndim < 2 or self._unit_axis not in (0, 1):
            return self._value
        return np.moveaxis(self._value, (1 - self._unit_axis, self._unit_axis), (-2, -1))

    @functools.cached_property
    def _row_sums(self) -> tuple[float, float]:
        """The mean norm of the rows of units, and their summed squared deviations."""
        matrix = self._oriented.reshape(math.prod(self._oriented.shape[:-1]), -1)
        moments = self.moments
        is_plain = matrix.dtype == np.float32 and not moments.nonfinite
        is_quick = is_plain and matrix.size >= LARGE and 1e-12 < moments.abs_max < 1e12
        norms, spread = np.sum(in_parts(_quick_row_sums if is_quick else _row_sums, matrix), axis=0)
        return float(norms) / len(matrix), float(spread)


def _row_sums(matrix: np.ndarray) -> tuple[float, float]:
    norms = spread = 0.0
    for rows in row_blocks(matrix):
        squares = np.einsum("ij,ij->i", rows, rows)
        if not np.isfinite(squares).all():
            rows[~np.isfinite(rows)] = 0
            squares = np.einsum("ij,ij->i", rows, rows)
        norms += float(np.sqrt(squares).sum())
        rows -= rows.mean(axis=1, keepdims=True)
        spread += sum_of_squares(rows)
    return norms, spread


def _quick_row_sums(matrix: np.ndarray) -> tuple[float, float]:
    """The same in float32, unless the rows' means would drown their spread."""
    squares, sums = np.zeros((2, len(matrix)))
    for start in range(0, matrix.shape[1], 4 * RUN):
        part = matrix[:, start : start + 4 * RUN]
        squares += np.einsum("ij,ij->i", part, part)
        sums += np.einsum("ij->i", part)
    total = float(squares.sum())
    spread = total - sum_of_squares(sums) / matrix.shape[1]
    return (float(np.sqrt(squares).sum()), spread) if spread > total / 4 else _row_sums(matrix)


def abs_mean(value: np.ndarray, moments: Moments) -> float:
    """The mean absolute finite value."""

    def of_part(part: np.ndarray) -> float:
        blocks = (b[np.isfinite(b)] if moments.nonfinite else b for b in raw_blocks(part))
        if value.size >= LARGE and moments.abs_max < 1e30:
            return sum(sum_of(np.abs(block)) for block in blocks)
        return sum(float(np.abs(block).sum(dtype=np.float64)) for block in blocks)

    return sum(in_parts(of_part, value)) / moments.finite if moments.finite else math.nan
