"""Estimates of I(X;T) and I(T;Y), in bits. docs/information.md has the formulas and sources.

`t` has a finite row for each example; `y` has class indices 0, 1, ... with none missing.
"""

import numpy as np

from tb_layerstats.stats.blocks import row_blocks, sum_of_squares
from tb_layerstats.stats.neighbours import kernel_sums, relative_sums

_NEAR = 1e3  # Float32 is twice as fast, and exact enough if no squared norm is larger than this.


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
    sums = kernel_sums(points, y)
    total = _mean_surprise(sums.everyone, len(y))
    return max(total, 0.0), max(total - _mean_surprise(sums.own, np.bincount(y)[y]), 0.0)


def adaptive(t: np.ndarray, y: np.ndarray, noise: float) -> tuple[float, float]:
    varies = (t != t[0]).any(axis=0)
    if not varies.any():
        return 0.0, 0.0
    t = t.compress(varies, axis=1) if varies.mean() < 0.8 else t  # Skips dead units.
    order = np.argsort(y, kind="stable")
    points = _standardised_quickly(t[order], noise) if t.dtype == np.float32 else None
    points = _standardised(t[order], noise) if points is None else points
    if points is None:
        return 0.0, 0.0
    y = y[order]
    sums = kernel_sums(points, y)
    everyone, own = relative_sums(points, y, sums)
    votes = np.log2((own + np.bincount(y)[y] / len(y)) / (everyone + 1))
    return max(_mean_surprise(sums.everyone, len(y)), 0.0), max(entropy(y) + votes.mean(), 0.0)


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


def _standardised_quickly(t: np.ndarray, noise: float) -> np.ndarray | None:
    """Does the same in float32, or returns None where that would not be exact enough."""
    mean = t.mean(axis=0, dtype=np.float64)
    origin = mean.astype(np.float32)
    with np.errstate(all="ignore"):
        points = np.subtract(t, origin, out=t)
        squares = np.einsum("ij,ij->i", points, points).astype(np.float64)
        kept, far = np.split(np.argsort(squares, kind="stable"), [len(t) - len(t) // 100])
        centre = (len(t) * (mean - origin) - points[far].sum(axis=0)) / len(kept)
        variance = noise * (squares[kept].mean() - sum_of_squares(centre))
    if not (1e-25 < variance < 1e25 and squares.max() < _NEAR * variance):
        return None
    points *= np.float32(variance**-0.5)
    return points


def _mean_surprise(neighbours: np.ndarray, counts: np.ndarray | int) -> float:
    """−mean_i log2 mean_j k_ij, with j = i included."""
    return float(-np.log2((1 + neighbours) / counts).mean())
