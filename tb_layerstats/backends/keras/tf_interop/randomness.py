"""Gives a thread inside `own_python_streams` its own seeds for TensorFlow's eager random ops."""

import functools
from collections.abc import Callable

from tb_layerstats.backends.keras.tf_interop.private import eager_seed_source, python_op_maker
from tb_layerstats.backends.patch import SharedPatch
from tb_layerstats.backends.randomness import own_generator, own_python_streams


def _routed(original: Callable[[object], int]) -> Callable[[object], int]:
    @functools.wraps(original)
    def seed(context: object) -> int:
        generator = own_generator()
        return generator.getrandbits(31) if generator else original(context)

    return seed


def _with_own_streams(original: Callable[..., object]) -> Callable[..., object]:
    """A graph calls its Python functions on threads of its own."""

    def make(func: Callable[..., object], *args: object, **kwargs: object) -> object:
        def shielded(*inputs: object) -> object:
            with own_python_streams():
                return func(*inputs)

        return original(shielded if own_generator() else func, *args, **kwargs)

    return make


own_streams_in_graphs = SharedPatch(lambda: [(*python_op_maker(), _with_own_streams)]).applied
own_eager_seeds = SharedPatch(lambda: [(*eager_seed_source(), _routed)]).applied
