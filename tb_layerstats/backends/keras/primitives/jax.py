"""JAX's arrays, as the reducers meet them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.extend
import jax.numpy as jnp
import keras
import numpy as np

from tb_layerstats.backends.keras.primitives.base import Nest, Primitives
from tb_layerstats.backends.keras.primitives.compiled_ops import CompiledOps, Spec
from tb_layerstats.memory import Usage

_LANES = 256
"""A GPU's threads would queue for a counter that most values hit, so each has several."""
_CORE = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
_X64 = jax if hasattr(jax, "enable_x64") else jax.experimental


class JaxOps(CompiledOps):
    xp: Any = jnp

    def device_of(self, array: jax.Array) -> frozenset[jax.Device] | None:
        """An array may be sharded over several devices."""
        # A kernel on an array of several processes would wait for the others, which do not measure.
        if not isinstance(array, jax.Array) or not array.is_fully_addressable:
            return None
        return frozenset(array.devices()) if is_accelerator(next(iter(array.devices()))) else None

    def usage(self, device: frozenset[jax.Device]) -> Usage:
        """The fullest of the devices counts. One that keeps no count gets the least budget."""
        found = [Usage()]
        for held in (each.memory_stats() or {} for each in device):
            if "bytes_limit" in held:
                peak = held["peak_bytes_in_use"]
                found.append(Usage(held["bytes_in_use"], peak, held["bytes_limit"] - peak))
        return min(found, key=lambda usage: usage.free_at_peak)

    def cast(self, array: jax.Array, bits: int) -> jax.Array:
        return array.astype(jax.dtypes.canonicalize_dtype(f"float{bits}"))

    def upload(self, values: np.ndarray, like: jax.Array) -> jax.Array:
        devices = list(like.devices())
        # An array that is committed to no device goes wherever it is needed.
        return jax.device_put(values, devices[0] if len(devices) == 1 else None)

    def take(self, table: jax.Array, places: jax.Array) -> jax.Array:
        return table[places.astype(jnp.int32)]

    def count(self, cells: jax.Array, size: int) -> jax.Array:
        rows, length = cells.shape
        lanes = min(length // size // 16 + 1, _LANES)
        places = jnp.clip(cells.astype(jnp.int32), 0, size - 1)
        places += jnp.arange(length, dtype=jnp.int32) % lanes * size
        places += jnp.arange(rows, dtype=jnp.int32)[:, None] * (lanes * size)
        counts = jnp.zeros(rows * lanes * size, jnp.int32).at[places.reshape(-1)].add(1)
        return counts.reshape(rows, lanes, size).sum(axis=1)

    def _spec(self, array: jax.Array) -> Spec:
        return Spec(array.shape, array.dtype)

    @staticmethod
    @jax.jit
    def _joined(arrays: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([array.reshape(-1).view(jnp.uint8) for array in arrays])

    def _compiled(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        compiled = jax.jit(function)
        has_float64 = jax.default_backend() in ("cpu", "gpu")

        def call(*arrays: jax.Array) -> Nest:
            # These settings hold for this thread alone. The user's own would refuse the kernels.
            with (
                _X64.enable_x64(has_float64),
                jax.default_matmul_precision("highest"),
                jax.numpy_rank_promotion("allow"),
                jax.numpy_dtype_promotion("standard"),
                jax.debug_nans(False),
                jax.debug_infs(False),
            ):
                return compiled(*arrays)

        return call


def is_accelerator(device: jax.Device) -> bool:
    return bool(device.platform != "cpu")


class JaxPrimitives(Primitives):
    ops = JaxOps()

    def scope(self) -> object:
        return _CORE.get_opaque_trace_state(convention="nnx")

    def is_traced(self, model: keras.Model) -> bool:
        return getattr(model, "jit_compile", True) and not getattr(model, "run_eagerly", False)

    def process(self) -> int:
        return int(jax.process_index())

    def obstacle(self) -> str:
        if jax.__version_info__ < (0, 4, 38):
            return "they need JAX 0.4.38 or newer"
        if jax.process_count() > 1:
            return "all of JAX's processes must run the same programs, and only the first measures"
        if getattr(keras.config, "is_nnx_enabled", bool)():
            return "they cannot be reached under KERAS_NNX_ENABLED"
        return ""
