"""Reduces each array where it is: with NumPy on the host, and with kernels on an accelerator.

A method returns a function that gives the result. The first such call for an accelerator fetches
all that has been asked of it by then, in one transfer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable

import numpy as np

from tb_layerstats.memory import HOST, Memory
from tb_layerstats.stats import Array
from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import requests
from tb_layerstats.stats.device.activations import DeviceActivation, piece_size
from tb_layerstats.stats.device.ops import Ops
from tb_layerstats.stats.device.parts import ReducedShards
from tb_layerstats.stats.device.queue import Queue
from tb_layerstats.stats.gradients import AdamState, GradientSums, ReducedGradient, reduce_gradient
from tb_layerstats.stats.weights import ReducedWeight, reduce_weight


class Reducer:
    """Without `ops`, it takes NumPy's arrays only."""

    def __init__(self, ops: Ops | None = None) -> None:
        self._ops = ops
        self.memory = Memory(ops.usage) if ops else Memory()
        self.queue = Queue(ops)  # type: ignore[arg-type]

    def device_of(self, array: Array) -> Hashable:
        """What `memory` calls the place of the array."""
        return ops.device_of(array) if (ops := self._ops_for(array)) else HOST

    def is_on_host(self, array: Array) -> bool:
        return not isinstance(array, ReducedShards) and self.device_of(array) is HOST

    def to_numpy(self, array: Array) -> np.ndarray:
        """Waits for the device. The result may share the array's memory."""
        return ops.to_numpy(array) if (ops := self._ops_for(array)) else np.asarray(array)

    def itemsize(self, array: Array) -> int:
        return ops.itemsize(array) if (ops := self._ops_for(array)) else np.asarray(array).itemsize

    def host_bytes(self, array: Array) -> int:
        """The bytes that the host has to work through to reduce the array."""
        return math.prod(array.shape) * self.itemsize(array) if self.is_on_host(array) else 0

    def is_empty(self, array: Array) -> bool:
        return not (isinstance(array, ReducedShards) or math.prod(array.shape))

    def read(self, array: Array) -> Callable[[], np.ndarray]:
        """Fetches the array itself, which must not change in the meantime."""
        if self.is_on_host(array):
            return functools.partial(self.to_numpy, array)
        result = self.queue.send({"values": array})
        return lambda: result()["values"]

    def sample(self, array: Array) -> Callable[[], np.ndarray]:
        """Fetches a few hundred evenly spaced values."""
        if isinstance(array, ReducedShards):
            return lambda: np.empty(0)
        stride = math.prod(array.shape) // 256 | 1
        if not self.is_on_host(array):
            return self.read(self.queue.ops.xp.reshape(array, (-1,))[::stride])
        return self.read(self.to_numpy(array).flat[::stride])

    def weight(self, value: Array, unit_axis: int, is_matrix: bool) -> Callable[[], ReducedWeight]:
        if self.is_on_host(value):
            return lambda: reduce_weight(self.to_numpy(value), unit_axis, is_matrix)
        if isinstance(value, ReducedShards):
            return functools.partial(value.part.reduced, unit_axis)
        fetch = requests.weight(self.queue, value, unit_axis, is_matrix, "even")
        return lambda: fetch().reduced(unit_axis)

    def gradient(self, sums: GradientSums, weight: Array) -> Callable[[], ReducedGradient]:
        if isinstance(sums.total, ReducedShards):
            return functools.partial(sums.total.part.reduced, sums)
        if self.is_on_host(sums.total):
            return functools.partial(self._gradient_on_host, sums, weight)
        fetch = requests.gradient(self.queue, sums, weight, "even")
        return lambda: fetch().reduced(sums)

    def activation(
        self,
        like: Array,
        whole: bool,
        bounds: tuple[float, float] | None,
        unit_axis: int,
        is_extreme: bool = False,
        is_trainings: bool = False,
    ) -> ReducedActivation:
        """Makes a reducer for arrays like `like`. `is_extreme` allows for huge or tiny values.

        Training's own arrays get no sketch, and NumPy sees only copies of them: memory that it has
        seen can no longer be freed in the way that FSDP frees it.
        """
        if (device := self.device_of(like)) is not HOST:
            piece = piece_size(like, self.memory.room(device))
            settings = bounds, unit_axis, is_extreme, piece, not is_trainings
            return DeviceActivation(self.queue, whole, *settings)
        ops, copies = self._ops_for(like), is_trainings or self.itemsize(like) < 4

        def to_numpy(array: Array) -> np.ndarray:
            # The model may go on to change a whole one in place.
            return self.to_numpy(ops.kept(array) if ops and (whole or is_trainings) else array)

        return ReducedActivation(whole, bounds, unit_axis, to_numpy, copies, not is_trainings)

    def _ops_for(self, array: Array) -> Ops | None:
        return None if isinstance(array, np.ndarray | np.generic) else self._ops

    def _gradient_on_host(self, sums: GradientSums, weight: Array) -> ReducedGradient:
        total, last, before = (
            None if each is None else self.to_numpy(each)
            for each in (sums.total, sums.last, sums.weight_before)
        )
        if adam := sums.adam:
            adam = AdamState(self.to_numpy(adam.second), self.to_numpy(adam.first), adam.limit)
        sums = dataclasses.replace(sums, total=total, last=last, weight_before=before, adam=adam)
        return reduce_gradient(sums, self.to_numpy(weight), self.itemsize(weight) < 4)
