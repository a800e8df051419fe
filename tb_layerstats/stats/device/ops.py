"""What the reducers need of a framework's arrays."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from tb_layerstats.stats import Array


class Ops(Protocol):
    """Only `fetch` and `to_numpy` may make the host wait for the device."""

    xp: Any
    """A module with NumPy's names for functions, as `torch` and `jax.numpy` are."""

    def device_of(self, array: Array) -> object:
        """The accelerator that is to reduce it; None for an array that NumPy reduces."""

    def itemsize(self, array: Array) -> int: ...

    def cast(self, array: Array, bits: int) -> Array:
        """To a float of 32 or 64 bits. A device that has no float64 gives float32."""

    def upload(self, values: np.ndarray, like: Array) -> Array:
        """To the device of `like`."""

    def take(self, table: Array, places: Array) -> Array:
        """`table[places]`, for a vector and places that are whole numbers in a float type."""

    def count(self, cells: Array, size: int) -> Array:
        """For each row of a matrix, how many entries round down to each of 0 to `size` − 1."""

    def run(self, kernel: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
        """Returns `kernel(self, *arrays, **settings)`, compiled where that pays.

        `arrays` are arrays, lists of them or None. `settings` are hashable, and take few values.
        """

    def kept(self, array: Array) -> Array:
        """The same values, safe from whatever is later done in place."""

    def fetch(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """As `to_numpy` for each, in one transfer."""

    def to_numpy(self, array: Array) -> np.ndarray:
        """It may share the array's memory. Floats of under 32 bits may become float32."""
