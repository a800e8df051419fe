"""Reads the TensorFlow variable behind a Keras variable, or a plain one."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


def local_copy(variable: Any) -> tf.Variable:
    """This process's first copy. Reading it never waits for another worker."""
    value = variable.value if isinstance(variable, keras.Variable) else variable
    return value.values[0] if isinstance(value, tf.distribute.DistributedValues) else value


def tensor_of(variable: Any) -> tf.Tensor:
    return tf.convert_to_tensor(local_copy(variable))


def read(variable: Any) -> np.ndarray:
    return np.asarray(tensor_of(variable))


def keep(variable: Any) -> np.ndarray | None:
    with tf.init_scope():
        # One that was made in this very trace has no value yet. Another trace will follow.
        return np.array(read(variable)) if local_copy(variable).is_initialized() else None
