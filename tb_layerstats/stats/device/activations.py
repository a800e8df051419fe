"""Reduces one layer's output on the device that holds it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats import Array, sketch
from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import kernels
from tb_layerstats.stats.device.kernels import Range, Sums
from tb_layerstats.stats.device.ops import Ops
from tb_layerstats.stats.device.parts import ValueSums
from tb_layerstats.stats.device.queue import PendingResult, Queue
from tb_layerstats.stats.spread import WIDEST


class _Piece(NamedTuple):
    """The examples that one run of the kernel has reduced."""

    result: PendingResult
    shape: tuple[int, ...]
    earlier: int
    """The examples before them in their group. See `Spread`."""


class DeviceActivation(ReducedActivation):
    """Gathers the same sums as its parent, from the results of `_kernel` on the device.

    An output that is kept whole goes to the host with those results, as the estimators need it.
    """

    def __init__(
        self,
        queue: Queue,
        whole: bool,
        bounds: tuple[float, float] | None,
        unit_axis: int,
        is_extreme: bool,
    ) -> None:
        super().__init__(whole, bounds, unit_axis)
        self._queue, self._is_extreme = queue, is_extreme
        self._copies: list[tuple[PendingResult, int]] = []
        self._pieces: list[_Piece] = []
        self._group_mean: Array | None = None

    def add(self, batch: Array, examples: int) -> None:
        queue, ops = self._queue, self._queue.ops
        if self.whole:
            self._copies.append((queue.send({"values": ops.kept(batch)}), examples))
            return
        earlier = self._note_shape(tuple(batch.shape) or (1,), examples)
        if not math.prod(batch.shape):
            return
        batch = batch if len(batch.shape) > 1 else ops.xp.reshape(batch, (-1, 1))
        settings = {"axis": self._unit_axis % len(batch.shape), "ends": self._ends}
        length = kernels.piece_length((1, *batch.shape))
        for start in range(0, batch.shape[0], length):
            piece = batch[start : start + length] if length < batch.shape[0] else batch
            signs = count = mean = None
            if self._has_example_axis:
                signs, mean = queue.signs(batch), self._group_mean if earlier else None
                size = earlier + piece.shape[0]
                count = queue.constant(size, functools.partial(np.full, 1, size, "f4"), batch)
            arrays = queue.powers(batch), piece, signs, count, mean
            sums, self._group_mean = ops.run(
                _kernel, *arrays, is_extreme=self._is_extreme, **settings
            )
            self._pieces.append(_Piece(queue.send(sums), tuple(piece.shape), earlier))
            earlier += piece.shape[0]

    def finish(self) -> bool:
        copies, pieces = self._copies, self._pieces
        self._copies, self._pieces, self._group_mean = [], [], None
        for result, examples in copies:
            super().add(result()["values"], examples)
        values = ValueSums(self.moments, self._grid)
        for result, shape, earlier in pieces:
            sums, before = result(), self.moments.squares
            low, high = sums["low"].item(), sums["high"].item()
            is_ordinary = 1e-7 < high - low < 1e7 or (low == high and abs(low) < 1e30)
            if not (is_ordinary or self._is_extreme):
                return False
            values.add(sums, math.prod(shape))
            self._saturated += int(sums.get("saturated", 0))
            if len(self._widths) == 1:
                self._find_alive(sums["alive"][None])
            if self._has_matrix:
                self._sketch.add_folded(sums["sketch"])
            if self._has_example_axis:
                unit = 1 / sums["factor"].item() if self._is_extreme else 1.0
                gaps, total = (sums[name].item() * unit * unit for name in ("gaps", "total"))
                self._spread.add_sums(shape[0], earlier, self.moments.squares - before, gaps, total)
        return True


def _kernel(
    ops: Ops,
    powers: Array,
    batch: Array,
    signs: Array | None,
    count: Array | None,
    mean: Array | None,
    *,
    axis: int,
    ends: tuple[float, float] | None,
    is_extreme: bool,
) -> tuple[Sums, Array | None]:
    """Returns the sums, and the `mean` for the next examples of the same group.

    Args:
        ops: The framework's operations.
        powers: See `kernels.inverse_power`.
        batch: The output, with at least two axes.
        signs: The signs of the sketch. Without them, the examples are not compared.
        count: The number of examples in the group so far, these included. See `Spread`.
        mean: The mean of the group's earlier examples, if it has any.
        axis: The axis of the units.
        ends: A value is saturated if it does not lie between these two.
        is_extreme: Whether to allow for values that are huge, tiny or not finite, which takes
            twice as long.
    """
    xp, batch = ops.xp, kernels.as_float(ops, batch)
    values = xp.reshape(batch, (1, -1))
    finite = kernels.is_finite(ops, values) if is_extreme else None
    low, high = kernels.extremes(ops, values, finite)
    factor = kernels.inverse_power(ops, xp.maximum(-low, high), powers) if is_extreme else None
    span = Range(low, high, factor)
    sums = kernels.power_sums(ops, values, finite, span, 4)
    sums |= kernels.grid_counts(ops, values, finite, span, powers)
    if is_extreme:
        sums |= kernels.minus_inf(ops, values)
    others = tuple(each for each in range(len(batch.shape)) if each != axis)
    sums["alive"] = xp.any(batch != 0, axis=others)
    if ends:
        beyond = xp.logical_or(values <= ends[0], values >= ends[1])
        sums["saturated"] = xp.sum(beyond if finite is None else xp.logical_and(beyond, finite))
    if signs is None:
        return sums, None
    rows = xp.reshape(batch, (batch.shape[0], math.prod(batch.shape[1:])))
    signed = rows * ops.cast(signs[: rows.shape[1]], 8 * ops.itemsize(rows))
    sums["sketch"] = _folded(ops, signed, sketch.COLUMNS)
    rows = _folded(ops, signed, WIDEST) if rows.shape[1] > WIDEST else rows
    mean = rows[0] if mean is None else mean
    gaps = rows - mean
    total = xp.sum(gaps, axis=0)
    for name, each in (("gaps", gaps), ("total", total)):
        each = each if factor is None else each * factor[0]
        sums[name] = xp.sum(each * each)
    return sums, mean + total / ops.cast(count, 8 * ops.itemsize(rows))


def _folded(ops: Ops, signed: Array, columns: int) -> Array:
    """As `sketch.fold`, for rows that are already multiplied by their signs."""
    xp, (count, width) = ops.xp, signed.shape
    rest = width % columns
    if rest == width:
        return signed
    folded = xp.sum(xp.reshape(signed[:, : width - rest], (count, -1, columns)), axis=1)
    return xp.concatenate([folded[:, :rest] + signed[:, width - rest :], folded[:, rest:]], axis=1)
