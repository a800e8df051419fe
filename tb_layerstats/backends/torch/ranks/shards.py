"""Measures a model whose parameters FSDP2 has spread over the ranks."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tb_layerstats.backends.torch.model.walk import TorchWeight, split_of
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.core.frozen import Frozen
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients
from tb_layerstats.core.variables import NO_ROOM
from tb_layerstats.faults import Faults
from tb_layerstats.stats.device import requests
from tb_layerstats.stats.device.parts import GradientPart, ReducedShards
from tb_layerstats.stats.device.sharded_rows import Layout
from tb_layerstats.stats.device.shards import Packed, ShardTable, Whole, join
from tb_layerstats.stats.gradients import GradientSums
from tb_layerstats.storage.record import Moment
from tb_layerstats.task.study import PART, TaskStudy

SECONDS = 30.0
"""How long the first rank waits for the others to reduce their shards."""
_INCOMPLETE = (
    "Statistics of sharded weights and gradients are absent: not every rank has sent its part. "
    "Call watch(), end_epoch(), record() and close() on every rank, with the same schedule."
)
_NO_SPECTRUM = (
    "spectral_norm and stable_rank are absent for sharded weights, as they need the whole matrix."
)
_WIDE = (
    "average_norm, unit_spread and zero_rows of the wider sharded matrices are within 2% or "
    "absent, as exact ones would need numbers for every column from every rank."
)


class RankInstrument(Instrument[TorchNetwork]):
    """On the first rank it takes the whole measurement. On any other it sends its part."""

    def __init__(
        self, network: TorchNetwork, options: Options, faults: Faults, ranks: Ranks
    ) -> None:
        super().__init__(network, options, faults)
        self._ranks, self._shards = ranks, _OwnShards(network, faults)

    def measure(
        self,
        moment: Moment,
        gradients: Gradients | None = None,
        values: WeightValues | None = None,
        summaries: bool = True,
        is_outline: bool = False,
    ) -> Measurement:
        with self.network.unchanging():
            if is_outline:  # The first rank takes it alone.
                return super().measure(moment, gradients, values, summaries, is_outline)
            return self._measure(moment, gradients or Gradients(), values, summaries)

    def study_task(self, out: Measurement, study: TaskStudy, recent_loss: float = math.nan) -> None:
        with self.network.unchanging():
            if self._ranks.rank:
                with self.faults.guard(PART):
                    study.audit_data()  # These two send the rank's part.
                    study.source.loop(out.moment.step)
            else:
                super().study_task(out, study, recent_loss)

    def _measure(
        self, moment: Moment, gradients: Gradients, values: WeightValues | None, summaries: bool
    ) -> Measurement:
        weights = self.network.weights()
        sharded = [weight for weight in weights if weight.is_sharded]
        found = self._exchange(moment.step, sharded, gradients, values) if sharded else []
        if self._ranks.is_connected and self._ranks.rank:
            return Measurement(moment, self.faults, self._own, False)
        if not sharded:
            return super().measure(moment, gradients, values, summaries)
        wanted = (w for w in weights if not w.is_sharded and (values is None or w.key in values))
        values = {weight.key: weight.read(values) for weight in wanted}
        notes = list(gradients.notes)
        sums = {} if found is None else dict(gradients.sums)  # The global norm needs them all.
        if found is None:
            self.faults.warn(_INCOMPLETE)
            notes.append(_INCOMPLETE)
        else:
            notes += [_NO_SPECTRUM, *[_WIDE] * (not self._shards.table.is_exact)]
        for weight, (part, window, gradient) in zip(sharded, found or (), strict=False):
            sums.pop(weight.key, None)
            if part:
                values[weight.key] = ReducedShards(part)
            if window:
                total = ReducedShards(gradient) if gradient else window.total
                sums[weight.key] = functools.partial(dataclasses.replace, window, total=total)
                is_lost = (
                    gradient and not gradient.is_whole and math.isnan(gradient.total.moments.norm)
                )
                notes += [NO_ROOM] if is_lost and math.isfinite(window.last_norm) else []
        gradients = dataclasses.replace(gradients, sums=sums, notes=notes)
        return super().measure(moment, gradients, values, summaries)

    def _exchange(
        self,
        step: int,
        weights: list[TorchWeight],
        gradients: Gradients,
        values: WeightValues | None,
    ) -> list[Whole] | None:
        """Each weight's sums over all ranks, or None if a shard is missing."""
        ranks = self._ranks if self._ranks.is_connected else None
        own, topic, reducer = None, ("shards", step), self.network.reducer
        if ranks and step and not ranks.all_watch():
            return None
        with np.errstate(all="ignore"), reducer.memory.measuring():
            with (
                self.faults.guard("reducing this rank's shards"),
                contextlib.closing(reducer.queue),
            ):
                own = self._shards.reduce(weights, gradients, values)
            if ranks and ranks.rank:
                ranks.send(topic, own)  # None tells the first rank not to wait.
                return None
            everyone: list[Any] = [
                own,
                *((ranks.receive(topic, SECONDS) or [None]) if ranks else []),
            ]
            if all(everyone):
                with contextlib.suppress(ValueError):
                    return list(join(self._shards.table.layouts, everyone))
        return None


