"""Reduces each array where it is: with NumPy on the host, and with kernels on an accelerator.

A method returns a function that gives the result. The first such call for an accelerator fetches
all that has been asked of it by then, in one transfer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import requests
from tb_layerstats.stats.device.ops import Array, Ops
from tb_layerstats.stats.device.parts import Joined
from tb_layerstats.stats.device.queue import Queue
from tb_layerstats.stats.device.reduced import DeviceActivation, DeviceGradient, DeviceWeight
from tb_layerstats.stats.gradients import AdamState, GradientSums, ReducedGradient
from tb_layerstats.stats.weights import ReducedWeight


class Reducer:
    """Without `ops`, it takes NumPy's arrays only."""

    def __init__(self, ops: Ops | None = None) -> None:
        self._ops = ops
        self.queue = Queue(ops)  # type: ignore[arg-type]

    def is_on_host(self, array: Array) -> bool:
        if isinstance(array, Joined):
            return False
        is_numpy = isinstance(array, np.ndarray | np.generic)
        return is_numpy or self._ops is None or self._ops.device_of(array) is None

    def to_numpy(self, array: Array) -> np.ndarray:
        """It waits for the device, and may share the array's memory."""
        is_numpy = isinstance(array, np.ndarray | np.generic)
        return np.asarray(array) if is_numpy or not self._ops else self._ops.to_numpy(array)

    def itemsize(self, array: Array) -> int:
        if isinstance(array, np.ndarray | np.generic) or not self._ops:
            return np.asarray(array).itemsize
        return int(self._ops.itemsize(array))

    def host_bytes(self, array: Array) -> int:
        """Those that the host has to work through."""
        return math.prod(array.shape) * self.itemsize(array) if self.is_on_host(array) else 0

    def is_empty(self, array: Array) -> bool:
        return not (isinstance(array, Joined) or math.prod(array.shape))

    def read(self, array: Array) -> Callable[[], np.ndarray]:
        """The array must not change in the meantime."""
        if self.is_on_host(array):
            return functools.partial(self.to_numpy, array)
        ticket = self.queue.send({"values": array})
        return lambda: ticket()["values"]

    def sample(self, array: Array) -> Callable[[], np.ndarray]:
        """A spread of some hundred values."""
        if isinstance(array, Joined):
            return lambda: np.empty(0)
        stride = math.prod(array.shape) // 256 | 1
        if not self.is_on_host(array):
            return self.read(self.queue.ops.xp.reshape(array, (-1,))[::stride])
        return self.read(self.to_numpy(array).flat[::stride])

    def weight(self, value: Array, unit_axis: int, is_matrix: bool) -> Callable[[], ReducedWeight]:
        if self.is_on_host(value):
            return lambda: ReducedWeight(self.to_numpy(value), unit_axis)
        if isinstance(value, Joined):
            return functools.partial(DeviceWeight, value.part, unit_axis)
        fetch = requests.weight(self.queue, value, unit_axis, is_matrix, "even")
        return lambda: DeviceWeight(fetch(), unit_axis)

    def gradient(self, sums: GradientSums, weight: Array) -> Callable[[], ReducedGradient]:
        if isinstance(sums.total, Joined):
            return functools.partial(DeviceGradient, sums, sums.total.part)
        if self.is_on_host(sums.total):
            return functools.partial(self._gradient_on_host, sums, weight)
        fetch = requests.gradient(self.queue, sums, weight, "even")
        return lambda: DeviceGradient(sums, fetch())

    def activation(
        self,
        like: Array,
        whole: bool,
        bounds: tuple[float, float] | None,
        unit_axis: int,
        is_careful: bool = False,
    ) -> ReducedActivation:
        """Its `add` takes arrays of the kind of `like`. See `ReducedActivation.settle`."""
        if not self.is_on_host(like):
            return DeviceActivation(self.queue, whole, bounds, unit_axis, is_careful)
        if isinstance(like, np.ndarray) or not self._ops:
            return ReducedActivation(whole, bounds, unit_axis)
        return _HostActivation(self._ops, whole, bounds, unit_axis)

    def _gradient_on_host(self, sums: GradientSums, weight: Array) -> ReducedGradient:
        total, last, before = (
            None if each is None else self.to_numpy(each)
            for each in (sums.total, sums.last, sums.weight_before)
        )
        if adam := sums.adam:
            adam = AdamState(self.to_numpy(adam.second), self.to_numpy(adam.first), adam.limit)
        sums = dataclasses.replace(sums, total=total, last=last, weight_before=before, adam=adam)
        return ReducedGradient(sums, self.to_numpy(weight), self.itemsize(weight) < 4)


class _HostActivation(ReducedActivation):
    def __init__(self, ops: Ops, *arguments: Array) -> None:
        super().__init__(*arguments)
        self._ops = ops

    def add(self, batch: Array, examples: int) -> None:
        with np.errstate(all="ignore"):
            super().add(
                self._ops.to_numpy(self._ops.kept(batch) if self.whole else batch), examples
            )
