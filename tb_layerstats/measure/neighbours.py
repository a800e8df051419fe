"""Sums of the kernel k_ij = exp(−‖p_i − p_j‖² / 2) over each example's neighbours j ≠ i.

`points` has one row an example, and `y` their classes, in rising order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_FLOOR = -80.0  # below it, exp gives subnormal numbers, which are slow
_ISOLATED = np.exp(_FLOOR + 30)  # a smaller kernel value is too near the floor to divide by
_FAR = 1e9  # past this ‖p‖²/2, even float64 loses a small distance in the difference of products
_STRIP = 128
# Rows, columns and depth of a product that OpenBLAS keeps on the calling thread. A larger one wakes
# threads that go on spinning, and slow the next dozen training steps.
_SMALL_TILE = 16, 64, 511
_FEW = 2048  # with more examples, those threads save more than they cost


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
    for start, logs in _lower_strips(points, halves):
        rows = slice(start, start + len(logs))
        for row in np.flatnonzero(halves[rows] > _FAR).tolist():
            _redo_near_pairs(logs[row], points, start + row)
        kernel = np.exp(logs.clip(_FLOOR, 0, out=logs), out=logs)
        np.fill_diagonal(kernel[:, start:], 0)
        nearest[rows], everyone[rows] = kernel.max(axis=1), np.einsum("ij->i", kernel)
        np.maximum(nearest[:start], kernel[:, :start].max(axis=0), out=nearest[:start])
        everyone[:start] += kernel[:, :start].sum(axis=0)
        first = int(np.searchsorted(y, y[start]))  # earlier columns are of other classes
        kin = kernel[:, first:]
        if y[rows][-1] != y[start]:
            kin = kin * (y[rows, None] == y[first : rows.stop])
        own[rows] = np.einsum("ij->i", kin)
        own[first:start] += kin[:, : start - first].sum(axis=0)
    return Sums(nearest, everyone, own)


def relative_sums(points: np.ndarray, y: np.ndarray, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """`everyone` and `own` as multiples of `nearest`, also where that is too small for a float."""
    everyone, own = sums.everyone / sums.nearest, sums.own / sums.nearest
    isolated = np.flatnonzero(sums.nearest < _ISOLATED)
    if len(isolated):
        halves = _halves(points)
        for rows in np.array_split(isolated, math.ceil(len(isolated) / _STRIP)):
            logs = points[rows] @ points.T - halves  # the row's own half cancels in the ratio
            logs[np.arange(len(rows)), rows] = -np.inf
            logs -= logs.max(axis=1, keepdims=True)
            kernel = np.exp(logs.clip(_FLOOR, 0, out=logs), out=logs)
            everyone[rows] = kernel.sum(axis=1)
            own[rows] = kernel.sum(axis=1, where=y[rows, None] == y)
    return everyone, own


def _halves(points: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", points, points) / 2


def _redo_near_pairs(logs: np.ndarray, points: np.ndarray, index: int) -> None:
    """From differences, for a point far from the origin."""
    rounding = 1e-12 * _halves(points[[index]])
    near = np.flatnonzero(~(logs < _FLOOR - rounding))
    logs[near] = -_halves(points[near] - points[index])


def _lower_strips(points: np.ndarray, halves: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Strips of rows of ln k, up to the diagonal, each after its first index; to be overwritten."""
    count, width = points.shape
    rows, columns, depth = _SMALL_TILE if count <= _FEW else (_STRIP, _STRIP, width + 2)
    depth = math.ceil((width + 2) / math.ceil((width + 2) / depth))
    strips = range(0, count, _STRIP)
    left = np.zeros((_STRIP, width + 2), points.dtype)
    right = np.empty((len(strips), _STRIP // columns, width + 2, columns), points.dtype)
    buffer = np.empty(len(strips) * _STRIP * _STRIP, points.dtype)
    for index, start in enumerate(strips):
        # With two more columns, one product gives p_i·p_j − ‖p_i‖²/2 − ‖p_j‖²/2.
        strip = points[start : start + _STRIP]
        left[: len(strip), :width], left[:, -1] = strip, 1
        left[: len(strip), -2] = -halves[start : start + _STRIP]
        right[index] = left.reshape(-1, columns, width + 2).swapaxes(1, 2)
        left[:, -2:] = left[:, [-1, -2]]
        logs = buffer[: _STRIP * (start + _STRIP)].reshape(_STRIP, -1)
        _multiply(
            left.reshape(-1, rows, width + 2),
            right[: index + 1].reshape(-1, 1, width + 2, columns),
            logs.reshape(_STRIP // rows, rows, -1, columns).transpose(2, 0, 1, 3),
            depth,
        )
        yield start, logs[: len(strip), :count]


def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray, depth: int) -> None:
    """`left @ right`, as a sum of products of that depth."""
    np.matmul(left[..., :depth], right[:, :, :depth], out=out)
    for start in range(depth, left.shape[-1], depth):
        out += left[..., start : start + depth] @ right[:, :, start : start + depth]
