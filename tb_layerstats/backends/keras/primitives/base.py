"""The basic operations that differ between the frameworks that Keras runs on."""

import contextlib
import math
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import keras
import numpy as np

from tb_layerstats.backends.keras.private import kept_keras_seed_generator
from tb_layerstats.backends.randomness import (
    GLOBAL_GENERATORS,
    is_alone,
    own_python_streams,
    put_back,
)
from tb_layerstats.stats.ops import Ops

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch

Tensor: TypeAlias = Union["tf.Tensor", "jax.Array", "torch.Tensor"]
Variable: TypeAlias = Union[keras.Variable, "tf.Variable"]
Module: TypeAlias = Union[keras.Layer, "tf.Module"]
Nest: TypeAlias = Any
"""A pytree: one array, or several in tuples, lists and dicts."""


class Primitives:
    """This base class serves a back end that cannot train, where only weights are measured."""

    nest: ModuleType = keras.tree
    """The module that flattens and maps the structures that the framework passes on."""
    end_of_data: tuple[type[BaseException], ...] = (StopIteration,)
    ops: Ops | None = None
    """The operations that reduce tensors on an accelerator."""

    def is_dense(self, value: object) -> bool:
        return bool(keras.ops.is_tensor(value))

    def is_on_accelerator(self, value: object) -> bool:
        return bool(self.ops and self.is_dense(value) and self.ops.device_of(value) is not None)

    def is_float(self, value: Tensor) -> bool:
        return self.is_dense(value) and "float" in str(value.dtype)

    def values_of(self, tensor: Tensor) -> Tensor:
        """The dense tensor that holds the values of a ragged or sparse one."""
        return tensor

    def size_of(self, tensor: Tensor) -> Tensor:
        return math.prod(tensor.shape)

    def own_ops(self) -> contextlib.AbstractContextManager[object]:
        """Marks the ops made inside it as ours, for an engine that compares traces."""
        return contextlib.nullcontext()

    def scope(self) -> object:
        """The trace, loop or branch that ops now go into. Its tensors are of no use outside it."""
        return None

    def is_traced(self, model: keras.Model) -> bool:
        """Whether the Python code of the model's steps runs only to make a trace."""
        return False

    def process(self) -> int:
        """This process's rank among those that run one `fit()` together."""
        return 0

    @contextlib.contextmanager
    def own_random_streams(self) -> Iterator[None]:
        """Keeps this thread from drawing on the generators that training uses."""
        with own_python_streams(), kept_keras_seed_generator(), contextlib.ExitStack() as stack:
            if sys.modules.get("tensorflow"):  # On any back end, the data may come from tf.data.
                from tb_layerstats.backends.keras.tf_interop.randomness import own_eager_seeds

                stack.enter_context(own_eager_seeds())
            elif is_alone():  # That cannot be known beside tf.data, whose threads are not listed.
                stack.enter_context(put_back(GLOBAL_GENERATORS))
            yield

    def obstacle(self) -> str:
        """Why neither gradients nor activations can be had, as a clause; empty if they can."""
        return "it needs Keras on TensorFlow, JAX or PyTorch"

    def as_tensors(self, inputs: Nest) -> Nest:
        """Converts nested arrays. Strings stay, for a model that starts with a text layer."""

        def converted(leaf: object) -> object:
            if isinstance(leaf, np.ndarray) and leaf.dtype != object:
                return keras.ops.convert_to_tensor(leaf.copy())
            return leaf

        return keras.tree.map_structure(converted, inputs)
