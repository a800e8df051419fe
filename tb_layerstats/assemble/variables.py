"""Each variable's weight and gradient statistics."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.capture.stateless import WeightValues
from tb_layerstats.capture.variables import read
from tb_layerstats.capture.walk import Subject, Weight
from tb_layerstats.capture.window import Collected
from tb_layerstats.measure import gradients as measure_gradients
from tb_layerstats.measure.histogram import histogram
from tb_layerstats.measure.moments import Moments
from tb_layerstats.measure.weights import update_ratio, weight_statistics
from tb_layerstats.record.model import RUN, Tensor


@dataclass
class Gradients:
    """What is known of the gradients, by the variables' keys."""

    sums: Collected = field(default_factory=dict)
    disconnected: set[int] = field(default_factory=set)
    optimizers: dict[int, Any] = field(default_factory=dict)


def measure_variables(
    out: Measurement, subject: Subject, gradients: Gradients, values: WeightValues | None
) -> int:
    """One variable at a time, to bound memory. Returns the weights' fingerprint."""
    window = _Window(out)
    tensors: dict[int, Tensor] = {}
    checksum = 0
    for weight in subject.weights():
        value = None
        if subject.selects(weight.layer, weight.name) and (values is None or weight.key in values):
            with out.faults.guard("measuring weights"):
                value = read(weight.variable) if values is None else np.asarray(values[weight.key])
                checksum = fingerprint([value], checksum)
                tensors[weight.key] = _describe(weight, weight.key in gradients.disconnected)
                _measure_weight(out, tensors[weight.key], value)
        if weight.key in gradients.sums:
            with out.faults.guard("measuring gradients"):
                window.add(tensors.get(weight.key), value, gradients.sums[weight.key]())
    with out.faults.guard("measuring gradients"):
        window.finish(one_loss=len(set(map(id, gradients.optimizers.values()))) <= 1)
    with out.faults.guard("reading the learning rate"):
        _add_learning_rates(out, tensors, gradients.optimizers)
    return checksum


def fingerprint(arrays: Iterable[np.ndarray], checksum: int = 0) -> int:
    """A checksum over a spread of each array's values."""
    for array in arrays:
        checksum = zlib.crc32(array.ravel()[:: array.size // 256 | 1].tobytes(), checksum)
    return checksum


def _describe(weight: Weight, disconnected: bool) -> Tensor:
    trainable = bool(weight.variable.trainable)
    shape = tuple(-1 if size is None else int(size) for size in weight.variable.shape)
    return Tensor(weight.layer, weight.name, "weight", shape, trainable, trainable and disconnected)


def _measure_weight(out: Measurement, tensor: Tensor, value: np.ndarray) -> None:
    moments = Moments.of(value)
    out.add(tensor, weight_statistics(value, moments))
    if out.wants_summaries:
        out.add_histogram("weight", tensor, histogram(value, moments=moments))
    out.add_custom(tensor, "weight", value)


class _Window:
    """Takes each variable's sums, and adds what holds for all of them at the end."""

    def __init__(self, out: Measurement) -> None:
        self._out = out
        self._powers: dict[Tensor, measure_gradients.Power] = {}
        self._last_squares: list[float] = []

    def add(
        self, tensor: Tensor | None, value: np.ndarray | None, sums: measure_gradients.GradientSums
    ) -> None:
        out = self._out
        last_norm = math.nan if sums.last_norm is None else sums.last_norm
        if tensor and value is not None and sums.total is not None:
            statistics, self._powers[tensor] = measure_gradients.window_statistics(
                sums.count, sums.total, sums.squares
            )
            out.add(tensor, statistics)
            if sums.weight_before is not None:
                out.add(tensor, {"update_ratio": update_ratio(sums.weight_before, value)})
            if sums.last is not None:
                moments = Moments.of(sums.last)
                last_norm = moments.norm
                out.add(tensor, measure_gradients.last_gradient_statistics(sums.last, moments))
                if out.wants_summaries:
                    out.add_histogram("gradient", tensor, histogram(sums.last, moments=moments))
                out.add_custom(tensor, "gradient", sums.last, value)
        self._last_squares.append(last_norm * last_norm)

    def finish(self, one_loss: bool) -> None:
        if not self._powers:
            return
        out, powers = self._out, list(self._powers.values())
        longest = max(power.steps for power in powers)
        out.add(RUN, {"window": longest, "grad_global_norm": math.sqrt(sum(self._last_squares))})
        for tensor, power in self._powers.items():
            if power.steps != longest:
                out.add(tensor, {"window": power.steps})
        if one_loss:
            moment = out.moment
            scale = measure_gradients.noise_scale(powers, moment.batch_size, moment.population)
            out.add(RUN, {"noise_scale": scale})


def _add_learning_rates(
    out: Measurement, tensors: dict[int, Tensor], optimizers: dict[int, Any]
) -> None:
    """One for the run, or one for each variable where optimizers differ."""
    rates = {id(o): _learning_rate(o) for o in set(optimizers.values()) if o is not None}
    if len(set(rates.values())) == 1:
        out.add(RUN, {"learning_rate": next(iter(rates.values()))})
        return
    for key, optimizer in optimizers.items():
        if key in tensors and optimizer is not None:
            out.add(tensors[key], {"learning_rate": rates[id(optimizer)]})


def _learning_rate(optimizer: Any) -> float:
    if hasattr(getattr(optimizer, "inner_optimizer", optimizer), "optimizers"):
        return math.nan  # a MultiOptimizer has no one rate
    return float(keras.ops.convert_to_numpy(optimizer.learning_rate))
