"""Estimates of I(X;T) and I(T;Y), in bits. docs/information.md has the formulas and sources.

`t` has one finite row an example; `y` has class indices 0, 1, ... with none missing.
"""

from collections.abc import Iterator

import numpy as np

from tb_layerstats.measure.blocks import row_blocks, sum_of_squares

_PAIRS = 1 << 17  # held at once, which bounds memory
_FLOOR = -80.0  # below it, exp gives subnormal numbers, which are slow


def entropy(symbols: np.ndarray) -> float:
    shares = np.unique(symbols, return_counts=True)[1] / len(symbols)
    return float(0.0 - (shares * np.log2(shares)).sum())


def binning(t: np.ndarray, y: np.ndarray, width: float) -> tuple[float, float]:
    known: dict[bytes, int] = {}
    rows = (row for block in row_blocks(t) for row in np.floor(block / width) + 0.0)  # no −0.0
    symbols = np.array([known.setdefault(row.tobytes(), len(known)) for row in rows])
    total = entropy(symbols)
    within = entropy(symbols * (y.max() + 1) + y) - entropy(y)
    return total, max(total - within, 0.0)


def kernel(t: np.ndarray, y: np.ndarray, variance: float) -> tuple[float, float]:
    points = (t - np.median(t, axis=0).astype(np.float64)) / np.sqrt(variance)
    sizes = np.bincount(y)
    total = within = 0.0
    for labels, nearest, everyone, own in _neighbours(points, y):
        total -= np.log2((1 + nearest * everyone) / len(y)).sum()
        within -= np.log2((1 + nearest * own) / sizes[labels]).sum()
    return max(total / len(y), 0.0), max((total - within) / len(y), 0.0)


def adaptive(t: np.ndarray, y: np.ndarray, noise: float) -> tuple[float, float]:
    points = _standardised(t, noise)
    if points is None:
        return 0.0, 0.0
    shares = np.bincount(y) / len(y)
    total = votes = 0.0
    for labels, nearest, everyone, own in _neighbours(points, y):
        total -= np.log2((1 + nearest * everyone) / len(y)).sum()
        votes += np.log2((own + shares[labels]) / (everyone + 1)).sum()
    return max(total / len(y), 0.0), max(entropy(y) + votes / len(y), 0.0)


def _standardised(t: np.ndarray, noise: float) -> np.ndarray | None:
    """Centred, and scaled so that the added noise has variance 1. None for a constant layer."""
    points = t.astype(np.float64)
    points /= max(points.max(), -points.min()) or 1.0  # squares must not overflow or vanish
    centred = points - points.mean(axis=0)
    by_distance = np.argsort(np.einsum("ij,ij->i", centred, centred), kind="stable")
    del centred
    points -= points[by_distance[0]].copy()  # equal rows become exact zeros
    for count in (len(t) - len(t) // 100, len(t)):
        kept = points[by_distance[:count]]
        centre = kept.mean(axis=0)
        kept -= centre
        if spread := sum_of_squares(kept) / count:
            points -= centre
            points /= np.sqrt(noise * spread)
            # Float32 is twice as fast, and exact enough unless some example lies far out.
            near = np.einsum("ij,ij->i", points, points).max() < 1e3
            return points.astype(np.float32) if near else points
    return None


def _neighbours(points: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """For blocks of examples i, with k_ij = exp(−d_ij / 2) over j ≠ i:

    their labels, max_j k_ij, and Σ_j k_ij / max_j k_ij over all j and over those of i's class.
    """
    if len(y) < 2:
        yield y, np.zeros(1), np.zeros(1), np.zeros(1)
        return
    order = np.argsort(y, kind="stable")
    points, y = points[order], y[order]
    class_starts = np.flatnonzero(np.diff(y, prepend=-1))
    halves = np.einsum("ij,ij->i", points, points) / 2
    step = max(_PAIRS // len(y), 64)
    for start in range(0, len(y), step):
        span = slice(start, start + step)
        # −d_ij / 2, but for the row's own constant, which cancels in the ratio.
        logs = points[span] @ points.T
        logs -= halves
        rows = np.arange(len(logs))
        logs[rows, rows + start] = -np.inf
        top = logs.max(axis=1)
        logs -= top[:, None]
        np.exp(np.maximum(logs, _FLOOR, out=logs), out=logs)
        by_class = np.add.reduceat(logs, class_starts, axis=1).astype(np.float64)
        nearest = np.exp(np.minimum(top - halves[span], 0), dtype=np.float64)
        yield y[span], nearest, by_class.sum(axis=1), by_class[rows, y[span]]
