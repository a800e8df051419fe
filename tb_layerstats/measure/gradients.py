"""Gradient statistics over a window of K steps, from a running sum and a sum of squares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tb_layerstats.measure.moments import Moments
from tb_layerstats.measure.weights import abs_mean


@dataclass
class GradientSums:
    """What a window leaves of one variable's gradients."""

    count: int
    total: np.ndarray | None
    """Σ g; None for a variable that is left out, and only counts toward the global norm."""
    squares: float
    """Σ ‖g‖²."""
    last_norm: float | None = None
    last: np.ndarray | None = None
    weight_before: np.ndarray | None = None
    """The variable before the window's last update."""


class Power(NamedTuple):
    """A window's squared norms, which add up over variables."""

    steps: int
    signal: float
    """‖mean g‖²"""
    total: float
    """mean ‖g‖²"""
    error: float
    """A bound on the rounding error of `total − signal`."""

    @property
    def variance(self) -> float:
        """Summed over elements, ddof 0; NaN where rounding could move its root by 1%."""
        variance = self.total - self.signal
        return variance if self.error < 0.02 * variance < math.inf else math.nan


def window_statistics(
    count: int, total: np.ndarray, squares: float
) -> tuple[dict[str, float], Power]:
    moments = Moments.of(total)
    mean_norm = moments.norm / count
    limits = np.finfo(total.dtype)
    # Each addition rounds the sum, and squares below the smallest normal number are lost.
    error = float(limits.eps) * (2 + math.sqrt(count)) * squares / count
    error += total.size * float(limits.tiny)
    power = Power(count, mean_norm * mean_norm, squares / count, error)
    statistics = {"grad_nonfinite": float(moments.nonfinite)}
    if moments.finite:
        statistics["grad_mean_norm"] = mean_norm
    if moments.finite and (count == 1 or squares == mean_norm == 0):
        statistics["grad_std_norm"] = 0.0
    elif not math.isnan(power.variance):
        statistics["grad_std_norm"] = math.sqrt(power.variance)
        statistics["grad_snr"] = mean_norm / math.sqrt(power.variance)
    return statistics, power


def last_gradient_statistics(gradient: np.ndarray, moments: Moments) -> dict[str, float]:
    if not moments.finite:
        return {}
    return {
        "grad_norm": moments.norm,
        "grad_abs_mean": abs_mean(gradient, moments),
        "grad_std": moments.std,
    }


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
