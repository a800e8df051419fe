"""Sums of the kernel k_ij = exp(−‖p_i − p_j‖² / 2) over each example's neighbours j ≠ i.

`points` is a stack of matrices, one for each layer, with a row for each example. `y` holds the
examples' classes, in rising order. The sums have a row for each layer.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats.threads import one_blas_thread

_FLOOR = -80.0  # Below it, exp gives subnormal numbers, which are slow.
_ISOLATED = np.exp(_FLOOR + 30)  # A smaller kernel value is too near the floor to divide by.
_FAR = 1e9  # Past this ‖p‖²/2, even float64 loses a small distance in a difference of products.
STRIP = 128  # The kernel is computed for this many rows at a time.
_FEW = 2048  # With more examples, BLAS's threads save more than they cost.


class Sums(NamedTuple):
    nearest: np.ndarray
    """max_j k_ij"""
    everyone: np.ndarray
    """Σ_j k_ij"""
    own: np.ndarray
    """Σ_j k_ij over i's class"""


def kernel_sums(points: np.ndarray, y: np.ndarray) -> Sums:
    """The kernel is symmetric, so each pair is computed once and counted for both examples."""
    nearest, everyone, own = np.zeros((3, *points.shape[:2]))
    halves = _halves(points)
    with _threads_for(y):
        for start in range(0, len(y), STRIP):
            rows = slice(start, start + STRIP)
            # This becomes ln k, up to the diagonal.
            logs = points[:, rows] @ points[:, : rows.stop].transpose(0, 2, 1)
            logs -= halves[:, rows, None]
            logs -= halves[:, None, : rows.stop]
            for layer, row in np.argwhere(halves[:, rows] > _FAR).tolist():
                _redo_near_pairs(logs[layer, row], points[layer], start + row)
            kernel = np.exp(logs.clip(_FLOOR, 0, out=logs), out=logs)
            np.einsum("lii->li", kernel[..., start:])[...] = 0
            nearest[:, rows], everyone[:, rows] = kernel.max(axis=2), np.einsum("lij->li", kernel)
            if start:
                earlier = kernel[..., :start]
                np.maximum(nearest[:, :start], earlier.max(axis=1), out=nearest[:, :start])
                everyone[:, :start] += earlier.sum(axis=1)
            first = int(np.searchsorted(y, y[start]))  # Earlier columns are of other classes.
            same = kernel[..., first:]
            if y[rows][-1] != y[start]:
                same *= (y[rows, None] == y[first : rows.stop]).astype(same.dtype)
            own[:, rows] = np.einsum("lij->li", same)
            own[:, first:start] += same[..., : start - first].sum(axis=1)
    return Sums(nearest, everyone, own)


def relative_sums(points: np.ndarray, y: np.ndarray, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """Divides `everyone` and `own` by `nearest`, also where that is too small for a float."""
    everyone, own = sums.everyone / sums.nearest, sums.own / sums.nearest
    is_isolated = sums.nearest < _ISOLATED
    for layer in np.flatnonzero(is_isolated.any(axis=1)):
        isolated, halves = np.flatnonzero(is_isolated[layer]), _halves(points[layer])
        for rows in np.array_split(isolated, math.ceil(len(isolated) / STRIP)):
            with _threads_for(y):
                logs = points[layer, rows] @ points[layer].T
            logs -= halves  # The row's own half cancels in the ratio.
            logs[np.arange(len(rows)), rows] = -np.inf
            logs -= logs.max(axis=1, keepdims=True)
            kernel = np.exp(logs.clip(_FLOOR, 0, out=logs), out=logs)
            everyone[layer, rows] = kernel.sum(axis=1)
            own[layer, rows] = kernel.sum(axis=1, where=y[rows, None] == y)
    return everyone, own


def _threads_for(y: np.ndarray) -> contextlib.AbstractContextManager[None]:
    return one_blas_thread() if len(y) <= _FEW else contextlib.nullcontext()


def _halves(points: np.ndarray) -> np.ndarray:
    return np.einsum("...j,...j->...", points, points) / 2


def _redo_near_pairs(logs: np.ndarray, points: np.ndarray, index: int) -> None:
    """Computes distances from differences, for a point that is far from the origin."""
    rounding = 1e-12 * _halves(points[[index]])
    near = np.flatnonzero(~(logs < _FLOOR - rounding))
    logs[near] = -_halves(points[near] - points[index])
