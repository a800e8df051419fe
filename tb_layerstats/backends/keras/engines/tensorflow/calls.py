"""Tells which of a forward pass's tensors can be used, and finds their values."""

from typing import Any

import keras
import tensorflow as tf


def in_current_graph(tensor: Any) -> bool:
    """False for a tensor inside a loop or branch, and for one from another trace."""
    if not tf.is_tensor(tensor) or isinstance(tensor, keras.KerasTensor):
        return False
    tensor = values_of(tensor)
    if not tf.is_symbolic_tensor(tensor):
        return bool(tf.executing_eagerly())
    return not tf.executing_eagerly() and tensor.graph is tf.compat.v1.get_default_graph()


def values_of(tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor | tf.IndexedSlices) else tensor
