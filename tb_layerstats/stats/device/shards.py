"""Packs the sums of a rank's shards into a few hundred bytes each, and joins those of all ranks."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats.device import sharded_rows
from tb_layerstats.stats.device.parts import GradientPart, RowSums, ValueSums, WeightPart
from tb_layerstats.stats.device.sharded_rows import Layout
from tb_layerstats.stats.gradients import GradientSums, UpdateSums
from tb_layerstats.stats.histogram import MOST_CELLS

MOST_BYTES = 96_000
"""What a rank sends, unless its variables are so many that their tables alone take more."""
_BYTES_A_VARIABLE, _BYTES_A_ROW, _BYTES_OF_ARRAYS = 330, 17, 200
_TABLE_ROWS = 64
"""The first rank unpacks so many variables at a time."""
_VALUES = np.dtype(
    [(name, np.int64) for name in ("size", "finite", "minus_inf")]
    + [(name, float) for name in ("low", "high", "mean", "std", "absolute")]
    + [("exponent", np.int16), ("first", np.int64), ("counts", np.uint32, MOST_CELLS)]
)
_WEIGHT = np.dtype(
    [("is_there", bool), ("zeros", np.int64), ("values", _VALUES), ("rows", sharded_rows.SUMMARY)]
)
_GRADIENT = np.dtype(
    [(name, np.int64) for name in ("count", "summed", "nonfinite")]
    + [(name, bool) for name in ("is_reduced", "is_whole", "is_wide")]
    + [(name, float) for name in ("squares", "last_norm", "total", "doubt")]
    + [("last", _VALUES), ("update", float, len(UpdateSums._fields))]
)
_SHARD = np.dtype(
    [("position", np.int32), ("size", np.int64), ("weight", _WEIGHT), ("gradient", _GRADIENT)]
)


class Packed(NamedTuple):
    tables: list[bytes]
    rows: dict[int, RowSums]
    """The exact sums of the smaller matrices' rows, by the variables' places."""


class Whole(NamedTuple):
    """The sums of a variable over all of its shards."""

    weight: WeightPart | None
    window: GradientSums | None
    """It has only the count and the norms."""
    gradient: GradientPart | None


class ShardTable:
    """One rank's shards. Each has a position among those of its variable, and a size."""

    def __init__(self, layouts: Sequence[Layout], shards: Sequence[tuple[int, int]]) -> None:
        self.layouts, self._table = layouts, np.zeros(len(layouts), _SHARD)
        self._table["position"], self._table["size"] = zip(*shards, strict=True)
        self._rows: dict[int, RowSums] = {}
        # The smallest that fit. That depends on the shapes alone, so all ranks choose alike.
        needy = [
            (layout.rows, at)
            for at, layout in enumerate(layouts)
            if len(layout.shape) > 1 and not layout.divides_slices
        ]
        room, self._exact = MOST_BYTES - _BYTES_A_VARIABLE * len(layouts), set()
        for rows, at in sorted(needy):
            if (room := room - _BYTES_A_ROW * rows - _BYTES_OF_ARRAYS) >= 0:
                self._exact.add(at)
        self.is_exact = len(self._exact) == len(needy)
        """Whether the statistics of all rows will be exact."""

    def set_weight(self, at: int, part: WeightPart | None) -> None:
        rows = np.zeros((), sharded_rows.SUMMARY)
        if part and isinstance(part.rows, RowSums) and at in self._exact:
            self._rows[at] = part.rows
        elif part and isinstance(part.rows, RowSums):
            rows = sharded_rows.summary(part.rows, self.layouts[at])
        self._table["weight"][at] = (True, part.zeros, _row(part.values), rows) if part else 0

    def set_gradient(self, at: int, window: GradientSums | None, part: GradientPart | None) -> None:
        self._table["gradient"][at] = 0
        row = self._table["gradient"][at]
        if window:
            row["count"], row["squares"] = window.count, window.squares
            row["last_norm"] = window.last_norm
        if part:
            total = part.total.moments
            row["is_reduced"], row["is_whole"], row["doubt"] = True, part.is_whole, part.doubt
            row["summed"], row["nonfinite"] = total.size, total.nonfinite
            row["total"], row["is_wide"] = total.squares, part.dtype.itemsize == 8
            row["last"], row["update"] = _row(part.last), part.update

    def pack(self) -> Packed:
        # The same byte of all variables goes together, as most of those are alike.
        planes = self._table.view(np.uint8).reshape(len(self._table), -1)
        parts = (planes[at : at + _TABLE_ROWS].T for at in range(0, len(planes), _TABLE_ROWS))
        return Packed([zlib.compress(part.tobytes()) for part in parts], dict(self._rows))


