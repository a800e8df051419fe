"""TensorFlow's tensors, as the reducers meet them."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.primitives import numpy_names
from tb_layerstats.backends.keras.primitives.base import Nest, Primitives
from tb_layerstats.backends.keras.primitives.compiled_ops import CompiledOps, Spec
from tb_layerstats.backends.keras.tf_interop.private import memory_limit
from tb_layerstats.memory import Usage

SCOPE = "layerstats"
"""It is in the name of every op and function that we add to training's traces."""


class TensorFlowOps(CompiledOps):
    """Kernels are plain traces, as XLA would take seconds over each shape."""

    xp: Any = numpy_names

    def device_of(self, array: tf.Tensor) -> str | None:
        if not isinstance(array, tf.Tensor | tf.Variable):
            return None
        device = getattr(array, "backing_device", array.device)
        return device if is_accelerator(device) else None

    def usage(self, device: str) -> Usage:
        held = tf.config.experimental.get_memory_info(device)
        return Usage(held["current"], held["peak"], memory_limit(device) - held["peak"])

    def cast(self, array: tf.Tensor, bits: int) -> tf.Tensor:
        return tf.cast(array, f"float{bits}")

    def upload(self, values: np.ndarray, like: tf.Tensor) -> tf.Tensor:
        with tf.device(like.device):
            return tf.identity(values)

    def take(self, table: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(table, tf.cast(_within(places, table.shape[0]), tf.int64))

    def count(self, cells: tf.Tensor, size: int) -> tf.Tensor:
        """Unlike `bincount`, a histogram also runs on a GPU where ops must be deterministic."""
        rows = cells.shape[0]
        middles = tf.constant(np.arange(rows)[:, None] * size + 0.5, tf.float32)
        places = tf.cast(tf.floor(_within(cells, size)), tf.float32) + middles
        counts = tf.histogram_fixed_width(places, [0.0, float(rows * size)], rows * size)
        return tf.reshape(tf.cast(counts, tf.int64), (rows, size))

    def _spec(self, array: tf.Tensor) -> Spec:
        return Spec(tuple(array.shape), np.dtype(tf.as_dtype(array.dtype).as_numpy_dtype))

    def _joined(self, arrays: list[tf.Tensor]) -> tf.Tensor:
        with tf.device(arrays[0].device):
            return tf.concat(list(map(_as_bytes, arrays)), 0)

    def _compiled(self, function: Callable[..., Nest]) -> Callable[..., Nest]:
        traced = tf.function(function, autograph=False)

        def call(*arrays: tf.Tensor) -> Nest:
            with tf.device(arrays[0].device):
                # Calling `traced` itself would warn of frequent retracing.
                return traced.get_concrete_function(*arrays)(*arrays)

        return call


@functools.cache
def _type_of(device: str) -> str | None:
    return tf.DeviceSpec.from_string(device).device_type


def is_accelerator(device: str) -> bool:
    """A TPU runs nothing but XLA, so its tensors are reduced on the host."""
    return _type_of(device) not in ("CPU", "TPU", "COMPOSITE", None)


def _within(places: tf.Tensor, size: int) -> tf.Tensor:
    """A NaN has spoilt the result, but must be no index."""
    return tf.minimum(numpy_names.where(places > 0, places, 0.0), size - 1)


def _as_bytes(array: tf.Tensor) -> tf.Tensor:
    if array.dtype != tf.uint8:
        array = (tf.cast if array.dtype == tf.bool else tf.bitcast)(array, tf.uint8)
    return array if array.shape.rank == 1 else tf.reshape(array, (-1,))


class TensorFlowPrimitives(Primitives):
    nest = tf.nest
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)
    ops = TensorFlowOps()

    def is_dense(self, value: object) -> bool:
        return isinstance(value, tf.Tensor)

    def is_float(self, value: tf.Tensor) -> bool:
        return isinstance(value, tf.Tensor | tf.RaggedTensor) and value.dtype.is_floating

    def values_of(self, tensor: tf.Tensor) -> tf.Tensor:
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.flat_values
        return tensor.values if isinstance(tensor, tf.SparseTensor | tf.IndexedSlices) else tensor

    def size_of(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.size(self.values_of(tensor), tf.int64)

    def own_ops(self) -> tf.name_scope:
        return tf.name_scope(SCOPE)

    def scope(self) -> object:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def is_traced(self, model: keras.Model) -> bool:
        return not (model.run_eagerly or tf.config.functions_run_eagerly())

    def obstacle(self) -> str:
        return ""

    def as_tensors(self, inputs: Nest) -> Nest:
        return tf.nest.map_structure(
            lambda leaf: tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf,
            inputs,
        )
