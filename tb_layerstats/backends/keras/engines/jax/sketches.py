"""Sketches the gradients whose copies would not fit, inside the step, so that none leaves it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from tb_layerstats.backends.keras.engines.jax.bundles import bundled
from tb_layerstats.backends.keras.primitives.jax import JaxOps
from tb_layerstats.backends.keras.tap import pieces
from tb_layerstats.backends.keras.tap.budget import WindowPlan
from tb_layerstats.backends.window import Update
from tb_layerstats.stats import variable_sketch
from tb_layerstats.stats.device.kernels import Sums
from tb_layerstats.stats.variable_sketch import Sketcher

_OPS = JaxOps()


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["signs", "is_last"],
    meta_fields=["plan", "narrow"],
)
@dataclasses.dataclass
class Request:
    """What a step is to keep. Another plan has it compiled again."""

    plan: WindowPlan
    narrow: frozenset[int]
    """The sketched variables of under 32 bits."""
    signs: jax.Array | None
    is_last: bool


class Kept(NamedTuple):
    """One update, as it leaves the step."""

    update: Update
    sketches: Update | None
    descriptions: dict[int, jax.Array]
    """Of the sketched gradients. They are zeros unless the step is the window's last."""
    samples: dict[int, jax.Array]
    """Of the gradients of the narrow variables."""


def kept(updates: list[Update], request: Request) -> list[Kept]:
    def exact(arrays: dict) -> dict:
        return {keys: each for keys, each in arrays.items() if keys[0] in request.plan.exact}

    whole = [
        dataclasses.replace(each, gradients=exact(each.gradients), before=exact(each.before))
        for each in updates
    ]
    # The user's own settings would refuse the kernels.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return [_kept(*pair, request) for pair in zip(updates, bundled(whole), strict=True)]


def _kept(update: Update, whole: Update, request: Request) -> Kept:
    given = {key: each for [key], each in update.gradients.items() if key in request.plan.sketched}
    if not given:
        return Kept(whole, None, {}, {})
    scale = 1.0 if update.scale is None else update.scale
    arguments = scale, request.signs, request.is_last, request.plan.sketcher
    found = {key: _reduced(gradient, *arguments) for key, gradient in given.items()}
    sketches = Update(
        tuple(found),
        jnp.stack([squares for _, squares, _ in found.values()]),
        {(key,): sketch for key, (sketch, _, _) in found.items()},
        scale=update.scale,
        counts=update.counts,
        keeps_last=False,
    )
    samples = {key: variable_sketch.sample(_OPS, given[key]) for key in request.narrow & {*given}}
    return Kept(whole, sketches, {key: each[2] for key, each in found.items()}, samples)


@functools.partial(jax.jit, static_argnames="sketcher")
def _reduced(
    gradient: jax.Array, scale: jax.Array, signs: jax.Array, is_last: jax.Array, sketcher: Sketcher
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sketch with the loss scale; and without it, its squared norm and the description."""
    flat, shifts = gradient.reshape(-1), jnp.array(sketcher.shifts(gradient.size))

    def folded(piece: jax.Array, index: jax.Array) -> Sums:
        signed = piece * jax.lax.dynamic_slice(signs, [shifts[index]], piece.shape)
        rows = jnp.pad(signed, (0, -piece.size % sketcher.size)).reshape(-1, sketcher.size)
        return {"sketch": rows.sum(0)}

    def fold(kernel: Callable[..., Sums], *constants: jax.Array) -> Sums:
        return _fold(flat, sketcher.piece, lambda piece, _: kernel(_OPS, piece / scale, *constants))

    def describe() -> jax.Array:
        return pieces.describe(_OPS, fold, float(flat.size), pieces.bucket_counts).astype(
            flat.dtype
        )

    sketch = _fold(flat, sketcher.piece, folded)["sketch"]
    description = jax.lax.cond(is_last, describe, lambda: jnp.zeros(pieces.LENGTH, flat.dtype))
    return sketch, jnp.square(sketch / scale).sum(), description


def _fold(flat: jax.Array, piece: int, kernel: Callable[[jax.Array, jax.Array], Sums]) -> Sums:
    """The kernel takes each piece, and its index."""

    def add(index: jax.Array, sums: Sums) -> Sums:
        own = kernel(jax.lax.dynamic_slice(flat, [index * piece], [piece]), index)
        return pieces.merged(_OPS, sums, own)

    whole = (flat.size - 1) // piece
    rest = kernel(flat[whole * piece :], whole)
    return jax.lax.fori_loop(0, whole, add, rest) if whole else rest