class _OwnShards:
    """Reduces this rank's shards. A frozen one is reduced again only if it has changed."""

    def __init__(self, network: TorchNetwork, faults: Faults) -> None:
        self._network, self._reducer, self._faults = network, network.reducer, faults
        self._keys: list[int] = []

    def reduce(
        self, weights: list[TorchWeight], gradients: Gradients, values: WeightValues | None
    ) -> Packed:
        if (keys := [weight.key for weight in weights]) != self._keys:
            self.table = ShardTable([*map(_layout, weights)], [*map(_place, weights)])
            self._keys, self._frozen = keys, Frozen[bool](self._reducer)
        selects, reducer = self._network.selection.selects, self._reducer
        arrays = {
            at: weight.read(values)
            for at, weight in enumerate(weights)
            if selects(weight.layer, weight.name) and (values is None or weight.key in values)
        }
        for at, array in arrays.items():
            if not weights[at].tensor.requires_grad and array.numel():
                self._frozen.check(at, array)
        changed = [at for at in range(len(weights)) if not self._frozen.recall(at) and at in arrays]
        parts = {
            at: requests.weight(
                reducer.queue, arrays[at], self.table.layouts[at].unit_axis, False, "grid"
            )
            for at in changed
        }
        windows = [
            self._window(weight, gradients, at in arrays) for at, weight in enumerate(weights)
        ]
        for at, (sums, gradient) in enumerate(windows):
            if at in parts or at not in arrays:
                self.table.set_weight(at, parts.pop(at)() if at in parts else None)
            self.table.set_gradient(at, sums, gradient() if gradient else None)
            self._frozen.remember(at, True)
        return self.table.pack()

    def _window(
        self, weight: TorchWeight, gradients: Gradients, is_selected: bool
    ) -> tuple[GradientSums | None, Callable[[], GradientPart] | None]:
        """A variable that is left out still counts in the global norm."""
        if weight.key not in gradients.sums:
            return None, None
        sums = gradients.fetch(weight.key, is_selected, self._faults)
        if not (sums.count and is_selected):
            return sums, None
        return sums, self._reducer.gradient_part(sums, weight.read(), "grid")


def _layout(weight: TorchWeight) -> Layout:
    tensor = weight.describe()
    return Layout(tensor.shape, tensor.unit_axis, split_of(weight.tensor)[1])


def _place(weight: TorchWeight) -> tuple[int, int]:
    """The position of this rank's shard among the others, and its size."""
    coordinates = weight.tensor.device_mesh.get_coordinate()
    return coordinates[split_of(weight.tensor)[0]], weight.read().numel()
