"""Measures a model whose parameters FSDP2 has spread over the ranks."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tb_layerstats.backends.torch.model.walk import TorchWeight, split_of
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients
from tb_layerstats.faults import Faults
from tb_layerstats.stats.device import requests
from tb_layerstats.stats.device.parts import GradientPart, ReducedShards, WeightPart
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


class _Shard(NamedTuple):
    """One rank's part of one parameter."""

    position: int
    size: int
    weight: WeightPart | None
    sums: GradientSums | None
    """The count and the norms only, without tensors."""
    gradient: GradientPart | None


class RankInstrument(Instrument[TorchNetwork]):
    """On the first rank it takes the whole measurement. On any other it sends its part."""

    def __init__(
        self, network: TorchNetwork, options: Options, faults: Faults, ranks: Ranks
    ) -> None:
        super().__init__(network, options, faults)
        self._ranks = ranks

    def measure(
        self,
        moment: Moment,
        gradients: Gradients | None = None,
        values: WeightValues | None = None,
        summaries: bool = True,
    ) -> Measurement:
        with self.network.unchanging():
            return self._measure(moment, gradients or Gradients(), values, summaries)

    def study_task(self, out: Measurement, study: TaskStudy, recent_loss: float = math.nan) -> None:
        with self.network.unchanging():
            if self._ranks.rank:
                with self.faults.guard(PART):
                    study.source.loop(out.moment.step)  # This sends the rank's part.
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
        if found is None:  # The global norm would lack something too.
            self.faults.warn(_INCOMPLETE)
            gradients = dataclasses.replace(
                gradients, sums={}, notes=[*gradients.notes, _INCOMPLETE]
            )
        else:
            gradients = dataclasses.replace(
                gradients, sums=dict(gradients.sums), notes=[*gradients.notes, _NO_SPECTRUM]
            )
            for weight, shards in zip(sharded, found, strict=True):
                _join(weight, shards, values, gradients)
        return super().measure(moment, gradients, values, summaries)

    def _exchange(
        self,
        step: int,
        weights: list[TorchWeight],
        gradients: Gradients,
        values: WeightValues | None,
    ) -> list[list[_Shard]] | None:
        """Each weight's shards in order, or None if one is missing."""
        ranks = self._ranks if self._ranks.is_connected else None
        own, topic = None, ("shards", step)
        if ranks and not ranks.all_are_watching and step:
            return None
        queue = contextlib.closing(self.network.reducer.queue)
        with self.faults.guard("reducing this rank's shards"), np.errstate(all="ignore"), queue:
            asked = [self._shard(weight, gradients, values) for weight in weights]
            own = [fetch() for fetch in asked]
        if ranks and ranks.rank:
            ranks.send(topic, own)  # None tells the first rank not to wait.
            return None
        everyone = [own, *((ranks.receive(topic, SECONDS) or [None]) if ranks else [])]
        if any(each is None for each in everyone):
            return None
        with contextlib.suppress(ValueError):
            return [_in_order(*each) for each in zip(weights, *everyone, strict=True)]
        return None

    def _shard(
        self, weight: TorchWeight, gradients: Gradients, values: WeightValues | None
    ) -> Callable[[], _Shard]:
        tensor, queue = weight.tensor, self.network.reducer.queue
        coordinate = tensor.device_mesh.get_coordinate()[split_of(tensor)[0]]
        part = sums = gradient = None
        selected = self.network.selection.selects(weight.layer, weight.name)
        if selected and (values is None or weight.key in values):
            part = requests.weight(
                queue, weight.read(values), weight.describe().unit_axis, False, "grid"
            )
        found = (
            gradients.fetch(weight.key, selected, self.faults)
            if weight.key in gradients.sums
            else None
        )
        if found and found.count:
            sums = found
            gradient = (
                self.network.reducer.gradient_part(sums, weight.read(), "grid") if part else None
            )
            sums = GradientSums(sums.count, None, sums.squares, sums.last_norm)
        size = weight.read().numel()
        return lambda: _Shard(
            coordinate, size, part() if part else None, sums, gradient() if gradient else None
        )


def _in_order(weight: TorchWeight, *shards: _Shard) -> list[_Shard]:
    """Replicas send the same shards. Raises ValueError unless these make up the whole."""
    distinct = [shard for _, shard in sorted({each.position: each for each in shards}.items())]
    kinds = {(s.weight is None, s.sums and s.sums.count) for s in distinct}
    if len(kinds) > 1 or sum(shard.size for shard in distinct) != weight.tensor.numel():
        raise ValueError(f"The shards of {weight.layer}/{weight.name} do not fit together.")
    return distinct


def _join(
    weight: TorchWeight, shards: list[_Shard], values: WeightValues, gradients: Gradients
) -> None:
    if parts := [shard.weight for shard in shards if shard.weight]:
        values[weight.key] = ReducedShards(WeightPart.joined(parts, split_of(weight.tensor)[1]))
    if sums := [shard.sums for shard in shards if shard.sums]:
        reduced = [shard.gradient for shard in shards if shard.gradient]
        whole = ReducedShards(GradientPart.joined(reduced)) if reduced else np.empty(0)
        gradients.sums[weight.key] = functools.partial(
            GradientSums,
            sums[0].count,
            whole,
            sum(each.squares for each in sums),
            math.hypot(*(each.last_norm for each in sums)),
            whole,
        )
