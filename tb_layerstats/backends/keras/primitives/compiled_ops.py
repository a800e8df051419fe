"""The reducers' operations, for an engine that compiles a function for each shape."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tb_layerstats.backends.keras.primitives.base import Nest
from tb_layerstats.memory import Usage
from tb_layerstats.stats.ops import Array

_MOST_FUNCTIONS = 2048
_MOST_JOINED = 256
"""Compiling one operation with thousands of operands takes long."""


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Packed(NamedTuple):
    """One of a kernel's small results, which leave it as one array of bytes. `fetch` reads it."""

    packet: Array
    start: int
    spec: Spec


class CompiledOps:
    """Implements `stats.ops.Ops`, with a subclass. Its arrays never change."""

    xp: Any

    def __init__(self) -> None:
        self._function = functools.lru_cache(_MOST_FUNCTIONS)(self._make_function)

    def device_of(self, array: Array) -> Hashable:
        raise NotImplementedError

    def usage(self, device: Any) -> Usage:
        raise NotImplementedError

    def itemsize(self, array: Array) -> int:
        return self._spec(array).dtype.itemsize

    def kept(self, array: Array) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def run(self, kernel: Callable[..., Nest], *arrays: Array, **settings: Hashable) -> Nest:
        """The kernel returns a dict of sums, or a tuple that starts with one."""
        function, specs = self._function(kernel, self._kind(list(arrays)), *settings.items())
        packet, rest = function(*arrays)
        sums, start = {}, 0
        for name, spec in specs.items():
            sums[name] = _Packed(packet, start, spec)
            start += spec.nbytes
        return (sums, *rest) if rest else sums

    def fetch(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        parts = [a if isinstance(a, _Packed) else _Packed(a, 0, self._spec(a)) for a in arrays]
        by_device: dict[object, list[Array]] = {}
        for packet in {id(part.packet): part.packet for part in parts}.values():
            by_device.setdefault(self.device_of(packet), []).append(packet)
        arrived: dict[int, np.ndarray] = {}
        for packets in by_device.values():
            ends = np.cumsum([self._spec(packet).nbytes for packet in packets])
            pieces = np.split(self.to_numpy(self._all_joined(packets)), ends[:-1])
            arrived |= zip(map(id, packets), pieces, strict=True)
        return [
            # The copy is aligned, and does not keep the whole transfer alive.
            arrived[id(packet)][start:][: spec.nbytes].copy().view(spec.dtype).reshape(spec.shape)
            for packet, start, spec in parts
        ]

    def _all_joined(self, arrays: list[Array]) -> Array:
        starts = range(0, len(arrays), _MOST_JOINED)
        joined = [self._joined(arrays[start : start + _MOST_JOINED]) for start in starts]
        return joined[0] if len(joined) == 1 else self._all_joined(joined)

    def _make_function(
        self, kernel: Callable[..., Nest], _kind: Hashable, *settings: tuple[str, Hashable]
    ) -> tuple[Callable[..., Nest], dict[str, Spec]]:
        """The first call of the function fills in the specs of its sums."""
        specs: dict[str, Spec] = {}

        def packing(*arrays: Array) -> tuple[Array, list[Array]]:
            result = kernel(self, *arrays, **dict(settings))
            sums, *rest = result if isinstance(result, tuple) else [result]
            specs.update({name: self._spec(each) for name, each in sums.items()})
            return self._joined(list(sums.values())), rest

        return self._compiled(packing), specs

    def _kind(self, arrays: Nest) -> Hashable:
        if isinstance(arrays, list):
            return tuple(map(self._kind, arrays))
        return None if arrays is None else self._spec(arrays)

    def _spec(self, array: Array) -> Spec:
        raise NotImplementedError

    def _joined(self, arrays: list[Array]) -> Array:
        """All their bytes, as one vector."""
        raise NotImplementedError

    def _compiled(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        """It will meet arguments of one kind only."""
        raise NotImplementedError
