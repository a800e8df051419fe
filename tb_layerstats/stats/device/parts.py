"""Turns what the kernels return into sums that merge.

A large tensor's pieces and a sharded one's shards are then the same case.
"""

import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from tb_layerstats.stats import spectrum
from tb_layerstats.stats.device import kernels
from tb_layerstats.stats.device.queue import Fetched
from tb_layerstats.stats.histogram import BUCKETS, GridHistogram, even_buckets
from tb_layerstats.stats.moments import Moments
from tb_layerstats.stats.tails import FourMoments, moved


@dataclass
class Values:
    """What is known of entries regardless of their places."""

    moments: Moments = field(default_factory=Moments)
    grid: GridHistogram = field(default_factory=GridHistogram)
    counts: np.ndarray | None = None
    """Those of even buckets, which stand in the grid's place and do not merge."""
    absolute: float = 0.0
    """Σ |x| over the finite ones."""

    @classmethod
    def of(cls, fetched: Fetched, name: str, size: int) -> "Values":
        values, start = cls(), f"{name}."
        sums = {k.removeprefix(start): v for k, v in fetched.items() if k.startswith(start)}
        values.moments.size = size if sums else 0
        for piece in zip(*sums.values(), strict=True):
            values.add(dict(zip(sums, piece, strict=True)), 0)
        return values

    @property
    def abs_mean(self) -> float:
        return self.absolute / (self.moments.finite or math.nan)

    def add(self, sums: Fetched, size: int) -> None:
        """Takes one piece's sums. Without a count among them, all `size` values are finite."""
        number = {key: value.item() for key, value in sums.items() if value.size == 1}
        if not (count := number.get("count", size)):
            return
        unit, shift = 1 / number.get("factor", 1.0), number["first"] / count
        low, high, mean = number["low"], number["high"], (number["origin"] + shift) * unit
        second = max(number["second"] - shift * number["first"], 0.0)
        deviations = second * unit * unit
        if isinstance(self.moments, FourMoments):
            third = number["third"] - shift * (3 * second + count * shift * shift)
            fourth = number["fourth"] - moved(count, second, third, 0.0, -shift)[1]
            cube = unit * unit * unit
            self.moments.add_higher(count, mean, deviations, third * cube, fourth * cube * unit)
        self.moments.add_sums(count, mean, deviations, low, high)
        self.absolute += number.get("absolute", 0.0) * unit
        if "buckets" in sums:
            self.counts = sums["buckets"][:BUCKETS] + (0.0 if self.counts is None else self.counts)
        if "cells" in sums:
            exponent = 1 - math.frexp(number["density"])[1]
            self.grid.add_finer(
                low, high, exponent, int(number["cell"]), sums["cells"].ravel()[:-1]
            )

    def merge(self, other: "Values") -> None:
        self.moments.merge(other.moments)
        self.absolute += other.absolute
        self.grid.merge(other.grid)

    def histogram(self) -> np.ndarray:
        if self.counts is None:
            return self.grid.buckets()
        low, high = self.moments.low, self.moments.high
        return even_buckets(low, high, self.counts if low < high else self.counts[::-1])


@dataclass
class Rows:
    """Each row of units in a weight. The arrays have the weight's axes, with one unit."""

    axis: int
    units: int
    mean: np.ndarray
    deviations: np.ndarray
    used: np.ndarray
    """Whether any entry is other than zero."""

    @classmethod
    def of(cls, fetched: Fetched, shape: tuple[int, ...], axis: int) -> "Rows":
        """An entry that is not finite counts as zero."""
        unit = 1 / fetched["values.factor"].flat[0].item()
        origin, first, second = (
            fetched[f"rows.{name}"].astype(np.float64) for name in ("origin", "first", "second")
        )
        units = np.array(shape[axis])
        if axis == 0:  # Each piece has then given a row of its own.
            length = kernels.piece_length((1, *shape))  # What has several pieces is not stacked.
            units = np.diff([*range(0, shape[0], length), shape[0]])
            units = units.reshape(-1, *(1,) * (len(shape) - 1))
        shift = first / units
        deviations = np.maximum(second - shift * first, 0) * unit * unit
        rows = cls(axis, shape[axis], (origin + shift) * unit, deviations, fetched["rows.used"])
        return rows._pooled(units) if units.size > 1 else rows

    @classmethod
    def joined(cls, parts: "list[Rows]", along: int) -> "Rows | None":
        if not parts:
            return None
        axis = parts[0].axis
        means, deviations, used = (
            np.concatenate([getattr(part, name) for part in parts], along)
            for name in ("mean", "deviations", "used")
        )
        if along != axis:
            return cls(axis, parts[0].units, means, deviations, used)
        units = np.concatenate([np.full(part.mean.shape, part.units) for part in parts], axis)
        return cls(axis, sum(part.units for part in parts), means, deviations, used)._pooled(units)

    def _pooled(self, units: np.ndarray) -> "Rows":
        """For rows that come in several parts along their axis, each with that many `units`."""
        axis = self.axis
        mean = (self.mean * units).sum(axis, keepdims=True) / self.units
        deviations = (self.deviations + units * (self.mean - mean) ** 2).sum(axis, keepdims=True)
        used = np.asarray(self.used.any(axis, keepdims=True))
        return Rows(axis, self.units, mean, deviations, used)


