"""Sums of the kernel k_ij = exp(−‖p_i − p_j‖² / 2) over each example's neighbours j ≠ i.

`points` has a row for each example, and `y` their classes, in rising order.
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
    nearest, everyone, own = np.zeros((3, len(y)))
    halves = _halves(points)
    with _threads_for(points):
        for start in range(0, len(points), STRIP):
            rows = slice(start, start + STRIP)
            logs = points[rows] @ points[: rows.stop].T  # This becomes ln k, up to the diagonal.
            logs -= halves[rows, None]
            logs -= halves[: rows.stop]
            for row in np.flatnonzero(halves[rows] > _FAR).tolist():
                _redo_near_pairs(logs[row], points, start + row)
            kernel = np.exp(logs.clip(_FLOOR, 0, out=logs), out=logs)
            np.fill_diagonal(kernel[:, start:], 0)
            nearest[rows], everyone[rows] = kernel.max(axis=1), np.einsum("ij->i", kernel)
            np.maximum(nearest[:start], kernel[:, :start].max(axis=0), out=nearest[:start])
            everyone[:start] += kernel[:, :start].sum(axis=0)
            first = int(np.searchsorted(y, y[start]))  # Earlier columns are of other classes.
            same = kernel[:, first:]
            if y[rows][-1] != y[start]:
                same = same * (y[rows, None] == y[first : rows.stop])
            own[rows] = np.einsum("ij->i", same)
            own[first:start] += same[:, : start - first].sum(axis=0)
    return Sums(nearest, everyone, own)


def relative_sums(points: np.ndarray, y: np.ndarray, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """Divides `everyone` and `own` by `nearest`, also where that is too small for a float."""
    everyone, own = sums.everyone / sums.nearest, sums.own / sums.nearest
    isolated = np.flatnonzero(sums.nearest < _ISOLATED)
    if len(isolated):
        halves = _halves(points)
        for rows in np.array_split(isolated, math.ceil(len(isolated) / STRIP)):
            with _threads_for(points):
                logs = points[rows] @ points.T
            logs -= halves  # The row's own half cancels in the ratio.
            logs[np.arange(len(rows)), rows] = -np.inf
            logs -= logs.max(axis=1, keepdims=True)
            kernel = np.exp(logs.clip(_FLOOR, 0, out=logs), out=logs)
            everyone[rows] = kernel.sum(axis=1)
            own[rows] = kernel.sum(axis=1, where=y[rows, None] == y)
    return everyone, own


def _threads_for(points: np.ndarray) -> contextlib.AbstractContextManager[None]:
    return one_blas_thread() if len(points) <= _FEW else contextlib.nullcontext()


def _halves(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points) / 2


def _redo_near_pairs(logs: np.ndarray, points: np.ndarray, index: int) -> None:
    """Computes distances from differences, for a point that is far from the origin."""
    rounding = 1e-12 * _halves(points[[index]])
    near = np.flatnonzero(~(logs < _FLOOR - rounding))
    logs[near] = -_halves(points[near] - points[index])
