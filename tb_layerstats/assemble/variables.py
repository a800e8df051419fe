"""Each variable's weight and gradient statistics."""

import functools
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from tb_layerstats.assemble.jobs import Jobs
from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.capture.stateless import WeightValues, value_of
from tb_layerstats.capture.walk import Subject, Weight
from tb_layerstats.capture.window import Collected
from tb_layerstats.measure import gradients as measure_gradients
from tb_layerstats.measure.gradients import GradientSums
from tb_layerstats.measure.histogram import histogram
from tb_layerstats.measure.moments import Moments
from tb_layerstats.measure.weights import update_ratio, weight_statistics
from tb_layerstats.record.model import RUN, Tensor

_WEIGHTS, _GRADIENTS = "measuring weights", "measuring gradients"


@dataclass
class Gradients:
    """What is known of the gradients, by the variables' keys."""

    sums: Collected = field(default_factory=dict)
    disconnected: set[int] = field(default_factory=set)
    optimizers: dict[int, Any] = field(default_factory=dict)


def measure_variables(
    out: Measurement,
    jobs: Jobs,
    subject: Subject,
    gradients: Gradients,
    values: WeightValues | None,
) -> int:
    """A few variables at a time, to bound memory. Returns the weights' fingerprint."""
    window = _Window(out, jobs)
    tensors: dict[int, Tensor] = {}
    checksum = 0
    for weight in subject.weights():
        value = None
        if subject.selects(weight.layer, weight.name) and (values is None or weight.key in values):
            with out.faults.guard(_WEIGHTS):
                value = value_of(weight, values)
                checksum = fingerprint([value], checksum)
                tensors[weight.key] = _describe(weight, weight.key in gradients.disconnected)
                _measure_weight(out, jobs, tensors[weight.key], value)
        if weight.key in gradients.sums:
            with out.faults.guard(_GRADIENTS):
                window.add(tensors.get(weight.key), value, gradients.sums[weight.key]())
    one_loss = len(set(map(id, gradients.optimizers.values()))) <= 1
    jobs.then(_GRADIENTS, lambda: window.finish(one_loss))
    jobs.then(
        "reading the learning rate", lambda: _add_learning_rates(out, tensors, gradients.optimizers)
    )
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


def _measure_weight(out: Measurement, jobs: Jobs, tensor: Tensor, value: np.ndarray) -> None:
    def compute() -> tuple[dict[str, float], np.ndarray | None]:
        moments = Moments.of(value)
        buckets = histogram(value, moments=moments) if out.wants_summaries else None
        return weight_statistics(value, moments), buckets

    def take(result: tuple[dict[str, float], np.ndarray | None]) -> None:
        out.add(tensor, result[0])
        out.add_histogram("weight", tensor, result[1])
        out.add_custom(tensor, "weight", value)

    jobs.start(_WEIGHTS, compute, take, value.nbytes)


class _Gradient(NamedTuple):
    """What comes of one variable's sums."""

    statistics: dict[str, float]
    power: measure_gradients.Power
    buckets: np.ndarray | None


def _measure_gradient(
    value: np.ndarray, total: np.ndarray, sums: GradientSums, wants_histogram: bool
) -> _Gradient:
    statistics, power = measure_gradients.window_statistics(sums.count, total, sums.squares)
    buckets = None
    if sums.weight_before is not None:
        statistics["update_ratio"] = update_ratio(sums.weight_before, value)
    if sums.last is not None:
        moments = Moments.of(sums.last)
        statistics |= measure_gradients.last_gradient_statistics(sums.last, moments)
        buckets = histogram(sums.last, moments=moments) if wants_histogram else None
    return _Gradient(statistics, power, buckets)


class _Window:
    """Takes each variable's sums, and adds what holds for all of them at the end."""

    def __init__(self, out: Measurement, jobs: Jobs) -> None:
        self._out, self._jobs = out, jobs
        self._powers: dict[Tensor, measure_gradients.Power] = {}
        self._last_squares: list[float] = []

    def add(self, tensor: Tensor | None, value: np.ndarray | None, sums: GradientSums) -> None:
        out, place = self._out, len(self._last_squares)
        norm = math.nan if sums.last_norm is None else sums.last_norm
        self._last_squares.append(norm * norm)
        if tensor is None or value is None or sums.total is None:
            return

        def take(result: _Gradient) -> None:
            out.add(tensor, result.statistics)
            self._powers[tensor] = result.power
            if sums.last is not None:
                norm = result.statistics.get("grad_norm", 0.0)  # of its finite values
                self._last_squares[place] = norm * norm
                out.add_histogram("gradient", tensor, result.buckets)
                out.add_custom(tensor, "gradient", sums.last, value)

        compute = functools.partial(_measure_gradient, value, sums.total, sums, out.wants_summaries)
        self._jobs.start(_GRADIENTS, compute, take, 3 * sums.total.nbytes)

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
