"""Statistics of one variable's values."""

import math

import numpy as np

from tb_layerstats.measure.blocks import SMALL_BLOCK, raw_blocks, row_blocks, sum_of_squares
from tb_layerstats.measure.moments import Moments


def weight_statistics(value: np.ndarray, moments: Moments) -> dict[str, float]:
    statistics = {"weight_nonfinite": float(moments.nonfinite)}
    if not moments.finite:
        return statistics
    statistics |= {
        "weight_norm": moments.norm,
        "weight_mean": moments.mean,
        "weight_std": moments.std,
        "zero_rows": zero_rows(value),
    }
    if value.ndim < 2:
        statistics["average_norm"] = abs_mean(value, moments)
    else:
        statistics |= _last_axis_statistics(value.reshape(-1, value.shape[-1]), moments)
    return statistics


def abs_mean(value: np.ndarray, moments: Moments) -> float:
    """The mean absolute finite value."""
    blocks = (b[np.isfinite(b)] if moments.nonfinite else b for b in raw_blocks(value))
    return sum(float(np.abs(block).sum(dtype=np.float64)) for block in blocks) / moments.finite


def zero_rows(value: np.ndarray) -> float:
    """Slices along the first axis in which every entry is zero."""
    rows = value.reshape(len(value) if value.ndim else 1, -1)
    candidates = np.flatnonzero(rows[:, 0] == 0)  # few, so most of the array is never read
    group = max(1, (1 << 20) // rows.shape[1])
    return float(
        sum(
            np.count_nonzero((rows[candidates[start : start + group]] == 0).all(axis=1))
            for start in range(0, len(candidates), group)
        )
    )


def update_ratio(before: np.ndarray, after: np.ndarray) -> float:
    """‖after − before‖ / ‖before‖ over the entries finite in both; NaN if `before` is zero."""
    change = size = 0.0
    for old, new in zip(*(raw_blocks(each, SMALL_BLOCK) for each in (before, after)), strict=True):
        old = old.astype(np.float64)
        step = new - old
        squares = sum_of_squares(step)
        if not math.isfinite(squares):
            finite = np.isfinite(step)
            old, squares = old[finite], sum_of_squares(step[finite])
        change += squares
        size += sum_of_squares(old)
    return math.sqrt(change / size) if size else math.nan


def _last_axis_statistics(matrix: np.ndarray, moments: Moments) -> dict[str, float]:
    norms = spread = 0.0
    for rows in row_blocks(matrix):
        if moments.nonfinite:
            rows[~np.isfinite(rows)] = 0
        norms += float(np.sqrt(np.einsum("ij,ij->i", rows, rows)).sum())
        rows -= rows.mean(axis=1, keepdims=True)
        spread += sum_of_squares(rows)
    statistics = {"average_norm": norms / len(matrix)}
    if matrix.shape[1] > 1 and not moments.nonfinite:
        statistics["unit_spread"] = math.sqrt(spread) / moments.norm if moments.norm else 0.0
    return statistics
