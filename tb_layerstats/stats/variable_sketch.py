"""Sketches, which stand in for a variable or its gradient where a copy would not fit.

A sketch gives each entry a fixed random sign, and adds it to one of a prime number of sums. That
is linear, so the sum of sketches is the sketch of the sum, and it keeps a norm to within a
standard error of 1/√(2 × sums). With a prime, the entries of one row or column fall into different
sums. The functions that take `ops` may be traced into a training step.

Each gradient's own norm is known exactly, so the sketches only say how it divides into signal and
noise. They are dropped if they miss its square by over 3%.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from tb_layerstats.stats import Array
from tb_layerstats.stats.ops import Ops

SIZES = 131_071, 32_749
"""The sums of a sketch: the first of these that fits. The last gives a standard error of 0.4%."""
COPIES = 4
"""A window holds the sum, the last gradient, the next one, and the weight before the update."""
_SHIFTS = 1 << 19
"""Each piece of an array reads the table of signs from a place of its own, among this many."""
_PIECES = 1 << 18, 1 << 23
"""The least and the most values in a piece. The least fits a processor's cache."""
_SAMPLE = 1 << 16
_LEAST_IN_SAMPLE = 5_625
"""With this many entries, three standard errors of a share are at most 2 percentage points."""
_LEAST_RATIO = 1e-4
"""Sketches in float32 lose a smaller update to rounding."""


