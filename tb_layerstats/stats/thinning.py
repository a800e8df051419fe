"""Picks few enough points of a long series to draw, and loses none of its extremes."""

import itertools

import numpy as np


def thinned(values: np.ndarray, stretches: int) -> np.ndarray:
    """Gives the indices of both ends, and of each stretch's least and greatest finite value.

    Each stretch also keeps its first value that is not finite. Early stretches are split further,
    so that the start stays sharp on a logarithmic axis.
    """
    count = len(values)
    if count <= 2 * stretches:
        return np.arange(count)
    edges = np.r_[np.linspace(0, count, stretches + 1), np.geomspace(1, count, stretches // 4)]
    finite = np.isfinite(values)
    lows, highs = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    kept = [0, count - 1]
    for start, stop in itertools.pairwise(np.unique(edges.round().astype(np.intp)).tolist()):
        part = slice(start, stop)
        kept += [start + int(lows[part].argmin()), start + int(highs[part].argmax())]
        if not finite[part].all():
            kept.append(start + int(finite[part].argmin()))
    return np.unique(kept)