def join(layouts: Sequence[Layout], ranks: Sequence[Packed]) -> Iterator[Whole]:
    """Yields each variable. Raises ValueError unless the shards fit together."""
    for at, (layout, shards) in enumerate(zip(layouts, _unpacked(ranks), strict=True)):
        _, senders = np.unique(shards["position"], return_index=True)  # Replicas send the same.
        shards = shards[senders := senders[shards["size"][senders] > 0]]
        weights, weight = shards["weight"], None
        if shards["size"].sum() != math.prod(layout.shape) or len(set(weights["is_there"])) > 1:
            raise ValueError("The shards do not fit together.")
        if weights["is_there"][0]:
            weight = WeightPart(_values(weights["values"]), zeros=int(weights["zeros"].sum()))
            if at in ranks[senders[0]].rows:
                exact = [ranks[each].rows[at] for each in senders]
                weight.rows = RowSums.joined(exact, layout.along).totals()
            elif len(layout.shape) > 1:
                weight.rows = sharded_rows.joined(weights["rows"], layout)
        yield Whole(weight, *_gradient(shards["gradient"]))


def _row(values: ValueSums) -> tuple:
    each = values.moments
    spread = each.low, each.high, each.mean, each.std, values.absolute
    return each.size, each.finite, each.minus_inf, *spread, *values.grid.cells()


def _unpacked(ranks: Sequence[Packed]) -> Iterator[np.ndarray]:
    """Yields each variable's rows, one from each rank."""
    for tables in zip(*(each.tables for each in ranks), strict=True):
        planes = (np.frombuffer(zlib.decompress(each), np.uint8) for each in tables)
        rows = [each.reshape(_SHARD.itemsize, -1).T for each in planes]
        for shards in zip(*rows, strict=True):
            yield np.array(shards).view(_SHARD)[:, 0]


def _values(shards: np.ndarray) -> ValueSums:
    whole = ValueSums(absolute=float(shards["absolute"].sum()))
    moments = whole.moments
    moments.size, moments.minus_inf = int(shards["size"].sum()), int(shards["minus_inf"].sum())
    if len(shards := shards[shards["finite"] > 0]):
        counts, low, high = shards["finite"], float(min(shards["low"])), float(max(shards["high"]))
        gaps = shards["mean"] - shards["mean"][0]  # This leaves a constant without any spread.
        gap = float(np.average(gaps, weights=counts))
        deviations = float(np.sum(counts * (shards["std"] ** 2 + (gaps - gap) ** 2)))
        moments.add_sums(int(counts.sum()), float(shards["mean"][0]) + gap, deviations, low, high)
        whole.grid.add_grids(low, high, shards["exponent"], shards["first"], shards["counts"])
    return whole


def _gradient(shards: np.ndarray) -> tuple[GradientSums | None, GradientPart | None]:
    """Each rank has its own memory budget, so one may have only a sketch, or a shorter window."""
    counts = shards["count"]
    if not counts.any():
        return None, None
    is_alike = counts.min() == counts.max()
    squares = float(shards["squares"].sum()) if is_alike else math.nan
    last_norm = math.hypot(*shards["last_norm"].tolist()) if counts.all() else math.nan
    window = GradientSums(int(counts.max()), np.empty(0), squares, last_norm)
    if not shards["is_reduced"].all():
        return window, None
    last = _values(shards["last"]) if shards["last"]["size"].all() else ValueSums()
    part = GradientPart(np.dtype(np.float64 if shards["is_wide"].all() else np.float32), last=last)
    part.update = UpdateSums._make(shards["update"].sum(axis=0).tolist())
    part.is_whole, part.doubt = (
        bool(is_alike and shards["is_whole"].all()),
        float(shards["doubt"].sum()),
    )
    total = part.total.moments
    total.size = int(shards["summed"].sum())
    if finite := total.size - int(shards["nonfinite"].sum()):  # Only the norm of Σ g is needed.
        total.add_sums(
            finite, 0.0, float(shards["total"].sum()) if is_alike else math.nan, 0.0, 0.0
        )
    return window, part
