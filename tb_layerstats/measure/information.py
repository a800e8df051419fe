"""Estimates of I(X;T) and I(T;Y), in bits. docs/information.md has the formulas and sources.

`t` has one finite row an example; `y` has class indices 0, 1, ... with none missing.
"""

from collections.abc import Iterator

import numpy as np

from tb_layerstats.measure.blocks import row_blocks, sum_of_squares

_PAIRS = 1 << 17  # held at once, which bounds memory
_ALL_PAIRS = 1 << 22  # or all of them, up to this many, where that saves half of the products
_NEAR = 1e3  # float32 is twice as fast, and exact enough if no squared norm is larger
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
    varies = (t != t[0]).any(axis=0)
    if not varies.any():
        return 0.0, 0.0
    t = t.compress(varies, axis=1) if varies.mean() < 0.75 else t  # as with dead units
    points = _standardised_quickly(t, noise) if t.dtype == np.float32 else None
    points = _standardised(t, noise) if points is None else points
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
            near = np.einsum("ij,ij->i", points, points).max() < _NEAR
            return points.astype(np.float32) if near else points
    return None


def _standardised_quickly(t: np.ndarray, noise: float) -> np.ndarray | None:
    """`_standardised` without leaving float32. None where that would not be exact enough."""
    mean = t.mean(axis=0, dtype=np.float64)
    origin = mean.astype(np.float32)
    with np.errstate(all="ignore"):
        points = t - origin
        squares = np.einsum("ij,ij->i", points, points).astype(np.float64)
        kept, far = np.split(np.argsort(squares, kind="stable"), [len(t) - len(t) // 100])
        centre = (len(t) * (mean - origin) - points[far].sum(axis=0)) / len(kept)
        variance = noise * (squares[kept].mean() - sum_of_squares(centre))
    if not (1e-25 < variance < 1e25 and squares.max() < _NEAR * variance):
        return None
    points *= np.float32(variance**-0.5)
    return points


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
    for start, logs in _products(points):
        span = slice(start, start + len(logs))
        logs -= halves  # now −d_ij / 2, but for the row's own constant, which cancels in the ratio
        rows = np.arange(len(logs))
        logs[rows, rows + start] = -np.inf
        top = logs.max(axis=1)
        logs -= top[:, None]
        np.exp(np.maximum(logs, _FLOOR, out=logs), out=logs)
        by_class = np.add.reduceat(logs, class_starts, axis=1).astype(np.float64)
        nearest = np.exp(np.minimum(top - halves[span], 0), dtype=np.float64)
        yield y[span], nearest, by_class.sum(axis=1), by_class[rows, y[span]]


def _products(points: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Blocks of rows of `points @ points.T`, each after its first index, to be overwritten."""
    count, width = points.shape
    step = max(_PAIRS // count, 64)
    if count * count > _ALL_PAIRS or width < 64:
        block = np.empty((min(step, count), count), points.dtype)
        for start in range(0, count, step):
            rows = points[start : start + step]
            yield start, np.matmul(rows, points.T, out=block[: len(rows)])
        return
    products = np.empty((count, count), points.dtype)
    for start in range(0, count, 256):
        rows, stop = points[start : start + 256], start + 256
        np.matmul(rows, points[:stop].T, out=products[start:stop, :stop])
        for left in range(0, start, 32):  # narrow strips stay in the cache while they are turned
            products[left : left + 32, start:stop] = products[start:stop, left : left + 32].T
    for start in range(0, count, step):
        yield start, products[start : start + step]
