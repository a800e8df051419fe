"""Turns what the kernels return into sums that merge.

The pieces of a large tensor merge in the same way as the shards of a sharded one.
"""

import math
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tb_layerstats.stats import spectrum
from tb_layerstats.stats.device.queue import Fetched
from tb_layerstats.stats.gradients import GradientSums, ReducedGradient, SquaredNorms, UpdateSums
from tb_layerstats.stats.histogram import BUCKETS, GridHistogram, even_buckets, histogram
from tb_layerstats.stats.moments import FourMoments, Moments
from tb_layerstats.stats.weights import (
    ReducedWeight,
    abs_sum,
    count_zero_slices,
    has_spectrum,
    units_last,
)


@dataclass
class ValueSums:
    """The sums over a tensor's entries that do not depend on the entries' positions."""

    moments: Moments = field(default_factory=Moments)
    grid: GridHistogram = field(default_factory=GridHistogram)
    counts: np.ndarray | None = None
    """The counts of even buckets, in place of the grid. They cannot merge across shards."""
    absolute: float = 0.0
    """Σ |x| over the finite entries."""

    @classmethod
    def of(cls, fetched: Fetched, name: str, size: int, scale: float = 1.0) -> "ValueSums":
        """Describes the values divided by `scale`. A grid survives only a power of two."""
        values, start = cls(), f"{name}."
        sums = {k.removeprefix(start): v for k, v in fetched.items() if k.startswith(start)}
        if scale != 1:
            sums |= {name: sums[name].astype(np.float64) / scale for name in ("low", "high")}
            scaled = sums.keys() & {"factor", "density"}
            sums |= {name: sums[name].astype(np.float64) * scale for name in scaled}
            if "cells" in sums and math.frexp(scale)[0] != 0.5:
                return values
        values.moments.size = size if sums else 0
        for piece in zip(*sums.values(), strict=True):
            values.add(dict(zip(sums, piece, strict=True)), 0)
        return values

    @classmethod
    def of_array(cls, array: np.ndarray, has_histogram: bool) -> "ValueSums":
        """Makes the same with NumPy."""
        values = cls(moments := Moments.of(array))
        if has_histogram:
            counts = histogram(array, moments=moments)[:, 2]
            values.counts = counts if moments.low < moments.high else counts[::-1]
            values.absolute = abs_sum(array, moments)
        return values

    def add(self, sums: Fetched, size: int) -> None:
        """Takes one piece's sums. Without a count among them, all `size` values are finite."""
        number = {key: value.item() for key, value in sums.items() if value.size == 1}
        self.moments.minus_inf += number.get("minus_inf", 0)
        if not (count := number.get("count", size)):
            return
        unit, shift = 1 / number.get("factor", 1.0), number["first"] / count
        low, high, mean = number["low"], number["high"], (number["origin"] + shift) * unit
        deviations = max(number["second"] - shift * number["first"], 0.0) * unit * unit
        if isinstance(self.moments, FourMoments):
            cube = unit * unit * unit
            higher = number["third"] * cube, number["fourth"] * cube * unit
            self.moments.add_higher(count, mean, deviations, shift * unit, *higher)
        self.moments.add_sums(count, mean, deviations, low, high)
        self.absolute += number.get("absolute", 0.0) * unit
        if "buckets" in sums:
            self.counts = sums["buckets"][:BUCKETS] + (0.0 if self.counts is None else self.counts)
        if "cells" in sums:
            exponent, first = 1 - math.frexp(number["density"])[1], int(number["cell"])
            self.grid.add_finer(low, high, exponent, first, sums["cells"].ravel()[:-1])

    def histogram(self) -> np.ndarray:
        if self.counts is None:
            return self.grid.buckets()
        low, high = self.moments.low, self.moments.high
        return even_buckets(low, high, self.counts if low < high else self.counts[::-1])


class RowTotals(NamedTuple):
    """See `ReducedWeight`."""

    rows: int
    units: int
    norms: float
    deviations: float
    zero_slices: float


