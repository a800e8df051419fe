"""Gives a thread inside `own_python_streams` its own seeds for TensorFlow's eager random ops."""

import functools
from collections.abc import Callable

from tb_layerstats.backends.keras.tf_interop.private import eager_seed_source
from tb_layerstats.backends.patch import SharedPatch
from tb_layerstats.backends.randomness import own_generator


def _routed(original: Callable[[object], int]) -> Callable[[object], int]:
    @functools.wraps(original)
    def seed(context: object) -> int:
        generator = own_generator()
        return generator.getrandbits(31) if generator else original(context)

    return seed


own_eager_seeds = SharedPatch(lambda: [(*eager_seed_source(), _routed)]).applied
