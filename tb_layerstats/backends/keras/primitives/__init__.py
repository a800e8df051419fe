"""The basic operations on tensors, traces and processes of the framework under Keras."""

import functools

import keras

from tb_layerstats.backends.keras.primitives.base import Module, Nest, Primitives, Tensor, Variable

__all__ = ["Module", "Nest", "Tensor", "Variable", "primitives"]


@functools.cache
def primitives() -> Primitives:
    """Imports no framework but the one that Keras runs on."""
    backend = keras.backend.backend()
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
