"""Every use of a private Keras or TensorFlow name. tests/capture/test_private.py checks each."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.eager import context
from tensorflow.python.ops import control_flow_util, resource_variable_ops, summary_ops_v2

__all__ = ["summary_ops_v2"]


def sublayers(layer: Any) -> list[Any]:
    """Direct children, in the order declared."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list(layer._flatten_layers(include_self=False, recursive=False))


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def batch_counter(optimizer: Any) -> Any:
    """Counts calls of `apply`, unlike `iterations`, which counts accumulated batches as one."""
    return getattr(optimizer, "inner_optimizer", optimizer)._iterations


def optimizer_variables(optimizer: Any) -> list[Any]:
    """The variables that `apply(gradients)` means."""
    return list(optimizer._trainable_variables)


def local_variable(value: Any, device: str = "") -> tf.Variable:
    """A variable of our own, which no distribution strategy mirrors and no trace owns."""
    with tf.init_scope(), tf.device(device):
        return resource_variable_ops.ResourceVariable(value, trainable=False)


def resource_deleter(handle: tf.Tensor) -> object:
    """A resource with a name is freed when this object is, and not before."""
    return resource_variable_ops.EagerResourceDeleter(handle, handle.device)


def tracing_for_xla() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return tf.inside_function() and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def traces_of(function: Any) -> list[Any]:
    """The concrete functions that a `tf.function` has made so far."""
    return list(function._list_all_concrete_functions())


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """None for a resource that is no variable."""
    if handle.dtype != tf.resource:
        return None
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    described = getattr(data, "shape_and_type", [])  # a lookup table has none
    return tf.as_dtype(described[0].dtype) if len(described) == 1 else None


def clone_dataset(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """A copy with state of its own: reading the original would change its next order."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    serialised = dataset._as_serialized_graph(external_state_policy=ignore)
    graph = tf.compat.v1.GraphDef.FromString(serialised.numpy())
    for node in graph.node:
        # Variables come out as copies, but seeds and caches as handles to the original's.
        for handle in node.attr["value"].tensor.resource_handle_val if node.op == "Const" else ():
            for kind in ("SeedGenerator", "MemoryCache"):
                if kind in handle.maybe_type_name:
                    node.CopyFrom(type(node)(name=node.name, op=f"Dummy{kind}"))
    with tf.device("CPU"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def eager_seed_source() -> list[tuple[Any, str]]:
    """The attribute that holds the generator of eager ops' seeds; none without a global seed."""
    return [(context.context(), "_rng")] if context.global_seed() is not None else []


@contextlib.contextmanager
def kept_keras_seed_generator() -> Iterator[None]:
    """Keras makes its global one on first use, with a seed from Python's generator."""
    generator = global_state.get_global_attribute("global_seed_generator")
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", generator)


@contextlib.contextmanager
def default_writer(
    writer: Any, step: Any = None, record: bool | Callable[[], Any] = True
) -> Iterator[None]:
    """As `writer.as_default(step)` with `record_if(record)`, but with no flush that could fail."""
    state = summary_ops_v2._summary_state
    before = state.writer, state.step, state.is_recording
    state.writer, state.step, state.is_recording = writer, step, record
    try:
        yield
    finally:
        state.writer, state.step, state.is_recording = before


class StockTensorBoard(keras.callbacks.TensorBoard):
    """Leads the stock callback's private hooks to the `_stock_*` methods of a subclass."""

    _stock_writer: Callable[[str], Any]
    _stock_close: Callable[[], None]
    _stock_weights: Callable[[int], None]
    _stock_check_embeddings: Callable[[], None]
    _stock_embeddings: Callable[[int], None]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offset = 0

    def _stock_batches(self, run: str) -> int:
        return int(self._global_train_batch if run == "train" else self._global_test_batch)

    def _stock_continue_from(self, batch: int) -> None:
        """Moves the `batch_*` counter. `profile_batch` still counts from the start of `fit()`."""
        self._global_train_batch = batch
        self._start_batch += batch - self._offset
        self._stop_batch += batch - self._offset
        self._offset = batch

    @property
    def _train_writer(self) -> Any:
        return self._stock_writer("train")

    @property
    def _val_writer(self) -> Any:
        return self._stock_writer("validation")

    def _push_writer(self, writer: Any, step: int) -> None:
        """The subclass sets the default writer: the stock way gives a trace one constant step."""

    def _pop_writer(self) -> None:
        """See `_push_writer`."""

    def _close_writers(self) -> None:
        self._stock_close()

    def _log_weights(self, epoch: int) -> None:
        self._stock_weights(epoch)

    def _configure_embeddings(self) -> None:
        self._stock_check_embeddings()

    def _log_embeddings(self, epoch: int) -> None:
        super()._log_embeddings(epoch)
        self._stock_embeddings(epoch)
