"""Gives this thread random streams of its own in TensorFlow and Keras too."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tb_layerstats.backends.keras.engines.tensorflow.private import eager_seed_source
from tb_layerstats.backends.keras.private import kept_keras_seed_generator
from tb_layerstats.backends.patch import SharedPatch
from tb_layerstats.backends.randomness import own_generator, own_python_streams


def _routed(original: Callable[[Any], int]) -> Callable[[Any], int]:
    @functools.wraps(original)
    def seed(context: Any) -> int:
        generator = own_generator()
        return generator.getrandbits(31) if generator else original(context)

    return seed


_PATCH = SharedPatch(lambda: [(*eager_seed_source(), _routed)])


@contextlib.contextmanager
def own_random_streams() -> Iterator[None]:
    with own_python_streams(), _PATCH.applied(), kept_keras_seed_generator():
        yield
