"""Gradient statistics over a window of K steps, from a running sum and a sum of squares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tb_layerstats.stats.blocks import LARGE, SMALL_BLOCK, dot, raw_blocks, sum_of_squares
from tb_layerstats.stats.histogram import histogram
from tb_layerstats.stats.moments import Moments
from tb_layerstats.stats.threads import in_parts
from tb_layerstats.stats.weights import abs_mean


class AdamState(NamedTuple):
    """The arguments of `count_under_epsilon`."""

    second: Any
    first: Any
    limit: float


@dataclass
class GradientSums:
    """What a window leaves of one variable's gradients, in a back end's own kind of array."""

    count: int
    total: Any
    """Σ g. It is empty for a variable that is left out, which only counts in the global norm."""
    squares: float
    """Σ ‖g‖²."""
    last_norm: float = math.nan
    last: Any = None
    weight_before: Any = None
    """The variable before the window's last update."""
    adam: AdamState | None = None
    """After the window."""


class Power(NamedTuple):
    """A window's squared norms, which add up over variables."""

    steps: int
    signal: float
    """‖mean g‖²"""
    total: float
    """mean ‖g‖²"""
    error: float
    """A bound on the rounding error of `total − signal`."""

    @classmethod
    def of(cls, sums: GradientSums, total: Moments, dtype: np.dtype) -> "Power":
        """`total` describes Σ g, which was summed in `dtype`."""
        limits, mean_norm = np.finfo(dtype), total.norm / sums.count
        # Each addition rounds the sum, and squares below the smallest normal number are lost.
        error = float(limits.eps) * (2 + math.sqrt(sums.count)) * sums.squares / sums.count
        error += total.size * float(limits.tiny)
        return cls(sums.count, mean_norm * mean_norm, sums.squares / sums.count, error)

    @property
    def variance(self) -> float:
        """Summed over elements, ddof 0; NaN where rounding could move its root by 1%."""
        variance = self.total - self.signal
        return variance if self.error < 0.02 * variance < math.inf else math.nan


class ReducedGradient:
    """What the catalog's formulas know of a variable's window. An undefined number is NaN."""

    def __init__(self, sums: GradientSums, weight: np.ndarray, widened: bool = False) -> None:
        """`weight` is the value after the window, `widened` if the variable has under 32 bits."""
        self._sums, self._weight = sums, weight
        self._is_narrow = widened or weight.itemsize < 4
        self._last = np.empty(0) if sums.last is None else sums.last
        self.total, self.last = Moments.of(sums.total), Moments.of(self._last)
        self.mean_norm = self.total.norm / sums.count
        self.power = Power.of(sums, self.total, sums.total.dtype)

    def histogram(self) -> np.ndarray:
        """The buckets of the last gradient."""
        return histogram(self._last, moments=self.last)

    @property
    def std_norm(self) -> float:
        constant = self._sums.count == 1 or self._sums.squares == self.mean_norm == 0
        return 0.0 if constant and self.total.finite else math.sqrt(self.power.variance)

    @property
    def snr(self) -> float:
        return self.mean_norm / (self.std_norm or math.nan)

    @property
    def abs_mean(self) -> float:
        return abs_mean(self._last, self.last)

    @property
    def update_ratio(self) -> float:
        before = self._sums.weight_before
        return math.nan if before is None else update_ratio(before, self._weight)

    @property
    def lost_update_fraction(self) -> float:
        before, last = self._sums.weight_before, self._sums.last
        if not self._is_narrow or before is None or last is None:
            return math.nan
        lost = pushed = 0
        for old, new, gradient in zip(*map(raw_blocks, (before, self._weight, last)), strict=True):
            has_gradient = np.isfinite(gradient) & (gradient != 0)
            pushed += int(np.count_nonzero(has_gradient))
            lost += int(np.count_nonzero(has_gradient & (old == new)))
        return lost / (pushed or math.nan)

    @property
    def epsilon_fraction(self) -> float:
        under, used = count_under_epsilon(*self._sums.adam) if self._sums.adam else (0, 0)
        return under / (used or math.nan)


def count_under_epsilon(second: np.ndarray, first: np.ndarray, limit: float) -> tuple[int, int]:
    """Of the entries that ever had a gradient, those with √second < limit, and all of them.

    `first` and `second` are the optimizer's moments. The first shows a gradient whose square was
    too small for the number format.
    """

    def of_part(seconds: np.ndarray, firsts: np.ndarray) -> tuple[int, int]:
        under = unused = 0
        for squares, means in zip(raw_blocks(seconds), raw_blocks(firsts), strict=True):
            if (lowest := float(squares.min())) > limit * limit:
                continue
            never = 0 if lowest > 0 else int(np.count_nonzero((squares == 0) & (means == 0)))
            # Roots are slow, and needed only where the limit's square would be lost.
            below = squares < limit * limit if limit > 1e-15 else np.sqrt(squares) < limit
            under += max(int(np.count_nonzero(below)) - never, 0)
            unused += never
        return under, unused

    under, unused = map(sum, zip(*in_parts(of_part, second, first), strict=True))
    return under, second.size - unused


def update_ratio(before: np.ndarray, after: np.ndarray) -> float:
    """‖after − before‖ / ‖before‖ over the entries finite in both; NaN if `before` is zero."""
    change, size = map(sum, zip(*in_parts(_update_sums, before, after), strict=True))
    return math.sqrt(change / size) if size else math.nan


def _update_sums(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    change = size = 0.0
    for old, new in zip(*(raw_blocks(each, SMALL_BLOCK) for each in (before, after)), strict=True):
        if before.size >= LARGE:
            step = new - old
            sums = dot(step, step), dot(old, old)
            if 1e-20 < sums[1] < math.inf and (1e-20 < sums[0] < math.inf or not step.any()):
                change, size = change + sums[0], size + sums[1]
                continue
        old = old.astype(np.float64)
        step = new - old
        squares = sum_of_squares(step)
        if not math.isfinite(squares):
            finite = np.isfinite(step)
            old, squares = old[finite], sum_of_squares(step[finite])
        change += squares
        size += sum_of_squares(old)
    return change, size


def noise_scale(powers: Sequence[Power], batch_size: int, population: int) -> float:
    """b·V / (‖ḡ‖² − f·V/K), after McCandlish et al. 2018 (arXiv:1812.06162); V has ddof 1.

    NaN unless the signal stands clear of its own noise: ‖ḡ‖² > 2f·V/K.
    """
    counts = {power.steps for power in powers}
    if len(counts) != 1 or min(counts) < 2 or not batch_size:
        return math.nan
    count = counts.pop()
    whole = Power(count, *(sum(power[i] for power in powers) for i in (1, 2, 3)))
    variance = whole.variance * count / (count - 1)
    bias = float(sampling_factor(count, population)) * variance / count
    return batch_size * variance / (whole.signal - bias) if whole.signal > 2 * bias else math.nan


def sampling_factor(window: np.ndarray | float, population: np.ndarray | float) -> np.ndarray:
    """f = 1 − K/B for K of B batches drawn without replacement; 1 where B is unknown (0)."""
    known = np.greater_equal(population, window) & np.greater(population, 0)
    return np.where(known, 1 - np.divide(window, np.maximum(population, 1)), 1.0)


def snr_noise_floor(window: np.ndarray, population: np.ndarray) -> np.ndarray:
    """√(f / (K − 1)), the SNR of pure noise; NaN for K < 2."""
    return np.sqrt(sampling_factor(window, population) / np.where(window > 1, window - 1, np.nan))
