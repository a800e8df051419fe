"""Each variable's weight and gradient statistics."""

import dataclasses
import math
import zlib
from collections.abc import Callable

import numpy as np

from tb_layerstats.core.jobs import Jobs
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import Weight, WeightValues
from tb_layerstats.core.protocols import Network
from tb_layerstats.core.tap import Gradients
from tb_layerstats.stats import Array, catalog
from tb_layerstats.stats.gradients import GradientSums, SquaredNorms
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage import summaries
from tb_layerstats.storage.record import RUN, Tensor

_WEIGHTS, _GRADIENTS = "measuring weights", "measuring gradients"


def measure_variables(
    out: Measurement,
    jobs: Jobs,
    network: Network,
    gradients: Gradients,
    values: WeightValues | None,
) -> None:
    """Reduces only a few variables at a time on the host, to bound memory."""
    variables = _Variables(out, jobs, network.reducer)
    for weight in network.weights():
        value = None
        selected = network.selection.selects(weight.layer, weight.name)
        if selected and (values is None or weight.key in values):
            with out.faults.guard(_WEIGHTS):
                value = weight.read(values)
                variables.add_weight(weight, value, weight.key in gradients.disconnected)
        if weight.key in gradients.sums:
            with out.faults.guard(_GRADIENTS):
                sums = gradients.fetch(weight.key, selected, out.faults)
                variables.add_gradient(weight, value, sums)
    network.reducer.queue.launch()
    jobs.then(_WEIGHTS, variables.add_fingerprint)
    jobs.then(_GRADIENTS, lambda: variables.finish(gradients))


def fingerprint(network: Network) -> int:
    """The checksum that a record holds, of evenly spaced values of each selected weight."""
    chosen = (w for w in network.weights() if network.selection.selects(w.layer, w.name))
    return _checksum([network.reducer.sample(weight.read()) for weight in chosen])


def _checksum(samples: list[Callable[[], np.ndarray]]) -> int:
    return zlib.crc32(b"".join(sample().tobytes() for sample in samples))


class _Variables:
    def __init__(self, out: Measurement, jobs: Jobs, reducer: Reducer) -> None:
        self._out, self._jobs, self._reducer = out, jobs, reducer
        self._tensors: dict[int, Tensor] = {}
        self._powers: dict[Tensor, SquaredNorms] = {}
        self._last_norms: dict[int, float] = {}
        self._samples: list[Callable[[], np.ndarray]] = []

    def add_weight(self, weight: Weight, value: Array, disconnected: bool) -> None:
        out, tensor = self._out, weight.describe()
        tensor = dataclasses.replace(tensor, disconnected=tensor.trainable and disconnected)
        self._tensors[weight.key] = tensor
        self._samples.append(self._reducer.sample(value))
        reduce = self._reducer.weight(value, tensor.unit_axis, tensor.is_kernel)

        def compute() -> tuple[dict[str, float], np.ndarray | None, str]:
            reduced = reduce()
            origin = "" if out.moment.step else weight.origin(reduced.moments)
            buckets = reduced.histogram() if out.wants_summaries else None
            kinds = ("weight", "matrix") if tensor.is_kernel else ("weight",)
            return catalog.evaluate(reduced, *kinds), buckets, origin

        def take(result: tuple[dict[str, float], np.ndarray | None, str]) -> None:
            statistics, buckets, origin = result
            out.add(dataclasses.replace(tensor, origin=origin), statistics)
            out.add_histogram("weight", tensor, buckets)
            out.own.ask(out.faults, tensor, "weight", value)

        self._jobs.start(_WEIGHTS, compute, take, self._reducer.host_bytes(value))

    def add_gradient(self, weight: Weight, value: Array | None, sums: GradientSums) -> None:
        """A variable that is left out still counts in the global norm."""
        self._last_norms[weight.key] = sums.last_norm
        if weight.key not in self._tensors or self._reducer.is_empty(sums.total):
            return
        out, tensor = self._out, self._tensors[weight.key]
        reduce = self._reducer.gradient(sums, value)

        def compute() -> tuple[dict[str, float], np.ndarray | None, SquaredNorms]:
            reduced = reduce()
            buckets = reduced.histogram() if out.wants_summaries and sums.last is not None else None
            return catalog.evaluate(reduced, "gradient", "update"), buckets, reduced.norms

        def take(result: tuple[dict[str, float], np.ndarray | None, SquaredNorms]) -> None:
            statistics, buckets, self._powers[tensor] = result
            out.add(tensor, statistics)
            if sums.last is not None:
                self._last_norms[weight.key] = statistics["grad_norm"]  # It skips NaN and Inf.
                out.add_histogram("gradient", tensor, buckets)
                out.own.ask(out.faults, tensor, "gradient", sums.last, value)

        self._jobs.start(_GRADIENTS, compute, take, 3 * self._reducer.host_bytes(sums.total))

    def add_fingerprint(self) -> None:
        out = self._out
        out.moment = dataclasses.replace(out.moment, fingerprint=_checksum(self._samples))

    def finish(self, gradients: Gradients) -> None:
        """Adds the statistics of the whole model, the learning rates and each `SummaryLayer`'s."""
        out, powers = self._out, list(self._powers.values())
        out.window_steps = gradients.steps
        if powers:
            longest = max(power.steps for power in powers)
            norm = math.sqrt(sum(each * each for each in self._last_norms.values()))
            out.add(RUN, {"window": longest, "grad_global_norm": norm})
            for tensor, power in self._powers.items():
                if power.steps != longest:
                    out.add(tensor, {"window": power.steps})
            out.squared_norms = powers if gradients.one_loss else []
        if len(rates := set(gradients.learning_rates.values())) == 1:
            out.add(RUN, {"learning_rate": rates.pop()})
        else:
            for key, rate in gradients.learning_rates.items():
                if key in self._tensors:
                    out.add(self._tensors[key], {"learning_rate": rate})
        for (layer, name), (mean, buckets) in gradients.flows.items():
            tag = layer if name == "output" else f"{layer}/{name}"
            out.add(Tensor(layer, name, "activation"), {"training_mean": mean})
            out.summaries += [summaries.histogram(f"{tag}/histogram", buckets)]
            out.summaries += [summaries.scalar(f"{tag}/mean", mean)]
        for note in gradients.notes:
            out.note(note)
