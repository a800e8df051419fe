"""Reduces one layer's output on the device that holds it.

An output is first reduced on the assumption that it is finite and of ordinary size. If its extremes
say otherwise, the probe runs again for it with a careful kernel, and keeps to that.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats import Array, sketch
from tb_layerstats.stats.activations import Piece, ReducedActivation
from tb_layerstats.stats.device import kernels
from tb_layerstats.stats.device.kernels import Range, Sums
from tb_layerstats.stats.device.parts import ValueSums
from tb_layerstats.stats.device.queue import PendingResult, Queue
from tb_layerstats.stats.ops import Ops
from tb_layerstats.stats.sketch import WIDEST
from tb_layerstats.stats.slicing import power_of_two_within

LARGEST_PIECE = 1 << 23
"""With this many values, the operations take longer to run than to start."""
_SMALL = 1 << 12
_TEMPORARY_ARRAYS = 9
"""A kernel holds at most this many arrays of its piece's size."""
MOST_WAITING = 1024
"""The results that may wait for a transfer. An allocator rounds each small array up."""


def piece_size(like: Array, itemsize: int, room: int) -> int:
    """Raises `MemoryError` if not even the smallest piece of such an array has room."""
    size, width = math.prod(like.shape), math.prod(like.shape[1:])
    fitting = room // (_TEMPORARY_ARRAYS * max(itemsize, 4))
    if fitting < min(max(min(width, WIDEST + 1), _SMALL), size):
        raise MemoryError("the device has no room to reduce an output")
    return min(max(power_of_two_within(fitting), _SMALL), LARGEST_PIECE)


class _Run(NamedTuple):
    """What one run of the kernel has reduced."""

    result: PendingResult
    piece: Piece
    size: int
    earlier: int
    """The examples before it in their group. See `Spread`."""


class DeviceActivation(ReducedActivation):
    """Gathers the same sums as its parent, from kernels that take `piece` values at a time.

    An output that is kept whole goes to the host with their results, as the estimators need it.
    """

    def __init__(
        self,
        queue: Queue,
        whole: bool,
        bounds: tuple[float, float] | None,
        unit_axis: int,
        is_extreme: bool,
        piece: int,
        sketches: bool,
    ) -> None:
        super().__init__(whole, bounds, unit_axis, sketches=sketches)
        self._queue, self._is_extreme, self._piece = queue, is_extreme, piece
        self._whole_batches: list[tuple[PendingResult, int]] = []
        self._runs: list[_Run] = []
        self._group_mean: Array | None = None
        self._squares_before = 0.0
        """Σ x² before the example whose parts are coming in."""
        self._is_spoilt = False

    def add(self, batch: Array, examples: int) -> None:
        queue, ops = self._queue, self._queue.ops
        if self.whole:
            self._whole_batches.append((queue.send({"values": ops.kept(batch)}), examples))
            return
        earlier = self._note_shape(shape := tuple(batch.shape) or (1,), examples)
        batch = batch if len(shape) > 1 else ops.xp.reshape(batch, (shape[0], 1))
        settings = {"axis": self._unit_axis % len(batch.shape), "ends": self._ends}
        settings |= {"is_extreme": self._is_extreme, "sketches": self._sketches}
        pieces, fold = list(self._pieces(shape, self._piece)), None
        last = {piece.units.start: piece for piece in pieces}
        alive: dict[int | None, Array] = {}
        for piece in pieces:
            values, units = batch[piece.place] if piece.place else batch, piece.units.start
            signs = part_signs = count = None
            if self._has_example_axis:
                signs = self._signs(math.prod(values.shape[1:]), batch)
                if piece.part is not None:
                    part_signs = self._signs(2 * WIDEST, batch)[sketch.part_signs(piece.part)]
                if size := piece.completes and earlier + piece.completes:
                    count = queue.constant(size, functools.partial(np.full, 1, size, "f4"), batch)
            state = alive.get(units), fold, self._group_mean if earlier else None
            arrays = queue.powers(batch), values, signs, part_signs, count, *state
            sums, alive[units], fold, self._group_mean = ops.run(_kernel, *arrays, **settings)
            if piece is not last[units]:
                del sums["alive"]
            self._runs.append(_Run(queue.send(sums), piece, math.prod(values.shape), earlier))
            earlier += piece.completes
            if len(self._runs) >= MOST_WAITING:
                self._take_results()

    def end_of_examples(self) -> None:
        self._group_mean = None

    def finish(self) -> bool:
        self.end_of_examples()
        while self._whole_batches:
            result, examples = self._whole_batches.pop(0)
            super().add(result()["values"], examples)
        self._take_results()
        return not self._is_spoilt

    def _take_results(self) -> None:
        values, runs, self._runs = ValueSums(self.moments, self._grid), self._runs, []
        for result, piece, size, earlier in runs:
            sums = result()
            low, high = sums["low"].item(), sums["high"].item()
            is_ordinary = 1e-7 < high - low < 1e7 or (low == high and abs(low) < 1e30)
            self._is_spoilt |= not (is_ordinary or self._is_extreme)
            if self._is_spoilt:
                return
            if not piece.part:
                self._squares_before = self.moments.squares
            values.add(sums, size)
            self._saturated += int(sums.get("saturated", 0))
            if "alive" in sums:
                self._find_alive(sums["alive"][None], piece.units)
            if "sketch" in sums and self._has_matrix:
                self._sketch.add_folded(sums["sketch"])
            if "gaps" in sums:
                unit = 1 / sums["gap_factor"].item() if self._is_extreme else 1.0
                gaps, total = (sums[name].item() * unit * unit for name in ("gaps", "total"))
                squares = self.moments.squares - self._squares_before
                self._spread.add_sums(piece.completes, earlier, squares, gaps, total)

    def _signs(self, least: int, like: Array) -> Array:
        size = 1 << (least - 1).bit_length()
        return self._queue.constant(("signs", size), lambda: sketch.sign_bytes(size), like)