@dataclass
class RowSums:
    """The sums of each row of units. The arrays have the weight's axes, with a single unit."""

    axis: int
    units: int
    mean: np.ndarray
    deviations: np.ndarray
    used: np.ndarray
    """Whether any entry of the row is other than zero."""

    @classmethod
    def of(cls, fetched: Fetched, shape: tuple[int, ...], axis: int) -> "RowSums":
        """An entry that is not finite counts as zero."""
        unit = 1 / fetched["values.factor"].flat[0].item()
        origin, first, second = (
            fetched[f"rows.{name}"].astype(np.float64) for name in ("origin", "first", "second")
        )
        shift = first / shape[axis]
        deviations = np.maximum(second - shift * first, 0) * unit * unit
        return cls(axis, shape[axis], (origin + shift) * unit, deviations, fetched["rows.used"])

    @classmethod
    def joined(cls, parts: "list[RowSums]", along: int) -> "RowSums":
        axis = parts[0].axis
        means, deviations, used = (
            np.concatenate([getattr(part, name) for part in parts], along)
            for name in ("mean", "deviations", "used")
        )
        if along != axis:
            return cls(axis, parts[0].units, means, deviations, used)
        units = np.concatenate([np.full(part.mean.shape, part.units) for part in parts], axis)
        return cls(axis, sum(part.units for part in parts), means, deviations, used)._pooled(units)

    def totals(self) -> RowTotals:
        norms = np.sqrt(self.deviations + self.units * self.mean**2)
        sums = float(norms.sum()), float(self.deviations.sum())
        zeros = count_zero_slices(units_last(self.used, self.axis))
        return RowTotals(norms.size, self.units, *sums, zeros)

    def _pooled(self, units: np.ndarray) -> "RowSums":
        """Joins rows that come in parts along their axis. `units` holds each part's length."""
        axis = self.axis
        mean = (self.mean * units).sum(axis, keepdims=True) / self.units
        deviations = (self.deviations + units * (self.mean - mean) ** 2).sum(axis, keepdims=True)
        used = np.asarray(self.used.any(axis, keepdims=True))
        return RowSums(axis, self.units, mean, deviations, used)


@dataclass
class WeightPart:
    """The sums of a variable, or of one shard of it."""

    values: ValueSums = field(default_factory=ValueSums)
    rows: RowSums | RowTotals | None = None
    """It is None for a vector, and for an empty shard."""
    zeros: int = 0
    """The entries of a vector that are zero."""
    spectral_norm: float = math.nan
    """It is absent for shards, as the ranks would have to exchange every product."""

    @classmethod
    def of(cls, fetched: Fetched, shape: tuple[int, ...], axis: int) -> "WeightPart":
        part = cls(ValueSums.of(fetched, "values", math.prod(shape)))
        if len(shape) < 2:
            part.zeros = int(fetched["zeros"])
            return part
        part.rows = RowSums.of(fetched, shape, axis)
        if not has_spectrum(part.values.moments):
            return part
        square = math.nan
        if "traces" in fetched:
            square = spectrum.top_of_squarings(fetched["traces"])
        elif "alongs" in fetched:
            square = spectrum.top_of_steps(fetched["alongs"].ravel(), fetched["lengths"].ravel())
        part.spectral_norm = math.sqrt(square) / fetched["values.factor"].flat[0].item()
        return part

    def reduced(self) -> ReducedWeight:
        values, rows, moments = self.values, self.rows, self.values.moments
        if rows is None:
            rows = RowTotals(moments.finite, 1, values.absolute, 0, self.zeros)
        totals = rows.totals() if isinstance(rows, RowSums) else rows
        return ReducedWeight(moments, values.histogram, *totals, self.spectral_norm)


@dataclass
class GradientPart:
    """The sums of a variable's window of gradients, or of one shard of it."""

    dtype: np.dtype
    total: ValueSums = field(default_factory=ValueSums)
    last: ValueSums = field(default_factory=ValueSums)
    update: UpdateSums = field(default_factory=UpdateSums)
    is_whole: bool = True
    """If it is not, `total` has only the right norm."""
    doubt: float = 0.0
    """See `SquaredNorms`."""

    @classmethod
    def of(cls, fetched: Fetched, size: int) -> "GradientPart":
        names = (name for name in UpdateSums._fields if f"update.{name}" in fetched)
        update = {name: sum(fetched[f"update.{name}"].tolist()) for name in names}
        update.setdefault("size", math.nan)
        total, last = (ValueSums.of(fetched, name, size) for name in ("total", "last"))
        return cls(fetched["total.low"].dtype, total, last, UpdateSums(**update))

    def reduced(self, window: GradientSums) -> ReducedGradient:
        total, last = self.total.moments, self.last
        norms = SquaredNorms.of(window, total, self.dtype, self.doubt)
        of_last = last.moments, last.absolute, last.histogram
        return ReducedGradient(norms, total, *of_last, self.update, window.last_norm, self.is_whole)


_Part = TypeVar("_Part", WeightPart, GradientPart)


@dataclass
class ReducedShards(Generic[_Part]):
    """Stands for a sharded tensor that its ranks have reduced already."""

    part: _Part
