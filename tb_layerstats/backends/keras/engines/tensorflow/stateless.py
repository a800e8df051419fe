"""Runs a model so that nothing of it changes: not a weight, a seed or a recurrent state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.intercept import function_calls
from tb_layerstats.backends.keras.model.walk import KerasWeight
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.keras.tf_interop.private import (
    as_it_is_traced,
    variable_dtype,
)
from tb_layerstats.backends.keras.tf_interop.variables import local_copy
from tb_layerstats.core.model import WeightValues
from tb_layerstats.summary.private import default_writer


class StatelessFunction:
    """Calls `body(inputs, weights)`, in which the model's variables read as `weights`.

    It is traced for `spec`, or eager if there is none. Tracing is what keeps the streams of
    `tf.random` apart from training's.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        weights: Sequence[KerasWeight],
        spec: Any,
        jit_compile: bool = False,
    ) -> None:
        self._body = body
        self.weights = [w for w in weights if isinstance(w.variable, keras.Variable)]
        self.trace: Any = None
        self._raw_state: list[tuple[tf.Tensor, tf.DType]] = []
        if spec is not None:
            specs = [tf.TensorSpec(w.variable.shape, w.variable.dtype) for w in self.weights]
            function = tf.function(self._run, autograph=False, jit_compile=jit_compile or None)
            self.trace = function.get_concrete_function(spec, specs)
            described = ((h, variable_dtype(h)) for h in self.trace.captured_inputs)
            self._raw_state = [(handle, dtype) for handle, dtype in described if dtype]

    @contextlib.contextmanager
    def using(self, values: WeightValues | None = None) -> Iterator[Callable[[Any], Any]]:
        """Gives the function of the inputs alone."""
        weights = [
            tf.convert_to_tensor(values[w.key] if values else local_copy(w.variable))
            for w in self.weights
        ]
        if self.trace is None:
            yield lambda inputs: self._run(primitives().as_tensors(inputs), weights)
            return
        # A stateless scope does not cover plain variables, such as a tf.random.Generator's.
        saved = [(h, tf.raw_ops.ReadVariableOp(resource=h, dtype=d)) for h, d in self._raw_state]
        try:
            yield lambda inputs: self.trace(primitives().as_tensors(inputs), weights)
        finally:
            for handle, value in saved:
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _run(self, inputs: Any, weights: list[tf.Tensor]) -> Any:
        mapping = [(w.variable, value) for w, value in zip(self.weights, weights, strict=True)]
        scope = keras.StatelessScope(mapping, collect_losses=True)
        silent = default_writer(None, record=False)
        with primitives().own_random_streams(), scope, silent, function_calls(_inline):
            return self._body(inputs, weights)


def input_spec(batches: Sequence[Any], size: int | None) -> Any:
    """A signature that fits all `batches`, with `size` as the batch size."""

    def leaf_spec(*leaves: Any) -> Any:
        if leaves[0] is None:
            return None
        sizes = zip(*(leaf.shape[1:] for leaf in leaves), strict=True)
        shape = [size, *(each[0] if len(set(each)) == 1 else None for each in sizes)]
        first = leaves[0]
        shape = shape[: len(first.shape)]
        if isinstance(first, tf.RaggedTensor):
            return tf.RaggedTensorSpec(
                shape, first.dtype, first.ragged_rank, first.row_splits.dtype
            )
        kind = tf.SparseTensorSpec if isinstance(first, tf.SparseTensor) else tf.TensorSpec
        return kind(shape, tf.as_dtype(first.dtype))

    return tf.nest.map_structure(leaf_spec, *batches)


def _inline(function: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
    """A layer's own `tf.function` would cache a trace that holds our tensors, for training to use.

    Keras makes a new one for each op that needs XLA, and those must stay functions.
    """
    body = function.python_function
    if (getattr(body, "__module__", None) or "").startswith(("keras.", "tensorflow.")):
        return call()
    return as_it_is_traced(function)(*args, **kwargs)
