"""Gradient statistics over a window of K steps, from a running sum and a sum of squares."""

import numpy as np


def sampling_factor(window: np.ndarray | float, population: np.ndarray | float) -> np.ndarray:
    """f = 1 − K/B for K of B batches drawn without replacement; 1 where B is unknown (0)."""
    known = np.greater_equal(population, window) & np.greater(population, 0)
    return np.where(known, 1 - np.divide(window, np.maximum(population, 1)), 1.0)


def snr_noise_floor(window: np.ndarray, population: np.ndarray) -> np.ndarray:
    """√(f / (K − 1)), the SNR of pure noise; NaN for K < 2."""
    return np.sqrt(sampling_factor(window, population) / np.where(window > 1, window - 1, np.nan))
