"""The twins of the reducers in `stats`, which are the reference that the tests hold them to."""

import math

import numpy as np

from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import kernels, outputs
from tb_layerstats.stats.device.ops import Array
from tb_layerstats.stats.device.parts import GradientPart, Values, WeightPart
from tb_layerstats.stats.device.queue import Queue, Ticket
from tb_layerstats.stats.gradients import GradientSums, Power, ReducedGradient
from tb_layerstats.stats.weights import ReducedWeight


class DeviceWeight(ReducedWeight):
    def __init__(self, part: WeightPart, unit_axis: int) -> None:
        self._part, self._unit_axis = part, unit_axis
        self.moments = part.values.moments

    def histogram(self) -> np.ndarray:
        return self._part.values.histogram()

    @property
    def average_norm(self) -> float:
        rows = self._part.rows
        if rows is None or not self.moments.finite:
            return self._part.values.abs_mean
        return float(np.sqrt(rows.deviations + rows.units * rows.mean**2).mean())

    @property
    def unit_spread(self) -> float:
        rows, norm = self._part.rows, self.moments.norm
        if rows is None or rows.units < 2 or self.moments.nonfinite:
            return math.nan
        return math.sqrt(rows.deviations.sum()) / norm if norm > 0 else norm

    @property
    def zero_rows(self) -> float:
        rows = self._part.rows
        if rows is None or not self.moments.finite:
            return self._part.zeros if self.moments.finite else math.nan
        used = rows.used
        if self._unit_axis in (0, 1):
            used = np.moveaxis(used, (1 - self._unit_axis, self._unit_axis), (-2, -1))
        return int(np.count_nonzero(~used.reshape(len(used), -1).any(axis=1)))

    def _spectral_norm(self) -> float:
        return self._part.spectral_norm


class DeviceGradient(ReducedGradient):
    def __init__(self, sums: GradientSums, part: GradientPart) -> None:
        self._sums, self._part = sums, part
        self.total, self.last = part.total.moments, part.last.moments
        self.mean_norm = self.total.norm / sums.count
        self.power = Power.of(sums, self.total, part.dtype)

    def histogram(self) -> np.ndarray:
        return self._part.last.histogram()

    @property
    def abs_mean(self) -> float:
        return self._part.last.abs_mean

    @property
    def update_ratio(self) -> float:
        size = self._part.size
        return math.sqrt(self._part.change / size) if 0 < size < math.inf else math.nan

    @property
    def lost_update_fraction(self) -> float:
        return self._part.lost / (self._part.pushed or math.nan)

    @property
    def epsilon_fraction(self) -> float:
        return self._part.under / (self._part.used or math.nan)


class DeviceActivation(ReducedActivation):
    """An output that is kept whole goes to the host with the rest, as the estimators need it."""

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
        self._tickets: list[tuple[Ticket, int]] = []
        """Each with its number of examples if the output is kept whole, and else of values."""
        self._carried: list[Array | None] = [None, None]

    def add(self, batch: Array, examples: int) -> None:
        queue, ops = self._queue, self._queue.ops
        if self.whole:
            self._tickets.append((queue.send({"values": ops.kept(batch)}), examples))
            return
        self._note_shape(tuple(batch.shape) or (1,), examples)
        if not math.prod(batch.shape):
            return
        batch = batch if len(batch.shape) > 1 else ops.xp.reshape(batch, (-1, 1))
        signs = queue.signs(batch) if self._per_example else None
        settings = {"axis": self._unit_axis % len(batch.shape), "ends": self._ends}
        length = kernels.piece_length((1, *batch.shape))
        for start in range(0, batch.shape[0], length):
            piece = batch[start : start + length] if length < batch.shape[0] else batch
            arrays = queue.powers(batch), piece, signs, *self._carried
            sums, *self._carried = ops.run(
                outputs.output, *arrays, is_careful=self._is_careful, **settings
            )
            self._tickets.append((queue.send(sums), math.prod(piece.shape)))

    def settle(self) -> bool:
        tickets, self._tickets, self._carried = self._tickets, [], [None, None]
        values, squares, total = Values(self.moments, self._grid), 0.0, 0.0
        for ticket, count in tickets:
            sums = ticket()
            if self.whole:
                super().add(sums["values"], count)
                continue
            low, high = sums["low"].item(), sums["high"].item()
            is_plain = 1e-7 < high - low < 1e7 or (low == high and abs(low) < 1e30)
            if not (is_plain or self._is_careful):
                return False
            values.add(sums, count)
            self._saturated += int(sums.get("saturated", 0))
            if len(self._widths) == 1:
                self._find_alive(sums["alive"][None])
            if self._per_example:
                self._sketch.add_folded(sums["sketch"])
                unit = 1 / sums["factor"].item() if self._is_careful else 1.0
                squares += sums["gaps"].item() * unit * unit
                total = sums["total"].item() * unit * unit
                self._spread.examples += len(sums["sketch"])
        if self._spread.examples and not self.whole:
            self._spread.deviations = squares - total / self._spread.examples
        return True
