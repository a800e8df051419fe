"""What the reducers need of a framework's arrays."""

from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeVar

import numpy as np

from tb_layerstats.memory import Usage
from tb_layerstats.stats import Array

_R = TypeVar("_R")


class Ops(Protocol):
    """Only `fetch` and `to_numpy` may make the host wait for the device."""

    @property
    def xp(self) -> ModuleType:
        """A module with NumPy's names for functions, as `torch` and `jax.numpy` are."""

    def device_of(self, array: Array) -> Hashable:
        """Returns the accelerator that is to reduce the array, or None if NumPy is to."""

    def usage(self, device: Any) -> Usage:
        """Takes what `device_of` has returned."""

    def itemsize(self, array: Array) -> int: ...

    def cast(self, array: Array, bits: int) -> Array:
        """Casts to a float of 32 or 64 bits. A device that has no float64 gives float32."""

    def upload(self, values: np.ndarray, like: Array) -> Array:
        """Copies the values to the device of `like`."""

    def take(self, table: Array, places: Array) -> Array:
        """`table[places]`, for a vector and places that are whole numbers in a float type."""

    def count(self, cells: Array, size: int) -> Array:
        """For each row of a matrix, how many entries round down to each of 0 to `size` − 1."""

    def run(self, kernel: Callable[..., _R], *arrays: Array, **settings: object) -> _R:
        """Returns `kernel(self, *arrays, **settings)`, compiled where that pays.

        `arrays` are arrays, lists of them or None. `settings` are hashable, and take few values.
        """

    def kept(self, array: Array) -> Array:
        """Returns the same values, safe from later changes in place."""

    def fetch(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """Converts all the arrays as `to_numpy` does, in one transfer."""

    def to_numpy(self, array: Array) -> np.ndarray:
        """The result may share the array's memory. Narrower floats may become float32."""
