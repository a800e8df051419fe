"""Picks the module that writes event files."""

import functools
from types import ModuleType

from tb_layerstats.backends.keras.stock import plain
from tb_layerstats.backends.keras.tf_interop import has_tensorflow


@functools.cache
def writing() -> ModuleType:
    """Where TensorFlow is installed its writer is used, so that users can call `tf.summary` too."""
    if not has_tensorflow():
        return plain
    from tb_layerstats.backends.keras.stock import tensorflow

    return tensorflow
