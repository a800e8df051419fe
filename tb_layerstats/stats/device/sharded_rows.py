"""The statistics of a matrix's rows of units, from what its shards can say in a few numbers.

Where the shards divide the units, each holds a part of every row. Exact sums would then take
numbers for every row from every shard, so those of a large matrix are estimated or absent.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats.device.parts import RowSums, RowTotals
from tb_layerstats.stats.weights import units_last

_PROJECTIONS = 16
_DOUBT = 7
"""A squared norm is over this many times that of its projections once in 30,000 times."""
_MOST_VARIANCE = 0.01
"""With squared norms of variance v, relative to their mean, the mean norm is within 3v/8."""
_EDGES = 12
SUMMARY = np.dtype(
    [
        ("rows", np.int64),
        ("units", np.int64),
        ("norms", float),
        ("deviations", float),
        ("zero_slices", np.int64),
        ("edges", np.int32, _EDGES),  # Where runs of zero slices begin and end; -1 if too many do.
        ("of_means", float),  # The part of the squared norm that lies in the rows' means.
        ("means", np.float32, _PROJECTIONS),
        ("squares", np.float32, _PROJECTIONS),  # Of the rows' squared norms, less their mean.
    ]
)


class Layout(NamedTuple):
    """A sharded variable."""

    shape: tuple[int, ...]
    unit_axis: int
    along: int
    """The axis that the shards divide."""

    @property
    def divides_units(self) -> bool:
        return len(self.shape) > 1 and self.unit_axis % len(self.shape) == self.along

    @property
    def divides_slices(self) -> bool:
        """Whether each slice that `zero_rows` counts lies in one shard."""
        if self.unit_axis not in (0, 1):
            return self.along == 0
        return self.along == (1 - self.unit_axis if len(self.shape) == 2 else 2)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.shape[self.unit_axis]


def summary(rows: RowSums, layout: Layout) -> np.ndarray:
    out, totals = np.zeros((), SUMMARY), rows.totals()
    for name, value in totals._asdict().items():
        out[name] = value
    if not layout.divides_slices:
        used = units_last(rows.used, rows.axis)
        unused = ~used.any(axis=tuple(range(1, used.ndim)))
        edges = np.flatnonzero(np.diff(np.r_[False, unused, False]))
        out["edges"] = np.r_[edges, [0] * (_EDGES - len(edges))] if len(edges) <= _EDGES else -1
    if layout.divides_units:
        of_means = rows.units * rows.mean.ravel() ** 2
        squares = rows.deviations.ravel() + of_means
        out["of_means"], out["means"] = of_means.sum(), _projected(rows.mean.ravel())
        out["squares"] = _projected(squares - squares.mean()) / (squares.mean() or 1)
    return out


def joined(summaries: np.ndarray, layout: Layout) -> RowTotals:
    """`summaries` has one for each shard that is not empty."""
    zeros = summaries["zero_slices"].sum() if layout.divides_slices else _shared(summaries["edges"])
    norms, deviations = summaries["norms"].sum(), summaries["deviations"].sum()
    if layout.divides_units and len(summaries) > 1:
        norms, deviations = _norms(summaries), _deviations(summaries)
    units = layout.shape[layout.unit_axis]
    return RowTotals(layout.rows, units, float(norms), float(deviations), float(zeros))


def _shared(edges: np.ndarray) -> float:
    """Counts the slices that are zero in all shards."""
    known = edges[edges[:, 0] >= 0]
    runs = np.zeros(known.max(initial=0) + 1, int)
    np.add.at(runs, known[:, ::2], 1)
    np.add.at(runs, known[:, 1::2], -1)
    count = int(np.count_nonzero(runs.cumsum() == len(known)))
    return count if len(known) == len(edges) or not count else math.nan


def _norms(summaries: np.ndarray) -> float:
    """The root of the rows' mean squared norm is their mean norm, but for their variance."""
    rows = summaries["rows"][0]
    squares = summaries["deviations"] + summaries["of_means"]
    gaps = np.einsum("i,ij->j", squares / (squares.sum() or 1), summaries["squares"])
    variance = np.sum(gaps * gaps) / rows
    norms = math.sqrt(rows * squares.sum()) * (1 - variance / 8)
    return norms if variance <= _MOST_VARIANCE else math.nan


def _deviations(summaries: np.ndarray) -> float:
    """The rows' means hold a part that all shards share, and one in which they differ.

    The sum of the two is exact, so only the smaller has to be estimated.
    """
    units, means = summaries["units"], summaries["means"].astype(float)
    gaps = means - means[0]
    mean_gap = np.average(gaps, axis=0, weights=units)
    shared = units.sum() * np.sum((means[0] + mean_gap) ** 2)
    between = np.sum(units[:, None] * (gaps - mean_gap) ** 2)
    exact = summaries["of_means"].sum()
    total = summaries["deviations"].sum() + (between if between < shared else exact - shared)
    is_in_range = shared + between >= exact / 100  # Tiny means are lost in 32 bits.
    return (
        total if is_in_range and (_DOUBT - 1) * min(shared, between) <= 0.04 * total else math.nan
    )


def _projected(vector: np.ndarray) -> np.ndarray:
    """A linear map that keeps the squared norm, on average."""
    return np.einsum("ij,j->i", _directions(len(vector)), vector) / math.sqrt(_PROJECTIONS)


@functools.lru_cache(4)
def _directions(length: int) -> np.ndarray:
    # This generator's stream is the same in every NumPy release.
    return np.random.RandomState(0).standard_normal((_PROJECTIONS, length)).astype(np.float16)