@dataclass
class WeightPart:
    values: Values = field(default_factory=Values)
    rows: Rows | None = None
    """None for a vector, and for an empty shard."""
    zeros: int = 0
    """Of a vector."""
    spectral_norm: float = math.nan
    """Absent for shards, whose ranks would have to meet for each product."""

    @classmethod
    def of(cls, fetched: Fetched, shape: tuple[int, ...], axis: int) -> "WeightPart":
        part = cls(Values.of(fetched, "values", math.prod(shape)))
        if len(shape) < 2:
            part.zeros = int(fetched["zeros"])
            return part
        part.rows = Rows.of(fetched, shape, axis)
        square = math.nan
        if part.values.moments.nonfinite or not part.values.moments.abs_max:
            return part
        if "traces" in fetched:
            square = spectrum.top_of_squarings(fetched["traces"])
        elif "alongs" in fetched:
            square = spectrum.top_of_steps(fetched["alongs"].ravel(), fetched["lengths"].ravel())
        part.spectral_norm = math.sqrt(square) / fetched["values.factor"].flat[0].item()
        return part

    @classmethod
    def joined(cls, parts: "list[WeightPart]", along: int) -> "WeightPart":
        rows = Rows.joined([part.rows for part in parts if part.rows], along)
        return cls(_merged([part.values for part in parts]), rows, sum(p.zeros for p in parts))


@dataclass
class GradientPart:
    dtype: np.dtype
    total: Values = field(default_factory=Values)
    last: Values = field(default_factory=Values)
    change: float = 0.0
    """‖after − before‖² of the weight, over the entries finite in both."""
    size: float = 0.0
    """‖before‖² over the same entries; NaN if that was not kept."""
    pushed: int = 0
    """In a variable of under 32 bits, the entries with a last gradient."""
    lost: int = 0
    """Those of them that the update left unchanged."""
    used: int = 0
    """The entries that ever had a gradient, by Adam's state."""
    under: int = 0
    """Those of them that lie under its ε."""

    @classmethod
    def of(cls, fetched: Fetched, size: int) -> "GradientPart":
        def total(name: str, otherwise: float = 0) -> float:
            return sum(fetched[name].tolist()) if name in fetched else otherwise

        counts = "update.pushed", "update.lost", "epsilon.used", "epsilon.under"
        return cls(
            fetched["total.low"].dtype,
            Values.of(fetched, "total", size),
            Values.of(fetched, "last", size),
            total("update.change"),
            total("update.size", math.nan),
            *(int(total(name)) for name in counts),
        )

    @classmethod
    def joined(cls, parts: "list[GradientPart]") -> "GradientPart":
        numbers = ("change", "size", "pushed", "lost", "used", "under")
        return cls(
            parts[0].dtype,
            _merged([part.total for part in parts]),
            _merged([part.last for part in parts]),
            *(sum(getattr(part, name) for part in parts) for name in numbers),
        )


_Part = TypeVar("_Part", WeightPart, GradientPart)


@dataclass
class Joined(Generic[_Part]):
    """Stands for a sharded tensor that its ranks have reduced already."""

    part: _Part


def _merged(parts: list[Values]) -> Values:
    whole = Values()
    for part in parts:
        whole.merge(part)
    return whole
