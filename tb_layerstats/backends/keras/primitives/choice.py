"""Picks the primitives of Keras's back end, and imports no other framework."""

import functools

import keras

from tb_layerstats.backends.keras.primitives.base import Primitives


def primitives() -> Primitives:
    return _primitives(keras.backend.backend())


@functools.cache
def _primitives(backend: str) -> Primitives:
    if backend == "tensorflow":
        from tb_layerstats.backends.keras.primitives.tensorflow import TensorFlowPrimitives

        return TensorFlowPrimitives()
    if backend == "jax":
        from tb_layerstats.backends.keras.primitives.jax import JaxPrimitives

        return JaxPrimitives()
    if backend == "torch":
        from tb_layerstats.backends.keras.primitives.torch import TorchPrimitives

        return TorchPrimitives()
    return Primitives()
