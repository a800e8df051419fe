"""JAX's part of the tap."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from tb_layerstats.backends.keras.engines.jax import bundles
from tb_layerstats.backends.keras.engines.shared.forward import HostListener
from tb_layerstats.backends.keras.engines.shared.tap import UpdateTap
from tb_layerstats.backends.keras.model.variables import size_of
from tb_layerstats.backends.steps import Rows
from tb_layerstats.backends.window import COPIES, Arithmetic, GradientWindow, Update
from tb_layerstats.core.tap import Mode

_SHARE = 0.25
"""The most of an accelerator's memory that a window may take."""


def _unscaled(gradients: list[jax.Array], scale: jax.Array, counts: jax.Array) -> list[jax.Array]:
    return [jnp.where(True if counts is None else counts, each / scale, 0) for each in gradients]


_ARITHMETIC = Arithmetic(
    unscaled=jax.jit(_unscaled),
    copied=list,
    added=jax.jit(lambda totals, terms: jax.tree.map(jnp.add, totals, terms)),
    chosen=jax.jit(lambda flag, *both: jax.tree.map(functools.partial(jnp.where, flag), *both)),
    unstacked=bundles.unstacked,
)
for _kind, _static in ((Update, ["keys", "suspects"]), (Rows, ["has_loss", "parts"])):
    _arrays = [each.name for each in dataclasses.fields(_kind) if each.name not in _static]
    jax.tree_util.register_dataclass(_kind, _arrays, _static)


class _Transfer:
    """Implements `backends.steps.Transfer`."""

    def __init__(self, arrays: Iterable[jax.Array]) -> None:
        self._arrays = list(arrays)
        for array in self._arrays:
            array.copy_to_host_async()

    def is_done(self) -> bool:
        return all(array.is_ready() for array in self._arrays)

    def result(self) -> list[np.ndarray]:
        return [np.asarray(array) for array in self._arrays]


class _Listener(HostListener):
    """The forward pass is traced inside `jax.grad`, out of which only a callback leads."""

    def wait(self) -> None:
        if self.is_needed():
            jax.effects_barrier()

    def _send(self, store: Callable[[jax.Array], None], tensor: jax.Array) -> None:
        jax.debug.callback(store, tensor)

    def _send_if_true(self, store: Callable[[jax.Array], None], flag: jax.Array) -> None:
        if isinstance(flag, jax.core.Tracer):
            # Under `vmap` both branches run, so the callback looks at the flag again.
            jax.lax.cond(
                flag > 0, lambda: self._send(lambda x: store(x) if x else None, flag), lambda: None
            )
        else:
            store(flag)


class JaxTap(UpdateTap):
    _listener, _transfer = _Listener, _Transfer
    _runs_far_ahead = True

    def set_mode(self, mode: Mode, restart: bool = False) -> bool:
        if self.mode == Mode.CLOSED and mode != Mode.CLOSED and not self.is_disabled:
            needed = 4 * COPIES * sum(size_of(weight.variable) for weight in self.recorded())
            if needed > _room():
                self.is_disabled = True
                self._note_no_room(needed)
        return super().set_mode(mode, restart)

    def _squares(self, gradients: list[jax.Array], scale: jax.Array) -> jax.Array:
        return bundles.squared_norms(gradients if scale is None else [g / scale for g in gradients])

    def _new_window(self) -> GradientWindow:
        return GradientWindow(_ARITHMETIC, _Transfer)


def _room() -> float:
    if not (memory := jax.local_devices()[0].memory_stats()) or "bytes_limit" not in memory:
        return float("inf")
    limit = memory["bytes_limit"]
    return float(min(_SHARE * limit, limit - memory.get("peak_bytes_in_use", 0)))
