"""TensorFlow's part of `keras/arrays.py`: its own kinds of tensor, and its datasets."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.tf_interop.private import clone_dataset


def rows_of(leaf: Any, rows: np.ndarray) -> Any:
    if not isinstance(leaf, tf.SparseTensor):
        return tf.gather(leaf, rows)
    pieces = [sliced(leaf, row, row + 1) for row in rows]
    return tf.sparse.concat(0, pieces) if pieces else leaf


def as_floatx(leaf: Any) -> Any:
    return tf.cast(leaf, keras.config.floatx()) if leaf.dtype.is_floating else leaf


def sliced(leaf: tf.SparseTensor, start: int, stop: int) -> tf.SparseTensor:
    corner = [start] + [0] * (leaf.shape.rank - 1)
    return tf.sparse.slice(leaf, corner, [stop - start, *leaf.shape[1:]])


def joined(parts: tuple[Any, ...]) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.concat(parts, 0)


def components(leaf: Any) -> list[np.ndarray]:
    return [*map(np.asarray, tf.nest.flatten(leaf, expand_composites=True))]


def batches_of(dataset: tf.data.Dataset) -> Iterator[Any]:
    try:
        return iter(clone_dataset(dataset))
    except tf.errors.OpError:  # It holds a resource that cannot be copied.
        return iter(dataset)
