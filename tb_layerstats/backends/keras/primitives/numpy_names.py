"""TensorFlow's functions under NumPy's names, as far as the reducers' kernels use them.

`tf.experimental.numpy` would widen float32 wherever it meets one of Python's numbers.
"""

import math

import tensorflow as tf

abs, add, floor, sqrt = tf.abs, tf.add, tf.floor, tf.sqrt
amax, amin, any = tf.reduce_max, tf.reduce_min, tf.reduce_any
maximum, minimum, clip = tf.maximum, tf.minimum, tf.clip_by_value
logical_and, logical_or = tf.logical_and, tf.logical_or
broadcast_to, concatenate, reshape, stack = tf.broadcast_to, tf.concat, tf.reshape, tf.stack


def sum(array: tf.Tensor, axis: int | None = None, keepdims: bool = False) -> tf.Tensor:
    # TensorFlow keeps int32 on the host.
    numbers = tf.cast(array, tf.int64) if array.dtype == tf.bool else array
    return tf.reduce_sum(numbers, axis, keepdims)


def where(condition: tf.Tensor, array: tf.Tensor, other: tf.Tensor | float) -> tf.Tensor:
    return tf.where(condition, array, tf.convert_to_tensor(other, array.dtype))


def log2(array: tf.Tensor) -> tf.Tensor:
    """A power of two must not come out just under its exponent."""
    return tf.cast(tf.math.log(tf.cast(array, tf.float64)) / math.log(2) + 1e-12, array.dtype)


def diagonal(array: tf.Tensor, offset: int, first: int, second: int) -> tf.Tensor:
    return tf.linalg.diag_part(moveaxis(moveaxis(array, second, -1), first, -2), k=offset)


def moveaxis(array: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    order = list(range(array.shape.rank))
    order.insert(destination % len(order), order.pop(source))
    return tf.transpose(array, order)


def swapaxes(array: tf.Tensor, one: int, other: int) -> tf.Tensor:
    order = list(range(array.shape.rank))
    order[one], order[other] = order[other], order[one]
    return tf.transpose(array, order)
