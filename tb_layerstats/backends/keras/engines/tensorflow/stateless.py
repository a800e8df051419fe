"""Runs a model so that nothing of it changes: not a weight, a seed or a recurrent state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engine import Body
from tb_layerstats.backends.keras.engines.tensorflow.traces import calls_python
from tb_layerstats.backends.keras.model.intercept import Call, Method
from tb_layerstats.backends.keras.model.python_state import PythonState
from tb_layerstats.backends.keras.model.variables import local_copy
from tb_layerstats.backends.keras.model.walk import Weights
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.tf_interop.private import as_it_is_traced, variable_dtype
from tb_layerstats.backends.keras.tf_interop.randomness import own_streams_in_graphs
from tb_layerstats.core.model import WeightValues
from tb_layerstats.silence import without_warnings
from tb_layerstats.summary.private import default_writer

_function_calls = Method("__call__", lambda: [type(tf.function(id))]).listen


class StatelessFunction:
    """Calls `body(inputs, values)`, in which the model's variables read as `values`.

    It is eager until it is traced. Tracing keeps the streams of `tf.random` apart from training's.
    """

    def __init__(self, body: Body, model: object, weights: Weights) -> None:
        self._body, self._state = body, PythonState([model])
        self._runs_python = True
        self._weights = [w for w in weights if isinstance(w.variable, keras.Variable)]
        self.trace: tf.types.experimental.ConcreteFunction | None = None
        self._raw_state: list[tuple[tf.Tensor, tf.DType]] = []

    def make_trace(self, spec: Nest, jit_compile: bool = False) -> None:
        specs = [tf.TensorSpec(w.variable.shape, w.variable.dtype) for w in self._weights]
        function = tf.function(self._run, autograph=False, jit_compile=jit_compile or None)
        with self._state.set_aside(), own_streams_in_graphs():
            self.trace = trace = function.get_concrete_function(spec, specs)
        self._runs_python = calls_python(trace)
        described = ((handle, variable_dtype(handle)) for handle in trace.captured_inputs)
        self._raw_state = [(handle, dtype) for handle, dtype in described if dtype]

    @contextlib.contextmanager
    def using(self, values: WeightValues | None = None) -> Iterator[Callable[[Nest], Nest]]:
        """Gives the function of the inputs alone."""
        weights = [
            tf.convert_to_tensor(values[w.key] if values else local_copy(w.variable))
            for w in self._weights
        ]
        # A stateless scope does not cover plain variables, such as a tf.random.Generator's.
        saved = [(h, tf.raw_ops.ReadVariableOp(resource=h, dtype=d)) for h, d in self._raw_state]
        try:
            with self._state.set_aside() if self._runs_python else contextlib.nullcontext():
                yield lambda x: (self.trace or self._run)(primitives().as_tensors(x), weights)
        finally:
            for handle, value in saved:
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _run(self, inputs: Nest, weights: list[tf.Tensor]) -> Nest:
        values = {w.key: value for w, value in zip(self._weights, weights, strict=True)}
        mapping = [(w.variable, values[w.key]) for w in self._weights]
        scope = keras.StatelessScope(mapping, collect_losses=True)
        silent = default_writer(None, record=False)
        streams = primitives().own_random_streams()
        with streams, without_warnings(), scope, silent, _function_calls(_inline):
            return self._body(inputs, values)


def stateless(
    body: Body, model: keras.Model, weights: Weights, batches: Sequence[Nest], size: int | None
) -> StatelessFunction:
    """A model that runs only eagerly gets no trace. Other errors recur with the first call."""
    function = StatelessFunction(body, model, weights)
    with contextlib.suppress(Exception):
        function.make_trace(input_spec(batches, size))
    return function


def input_spec(batches: Sequence[Nest], size: int | None) -> Nest:
    """A signature that fits all `batches`, with `size` as the batch size."""

    def leaf_spec(*leaves: tf.Tensor) -> tf.TypeSpec | None:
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


def _inline(call: Call) -> Nest:
    """A layer's own `tf.function` would cache a trace that holds our tensors, for training to use.

    Keras makes a new one for each op that needs XLA, and those must stay functions.
    """
    body = call.owner.python_function
    if (getattr(body, "__module__", None) or "").startswith(("keras.", "tensorflow.")):
        return call.proceed()
    return as_it_is_traced(call.owner)(*call.args, **call.kwargs)
