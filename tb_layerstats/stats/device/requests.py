"""Queues the kernels for a variable, so that those of one shape run together."""

import functools
import math
from collections.abc import Callable

import numpy as np

from tb_layerstats.stats import Array, spectrum
from tb_layerstats.stats.device import variables
from tb_layerstats.stats.device.kernels import Sums
from tb_layerstats.stats.device.parts import GradientPart, WeightPart
from tb_layerstats.stats.device.queue import Queue
from tb_layerstats.stats.gradients import GradientSums


def weight(
    queue: Queue, value: Array, unit_axis: int, is_matrix: bool, histogram: str
) -> Callable[[], WeightPart]:
    """`histogram` is "even", or "grid" for a part that has to merge with others."""
    ops, (value,) = queue.ops, _with_an_axis(value)
    shape = tuple(value.shape)
    if not (size := math.prod(shape)):
        return WeightPart
    axis = unit_axis % len(shape)
    settings = {"axis": axis, "is_matrix": is_matrix, "histogram": histogram}

    def launch(values: list[Array]) -> Sums:
        columns, start = min(shape[axis], size // shape[axis]), None
        if is_matrix and columns > variables.GRAM:
            start = ops.upload(spectrum.first_vector(columns).astype(queue.dtype(value)), value)
        return ops.run(variables.weight, queue.powers(value), start, values, **settings)

    result = queue.batch((*_kinds(queue, value), *settings.values()), size, launch, value)
    return lambda: WeightPart.of(result(), shape, axis)


def gradient(
    queue: Queue, sums: GradientSums, weight: Array, histogram: str
) -> Callable[[], GradientPart]:
    ops = queue.ops
    arrays = _with_an_axis(sums.total, sums.last, sums.weight_before, weight)
    if not (size := math.prod(arrays[0].shape)):
        return functools.partial(GradientPart, queue.dtype(sums.total))

    def launch(requests: list[list[Array]]) -> Sums:
        lists = (None if each[0] is None else list(each) for each in zip(*requests, strict=True))
        return ops.run(variables.gradient, queue.powers(arrays[0]), *lists, histogram=histogram)

    def launch_epsilon(requests: list[tuple[float, Array, Array]]) -> Sums:
        limits, seconds, firsts = map(list, zip(*requests, strict=True))
        uploaded = ops.upload(np.array(limits, np.float32), seconds[0])
        return ops.run(variables.under_epsilon, uploaded, seconds, firsts)

    results = [queue.batch((histogram, *_kinds(queue, *arrays)), size, launch, arrays)]
    if sums.adam:
        moments = _with_an_axis(sums.adam.second, sums.adam.first)
        kind = "epsilon", *_kinds(queue, *moments)
        results.append(queue.batch(kind, size, launch_epsilon, (sums.adam.limit, *moments)))
    return lambda: GradientPart.of({k: v for each in results for k, v in each().items()}, size)


def _with_an_axis(*arrays: Array | None) -> list[Array]:
    return [each if each is None or len(each.shape) else each[None] for each in arrays]


def _kinds(queue: Queue, *arrays: Array | None) -> list[object]:
    device_of = queue.ops.device_of
    return [None if a is None else (tuple(a.shape), a.dtype, device_of(a)) for a in arrays]