def _kernel(
    ops: Ops,
    powers: Array,
    piece: Array,
    signs: Array | None,
    part_signs: Array | None,
    count: Array | None,
    alive: Array | None,
    fold: Array | None,
    mean: Array | None,
    *,
    axis: int,
    ends: tuple[float, float] | None,
    is_extreme: bool,
    sketches: bool,
) -> tuple[Sums, Array, Array | None, Array | None]:
    """Returns the sums, and the `alive`, `fold` and `mean` for the next piece.

    Args:
        ops: The framework's operations.
        powers: See `kernels.inverse_power`.
        piece: A piece of the output, with at least two axes.
        signs: The signs of the sketch. Without them, the examples are not compared.
        part_signs: Given if the piece is a part of one example. See `sketch.fold_part`.
        count: The examples in the group so far, these included; None if this one is incomplete.
        alive: Which of these units the batch's earlier pieces have shown to be alive.
        fold: The fold of the example's earlier parts, if it has any.
        mean: The mean of the group's earlier examples, if it has any. See `Spread`.
        axis: The axis of the units.
        ends: A value is saturated if it does not lie between these two.
        is_extreme: Whether to allow for values that are huge, tiny or not finite, which takes
            twice as long.
        sketches: Whether the sketch is wanted.
    """
    xp, piece = ops.xp, kernels.as_float(ops, piece)
    sums = _value_sums(ops, powers, xp.reshape(piece, (1, -1)), ends, is_extreme)
    fires = xp.any(piece != 0, axis=tuple(at for at in range(len(piece.shape)) if at != axis))
    alive = sums["alive"] = fires if alive is None else xp.logical_or(alive, fires)
    if signs is None:
        return sums, alive, None, None
    rows = xp.reshape(piece, (piece.shape[0], math.prod(piece.shape[1:])))
    if is_folded := part_signs is not None or rows.shape[1] > WIDEST:
        rows = _folded(ops, _signed(ops, rows, signs), WIDEST)
    if part_signs is not None:
        rows, width = _signed(ops, rows, part_signs), rows.shape[1]
        if fold is not None:
            rows = xp.concatenate([fold[:, :width] + rows, fold[:, width:]], axis=1)
    if count is None:
        return sums, alive, rows, mean
    if sketches:
        signed = rows if is_folded else _signed(ops, rows, signs)
        sums["sketch"] = _folded(ops, signed, sketch.COLUMNS)
    mean = rows[0] if mean is None else mean
    gaps = rows - mean
    total = xp.sum(gaps, axis=0)
    if is_extreme:
        largest = xp.amax(xp.abs(xp.reshape(gaps, (1, -1))), axis=1)
        sums["gap_factor"] = kernels.inverse_power(ops, largest, powers)
    for name, each in (("gaps", gaps), ("total", total)):
        each = each * sums["gap_factor"] if is_extreme else each
        sums[name] = xp.sum(each * each)
    return sums, alive, None, mean + total / ops.cast(count, 8 * ops.itemsize(rows))


def _value_sums(
    ops: Ops, powers: Array, values: Array, ends: tuple[float, float] | None, is_extreme: bool
) -> Sums:
    xp = ops.xp
    finite = kernels.is_finite(ops, values) if is_extreme else None
    low, high = kernels.extremes(ops, values, finite)
    factor = kernels.inverse_power(ops, xp.maximum(-low, high), powers) if is_extreme else None
    span = Range(low, high, factor)
    sums = kernels.power_sums(ops, values, finite, span, 4)
    sums |= kernels.grid_counts(ops, values, finite, span, powers)
    if is_extreme:
        sums |= kernels.minus_inf(ops, values)
    if ends:
        beyond = xp.logical_or(values <= ends[0], values >= ends[1])
        sums["saturated"] = xp.sum(beyond if finite is None else xp.logical_and(beyond, finite))
    return sums


def _signed(ops: Ops, rows: Array, signs: Array) -> Array:
    return rows * ops.cast(signs[: rows.shape[1]], 8 * ops.itemsize(rows))


def _folded(ops: Ops, signed: Array, columns: int) -> Array:
    """As `sketch.fold`, for rows that are already multiplied by their signs."""
    xp, (count, width) = ops.xp, signed.shape
    rest = width % columns
    if rest == width:
        return signed
    folded = xp.sum(xp.reshape(signed[:, : width - rest], (count, -1, columns)), axis=1)
    return xp.concatenate([folded[:, :rest] + signed[:, width - rest :], folded[:, rest:]], axis=1)
