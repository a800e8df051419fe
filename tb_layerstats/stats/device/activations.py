"""Reduces one layer's output on the device that holds it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats import Array
from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import kernels, outputs
from tb_layerstats.stats.device.parts import ValueSums
from tb_layerstats.stats.device.queue import PendingResult, Queue


class _Piece(NamedTuple):
    """The examples that one run of the kernel has reduced."""

    result: PendingResult
    shape: tuple[int, ...]
    earlier: int
    """The examples before them in their group. See `Spread`."""


class DeviceActivation(ReducedActivation):
    """Gathers the same sums as its parent, from the results of the kernel `outputs.output`.

    An output that is kept whole goes to the host with those results, as the estimators need it.
    """

    def __init__(
        self,
        queue: Queue,
        whole: bool,
        bounds: tuple[float, float] | None,
        unit_axis: int,
        is_careful: bool,
    ) -> None:
        super().__init__(whole, bounds, unit_axis)
        self._queue, self._is_careful = queue, is_careful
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
                outputs.output, *arrays, is_careful=self._is_careful, **settings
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
            if not (is_ordinary or self._is_careful):
                return False
            values.add(sums, math.prod(shape))
            self._saturated += int(sums.get("saturated", 0))
            if len(self._widths) == 1:
                self._find_alive(sums["alive"][None])
            if self._has_matrix:
                self._sketch.add_folded(sums["sketch"])
            if self._has_example_axis:
                unit = 1 / sums["factor"].item() if self._is_careful else 1.0
                gaps, total = (sums[name].item() * unit * unit for name in ("gaps", "total"))
                self._spread.add_sums(shape[0], earlier, self.moments.squares - before, gaps, total)
        return True