class Sketcher(NamedTuple):
    """One linear map. Only sketches that equal sketchers have made can be added or compared."""

    size: int
    piece: int
    """The values that one operation takes. It is a multiple of `size`."""

    @classmethod
    def of(cls, size: int, largest: int = 0) -> "Sketcher":
        """An accelerator wants few operations, so give it the size of its `largest` variable."""
        piece = min(max(largest // 16, _PIECES[0]), _PIECES[1])
        return cls(size, piece // size * size)

    def signs(self) -> np.ndarray:
        """The table that the other methods take, on the device of their array."""
        count = self.piece + _SHIFTS
        # A bit generator's raw stream is the same in every NumPy release.
        bits = np.random.PCG64(1).random_raw(count // 64 + 1).astype("<u8").view(np.uint8)
        return np.array([1, -1], np.float32)[np.unpackbits(bits, count=count)]

    def shifts(self, values: int) -> list[int]:
        """Where each piece of an array of that many values begins to read the signs."""
        return (np.random.PCG64(2).random_raw(-(-values // self.piece)) % _SHIFTS).tolist()

    def sketch(self, ops: Ops, array: Array, signs: Array) -> Array:
        """The result has 32 bits, or 64 if the array has."""
        total = None
        for rows in self._signed(ops, array, signs):
            total = _plus(total, ops.xp.sum(rows, axis=0))
        return total

    def before_update(
        self, ops: Ops, weight: Array, gradient: Array | None, signs: Array
    ) -> "SketchedWeight":
        sketch, squares = self._wide_sketch(ops, weight, signs)
        if gradient is None or ops.itemsize(weight) >= 4:
            return SketchedWeight(self, sketch, squares)
        sampled = ops.xp.abs(ops.cast(sample(ops, gradient), 32))
        has_gradient = ops.xp.logical_and(sampled > 0, sampled < math.inf)
        return SketchedWeight(self, sketch, squares, ops.kept(sample(ops, weight)), has_gradient)

    def _wide_sketch(self, ops: Ops, array: Array, signs: Array) -> tuple[Array, Array]:
        """Also gives the squared norm. A small update needs 64 bits to show in a sketch."""
        xp, sketch, squares = ops.xp, None, None
        for rows in self._signed(ops, array, signs):
            rows = ops.cast(rows, 64)
            sketch = _plus(sketch, xp.sum(rows, axis=0))
            squares = _plus(squares, xp.sum(rows * rows))
        return sketch, squares

    def pieces(self, ops: Ops, array: Array, signs: Array) -> Iterator[tuple[Array, Array]]:
        """Yields flat pieces, each with its signs. Entry i of a piece goes to the sum i % size."""
        values = math.prod(array.shape)
        width = values // array.shape[0]
        for start, shift in zip(range(0, values, self.piece), self.shifts(values), strict=True):
            length = min(self.piece, values - start)
            # To flatten the whole array might copy it.
            first, skipped = divmod(start, width)
            flat = ops.xp.reshape(array[first : -(-(start + length) // width)], (-1,))
            yield flat[skipped : skipped + length], signs[shift : shift + length]

    def _signed(self, ops: Ops, array: Array, signs: Array) -> Iterator[Array]:
        """Yields each piece times its signs, in rows of `size`."""
        xp, bits = ops.xp, max(8 * ops.itemsize(array), 32)
        for piece, own in self.pieces(ops, array, signs):
            signed = ops.cast(piece, bits) * ops.cast(own, bits)
            if missing := -piece.shape[0] % self.size:
                signed = xp.concatenate([signed, ops.cast(signs[:missing] * 0, bits)], axis=0)
            yield xp.reshape(signed, (-1, self.size))


class SketchedWeight(NamedTuple):
    """What is kept of a variable before an update."""

    sketcher: Sketcher
    sketch: Array
    squares: Array
    """‖w‖²"""
    sample: Array | None = None
    """Evenly spaced entries of a variable of under 32 bits."""
    has_gradient: Array | None = None
    """Whether the update had a gradient for each of those."""


class _NumPy:
    """What the functions here need of `Ops`, for NumPy's arrays."""

    xp = np
    kept = staticmethod(np.copy)

    def cast(self, array: np.ndarray, bits: int) -> np.ndarray:
        return array.astype(f"float{bits}", copy=False)

    def itemsize(self, array: np.ndarray) -> int:
        return array.itemsize


NUMPY = cast(Ops, _NumPy())


def update(
    ops: Ops, signs: Array, weight: Array, *before: Array | None, sketcher: Sketcher
) -> dict[str, Array]:
    """The kernel that compares a variable with the arrays of its `SketchedWeight`."""
    xp, (sketch, squares, sampled, has_gradient) = ops.xp, before
    step = sketcher._wide_sketch(ops, weight, signs)[0] - sketch
    sums = {"change": xp.sum(step * step), "size": squares}
    if sampled is not None:
        lost = xp.logical_and(has_gradient, sampled == sample(ops, weight))
        sums |= {"lost": xp.sum(lost), "with_gradient": xp.sum(has_gradient)}
    return sums


def read_update(fetched: Mapping[str, np.ndarray], values: int) -> dict[str, float]:
    """Turns the kernel's results into fields of `UpdateSums`. What is in doubt is NaN."""
    sums = {name: float(each) for name, each in fetched.items()}
    is_lost = fetched["change"].itemsize < 8 and sums["change"] < _LEAST_RATIO**2 * sums["size"]
    if is_lost or not math.isfinite(sums["change"]):
        sums["size"] = math.nan
    if "lost" in sums:
        stride = _stride(values)
        is_enough = stride == 1 or sums["with_gradient"] >= _LEAST_IN_SAMPLE
        sums["lost"] *= stride if is_enough else math.nan
        sums["with_gradient"] *= stride
    return sums


class Plan(NamedTuple):
    """What a window keeps of each variable, by its key. Of any other it keeps only norms."""

    exact: frozenset[int]
    sketched: frozenset[int]
    size: int
    """The sums of each sketch."""
    bytes: int
    is_complete: bool = True
    """No variable is left with its norms alone."""


def plan(sizes: Mapping[int, int], budget: int, choices: Sequence[int] = SIZES) -> Plan:
    """`sizes` holds the bytes of one copy of each variable, at 32 bits or more."""
    if (whole := COPIES * sum(sizes.values())) <= budget:
        return Plan(frozenset(sizes), frozenset(), SIZES[-1], whole)
    for size in choices:
        costs = {key: COPIES * min(each, 4 * size) for key, each in sizes.items()}
        table = 4 * (2 * _PIECES[0] + _SHIFTS) * any(each > 4 * size for each in sizes.values())
        if (needed := table + sum(costs.values())) <= budget:
            break
    # If even that is too much, the variables that are kept are spread evenly over the depth.
    share, kept, allowed, taken = max(budget - table, 0) / (needed - table), set(), 0.0, 0
    for key, cost in costs.items():
        allowed += share * cost
        if needed <= budget or taken + cost <= allowed:
            kept.add(key)
            taken += cost
    sketched = frozenset(key for key in kept if sizes[key] > 4 * size)
    taken += table * bool(sketched)
    return Plan(frozenset(kept - sketched), sketched, size, taken, needed <= budget)


def _plus(total: Array | None, term: Array) -> Array:
    return term if total is None else total + term


def sample_size(values: int) -> int:
    return -(-values // _stride(values))


def sample(ops: Ops, array: Array) -> Array:
    return ops.xp.reshape(array, (-1,))[:: _stride(math.prod(array.shape))]


def _stride(values: int) -> int:
    """It shares no factor with an axis, so that the sample meets every row and column alike."""
    stride = max(values // _SAMPLE, 1)
    while math.gcd(stride, values) > 1:
        stride += 1
    return stride
