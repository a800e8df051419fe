"""Reduces one variable's values."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tb_layerstats.stats.blocks import LARGE, RUN, raw_blocks, row_blocks, sum_of, sum_of_squares
from tb_layerstats.stats.histogram import histogram
from tb_layerstats.stats.moments import Moments
from tb_layerstats.stats.spectrum import spectral_norm
from tb_layerstats.stats.threads import in_parts


@dataclass(frozen=True)
class ReducedWeight:
    """A variable's sums, and the statistics that follow from them. An undefined one is NaN.

    A row holds one entry for each unit. In a vector, each finite entry is a row of its own.
    """

    moments: Moments
    histogram: Callable[[], np.ndarray]
    rows: int
    units: int
    row_norms: float
    """Σ ‖row‖, in which an entry that is not finite counts as zero."""
    row_deviations: float
    """Σ ‖row − its mean‖²."""
    zero_slices: float
    """The slices along the first axis of `units_last` that are all zero."""
    top_singular_value: float = math.nan
    """It is found only for a matrix that `has_spectrum`."""

    @property
    def average_norm(self) -> float:
        return self.row_norms / self.rows if self.moments.finite else math.nan

    @property
    def unit_spread(self) -> float:
        if self.units < 2 or self.moments.nonfinite:
            return math.nan
        return math.sqrt(self.row_deviations) / norm if (norm := self.moments.norm) > 0 else norm

    @property
    def zero_rows(self) -> float:
        return self.zero_slices if self.moments.finite else math.nan

    @property
    def spectral_norm(self) -> float:
        is_zero = self.moments.abs_max == 0 and not self.moments.nonfinite
        return 0.0 if is_zero else self.top_singular_value

    @property
    def stable_rank(self) -> float:
        ratio = self.moments.norm / (self.spectral_norm or math.nan)
        return max(ratio * ratio, 1.0) if ratio > 0 else math.nan


def reduce_weight(value: np.ndarray, unit_axis: int = -1, is_matrix: bool = True) -> ReducedWeight:
    """Makes the sums with NumPy. `WeightPart.reduced` makes the same from a device's results."""
    moments, oriented = Moments.of(value), units_last(value, unit_axis)
    buckets = functools.partial(histogram, value, moments=moments)
    zeros = count_zero_slices(oriented) if moments.finite else 0
    if value.ndim < 2 or not moments.finite:
        return ReducedWeight(moments, buckets, moments.finite, 1, abs_sum(value, moments), 0, zeros)
    matrix = oriented.reshape(-1, oriented.shape[-1])
    is_plain = matrix.dtype == np.float32 and not moments.nonfinite
    is_quick = is_plain and matrix.size >= LARGE and 1e-12 < moments.abs_max < 1e12
    sums = np.sum(in_parts(_quick_row_sums if is_quick else _row_sums, matrix), axis=0).tolist()
    (rows, units), top = matrix.shape, math.nan
    del matrix  # It may be a copy, and the spectrum may need another.
    if is_matrix and has_spectrum(moments):
        top = spectral_norm(value, unit_axis, moments.abs_max)
    return ReducedWeight(moments, buckets, rows, units, sums[0], sums[1], zeros, top)


def has_spectrum(moments: Moments) -> bool:
    return not moments.nonfinite and moments.abs_max > 0


def units_last(value: np.ndarray, unit_axis: int) -> np.ndarray:
    """Gives a view with the axes in the order that the docs assume: positions, inputs, units."""
    if value.ndim < 2 or unit_axis not in (0, 1):
        return value
    return np.moveaxis(value, (1 - unit_axis, unit_axis), (-2, -1))


def count_zero_slices(value: np.ndarray) -> int:
    rows = value.reshape(len(value) if value.ndim else 1, -1)
    # Few rows start with a zero, so most of the array is never read.
    candidates = np.flatnonzero(rows[:, 0] == 0)
    group = max(1, (1 << 20) // rows.shape[1])
    return sum(
        int(np.count_nonzero((rows[candidates[start : start + group]] == 0).all(axis=1)))
        for start in range(0, len(candidates), group)
    )


def _row_sums(matrix: np.ndarray) -> tuple[float, float]:
    """Gives `row_norms` and `row_deviations`."""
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
    """Does the same in float32, unless the rows' means are so large as to hide their spread."""
    squares, sums = np.zeros((2, len(matrix)))
    for start in range(0, matrix.shape[1], 4 * RUN):
        part = matrix[:, start : start + 4 * RUN]
        squares += np.einsum("ij,ij->i", part, part)
        sums += np.einsum("ij->i", part)
    total = float(squares.sum())
    spread = total - sum_of_squares(sums) / matrix.shape[1]
    return (float(np.sqrt(squares).sum()), spread) if spread > total / 4 else _row_sums(matrix)


def abs_sum(value: np.ndarray, moments: Moments) -> float:
    """Σ |x| over the finite values."""

    def of_part(part: np.ndarray) -> float:
        blocks = (b[np.isfinite(b)] if moments.nonfinite else b for b in raw_blocks(part))
        if value.size >= LARGE and moments.abs_max < 1e30:
            return sum(sum_of(np.abs(block)) for block in blocks)
        return sum(float(np.abs(block).sum(dtype=np.float64)) for block in blocks)

    return sum(in_parts(of_part, value)) if moments.finite else 0.0
