"""Estimates of I(X;T) and I(T;Y), in bits. docs/information.md has the formulas and sources.

`t` has a finite row for each example; `y` has class indices 0, 1, ... with none missing.
"""

import numpy as np

from tb_layerstats.stats.blocks import row_blocks, sum_of_squares
from tb_layerstats.stats.neighbours import kernel_sums, relative_sums

_NEAR = 1e3  # Float32 is twice as fast, and exact enough if no squared norm is larger than this.
_FEW_VALUES = 1 << 16


def entropy(symbols: np.ndarray) -> float:
    shares = np.unique(symbols, return_counts=True)[1] / len(symbols)
    return float(0.0 - (shares * np.log2(shares)).sum())


def binning(t: np.ndarray, y: np.ndarray, width: float) -> tuple[float, float]:
    known: dict[bytes, int] = {}
    # Adding 0.0 turns −0.0 into 0.0, whose bytes differ.
    rows = (row for block in row_blocks(t) for row in np.floor(block / width) + 0.0)
    symbols = np.array([known.setdefault(row.tobytes(), len(known)) for row in rows])
    total = entropy(symbols)
    within = entropy(symbols * (y.max() + 1) + y) - entropy(y)
    return total, max(total - within, 0.0)


def kernel(t: np.ndarray, y: np.ndarray, variance: float) -> tuple[float, float]:
    order = np.argsort(y, kind="stable")
    points, y = t[order] - np.median(t, axis=0).astype(np.float64), y[order]
    points /= np.sqrt(variance)
    sums = kernel_sums(points[None], y)
    total = _mean_surprise(sums.everyone, len(y)).item()
    return max(total, 0.0), max(total - _mean_surprise(sums.own, np.bincount(y)[y]).item(), 0.0)


def adaptive(stack: np.ndarray, y: np.ndarray, noise: float) -> np.ndarray:
    """Takes a `t` for each of several layers, and gives a row of both estimates for each.

    Most of the time for a small layer goes to starting NumPy's operations, which they share.
    """
    if stack[0].size > _FEW_VALUES:
        varies = (stack != stack[:, :1]).any(axis=(0, 1))
        if 0 < varies.mean() < 0.8:  # Skips dead units.
            stack = stack.compress(varies, axis=2)
    order = np.argsort(y, kind="stable")
    estimates, is_done = np.zeros((len(stack), 2)), np.zeros(len(stack), bool)
    if stack.dtype == np.float32:
        points, is_done = _standardised_quickly(stack.take(order, axis=1), noise)
        if is_done.any():
            estimates[is_done] = _of_points(points if is_done.all() else points[is_done], y[order])
        del points
    for layer in np.flatnonzero(~is_done):
        if (exact := _standardised(stack[layer, order], noise)) is not None:
            estimates[layer] = _of_points(exact[None], y[order])[0]
    return estimates


def _of_points(points: np.ndarray, y: np.ndarray) -> np.ndarray:
    sums = kernel_sums(points, y)
    everyone, own = relative_sums(points, y, sums)
    votes = np.log2((own + np.bincount(y)[y] / len(y)) / (everyone + 1))
    pairs = _mean_surprise(sums.everyone, len(y)), entropy(y) + votes.mean(axis=1)
    return np.maximum(np.column_stack(pairs), 0.0)


def _standardised(t: np.ndarray, noise: float) -> np.ndarray | None:
    """Centres the rows, and scales them so that the added noise has variance 1.

    It returns None for a constant layer, and may overwrite `t`.
    """
    points = t.astype(np.float64, copy=False)
    points /= max(points.max(), -points.min()) or 1.0  # Squares must not overflow or vanish.
    centred = points - points.mean(axis=0)
    by_distance = np.argsort(np.einsum("ij,ij->i", centred, centred), kind="stable")
    del centred
    points -= points[by_distance[0]].copy()  # Equal rows become exact zeros.
    for count in (len(t) - len(t) // 100, len(t)):
        kept = points[by_distance[:count]]
        centre = kept.mean(axis=0)
        kept -= centre
        if spread := sum_of_squares(kept) / count:
            points -= centre
            points /= np.sqrt(noise * spread)
            near = np.einsum("ij,ij->i", points, points).max() < _NEAR
            return points.astype(np.float32) if near else points
    return None


def _standardised_quickly(stack: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Does the same to a stack in float32, and says for which layers that is exact enough."""
    count, layers = stack.shape[1], np.arange(len(stack))[:, None]
    mean = np.einsum("lij->lj", stack, dtype=np.float64) / count
    origin = mean.astype(np.float32)
    with np.errstate(all="ignore"):
        points = np.subtract(stack, origin[:, None], out=stack)
        squares = np.einsum("lij,lij->li", points, points).astype(np.float64)
        kept, far = np.split(np.argsort(squares, kind="stable"), [count - count // 100], axis=1)
        centre = (count * (mean - origin) - points[layers, far].sum(axis=1)) / kept.shape[1]
        variance = noise * (squares[layers, kept].mean(axis=1) - (centre * centre).sum(axis=1))
        points *= (variance**-0.5).astype(np.float32)[:, None, None]
        is_near = squares.max(axis=1) < _NEAR * variance
    return points, is_near & (variance > 1e-25) & (variance < 1e25)


def _mean_surprise(neighbours: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """−mean_i log2 mean_j k_ij for each layer, with j = i included."""
    return -np.log2((1 + neighbours) / counts).mean(axis=1)
