"""What a traced step computes of a variable whose copies would not fit.

Each function is traced once for all shapes. It loops over pieces, as TensorFlow would run unrolled
ops side by side, and each would make a temporary.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import sparse
from tb_layerstats.backends.keras.engines.tensorflow.bundles import Gradient
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE, TensorFlowOps
from tb_layerstats.backends.keras.tap import pieces
from tb_layerstats.backends.keras.tf_interop.private import is_deterministic, tracing_for_xla
from tb_layerstats.stats.device.kernels import Sums, as_float
from tb_layerstats.stats.histogram import BUCKETS
from tb_layerstats.stats.ops import Ops
from tb_layerstats.stats.variable_sketch import Sketcher

MOST_VALUES = tf.int32.max - (1 << 24)
"""Places in a variable are counted in int32."""
_OPS = TensorFlowOps()
Source = tuple[tf.Tensor, ...]
"""A dense tensor's values, or else a sparse one's rows, its ids and its number of values."""


class GraphSketcher:
    """Computes the linear map of a `Sketcher`. Each method takes its `signs`, in int8."""

    def __init__(self, sketcher: Sketcher, is_in_fit: bool) -> None:
        self.sketcher, self._is_in_fit = sketcher, is_in_fit
        self._traced = functools.cache(_traced)
        # To inline these for each variable would take longer than to trace the step.
        self._apart = self._gradient, self._weight, self._description

    def gradient(self, gradient: Gradient, shape: tf.TensorShape, signs: tf.Tensor) -> tf.Tensor:
        """The sketch, and then its squared norm."""
        return self._call(self._gradient, _source(gradient, shape), self._shifts(shape), signs)

    def weight(self, value: tf.Tensor, signs: tf.Tensor) -> tf.Tensor:
        """The sketch in 64 bits, and then the squared norm of the value."""
        source = _source(value, value.shape)
        return self._call(self._weight, source, self._shifts(value.shape), signs)

    def description(self, gradient: Gradient, shape: tf.TensorShape) -> tf.Tensor:
        return self._call(self._description, _source(gradient, shape), self._may_be_compiled())

    def _gradient(self, source: Source, shifts: tf.Tensor, signs: tf.Tensor) -> tf.Tensor:
        if len(source) == 1 or is_deterministic():
            sums = self._signed_fold(self._folded, source, shifts, signs)
        else:
            rows, ids, _ = source

            def scattered(values: tf.Tensor, start: tf.Tensor) -> Sums:
                width = tf.shape(rows, tf.int64)[1]
                own = tf.range(tf.size(values, tf.int64)) + tf.cast(start, tf.int64)
                places = tf.gather(ids[:-1], own // width) * width + own % width
                return self._call(self._scattered, values, places, shifts, signs)

            sums = _fold((tf.reshape(rows[:-1], [-1]),), self.sketcher.piece // 4, scattered)
        sketch = tf.cast(sums["sketch"], tf.float64)
        return tf.concat([sketch, [2 * tf.nn.l2_loss(sketch)]], 0)

    def _weight(self, source: Source, shifts: tf.Tensor, signs: tf.Tensor) -> tf.Tensor:
        sums = self._signed_fold(self._folded_widely, source, shifts, signs)
        return tf.concat([sums["sketch"], [sums["squares"]]], 0)

    def _description(self, source: Source, may_be_compiled: bool) -> tf.Tensor:
        def fold(kernel: Callable[..., Sums], *constants: object) -> Sums:
            def of_piece(values: tf.Tensor, _start: tf.Tensor) -> Sums:
                return self._call(kernel, _OPS, values, *constants)

            return _fold(source, self.sketcher.piece // (4 if may_be_compiled else 1), of_piece)

        size = tf.cast(_size(source), tf.float64 if source[0].dtype == tf.float64 else tf.float32)
        return pieces.describe(
            _OPS, fold, size, pieces.bucket_counts if may_be_compiled else _counts
        )

    def _signed_fold(
        self, kernel: Callable[..., Sums], source: Source, shifts: tf.Tensor, signs: tf.Tensor
    ) -> Sums:
        def of_piece(values: tf.Tensor, start: tf.Tensor) -> Sums:
            own = tf.slice(signs, [shifts[start // self.sketcher.piece]], tf.shape(values))
            return self._call(kernel, values, own)

        return _fold(source, self.sketcher.piece, of_piece)

    def _folded(self, values: tf.Tensor, signs: tf.Tensor) -> Sums:
        values, size = as_float(_OPS, values), self.sketcher.size
        signed = tf.pad(values * tf.cast(signs, values.dtype), [[0, -tf.size(values) % size]])
        return {"sketch": tf.reduce_sum(tf.reshape(signed, [-1, size]), 0)}

    def _folded_widely(self, values: tf.Tensor, signs: tf.Tensor) -> Sums:
        values = tf.cast(values, tf.float64)
        return self._folded(values, signs) | {"squares": 2 * tf.nn.l2_loss(values)}

    def _scattered(
        self, values: tf.Tensor, places: tf.Tensor, shifts: tf.Tensor, signs: tf.Tensor
    ) -> Sums:
        size, piece = self.sketcher
        shift = tf.gather(tf.cast(shifts, tf.int64), places // piece)
        signed = values * tf.cast(tf.gather(signs, shift + places % piece), values.dtype)
        return {"sketch": tf.math.unsorted_segment_sum(signed, places % size, size)}

    def _shifts(self, shape: tf.TensorShape) -> tf.Tensor:
        return tf.constant(np.array(self.sketcher.shifts(shape.num_elements()), np.int32))

    def _call(self, function: Callable[..., Nest], *arguments: Nest) -> Nest:
        """Arguments other than tensors have to be the same each time."""
        specs = tf.nest.map_structure(_spec, arguments)
        traced = self._traced(function, function in self._apart)
        return traced.get_concrete_function(*specs)(*arguments)

    def _may_be_compiled(self) -> bool:
        return tracing_for_xla() or not (self._is_in_fit or tf.executing_eagerly())


def _traced(
    function: Callable[..., Nest], is_apart: bool
) -> tf.types.experimental.PolymorphicFunction:
    def named(*arguments: Nest) -> Nest:
        with tf.name_scope(SCOPE):
            return function(*arguments)

    named.__name__ = f"{SCOPE}{function.__name__}"
    return tf.function(named, autograph=False, experimental_attributes={"_noinline": is_apart})


def _counts(_: Ops, cells: tf.Tensor) -> tf.Tensor:
    return tf.histogram_fixed_width(cells, tf.constant([-1, BUCKETS], cells.dtype), BUCKETS + 1)[1:]


def _spec(argument: object) -> object:
    if not tf.is_tensor(argument):
        return argument
    tensor = tf.convert_to_tensor(argument)
    return tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype)


def _source(tensor: Gradient, shape: tf.TensorShape) -> Source:
    if not isinstance(tensor, tf.IndexedSlices):
        return (tf.reshape(tensor, [-1]),)
    rows = tf.reshape(tensor.values, [-1, math.prod(shape[1:])])
    ended = sparse.with_an_end(tf.IndexedSlices(rows, tensor.indices))
    return ended.values, ended.indices, tf.constant(shape.num_elements())


def _size(source: Source) -> tf.Tensor:
    return tf.size(source[0]) if len(source) == 1 else source[2]


def _fold(source: Source, piece: int, kernel: Callable[[tf.Tensor, tf.Tensor], Sums]) -> Sums:
    """The kernel takes each piece of the dense values, and the place where that begins.

    XLA needs all pieces of the loop to have one length, which is no more than the whole has.
    """

    def of_piece(start: tf.Tensor, length: tf.Tensor) -> Sums:
        if len(source) == 1:
            return kernel(tf.slice(source[0], [start], [length]), start)
        width = tf.shape(source[0])[1]
        rows = sparse.dense_rows(tf.IndexedSlices(*source[:2]), start // width, length // width + 2)
        return kernel(tf.slice(tf.reshape(rows, [-1]), [start % width], [length]), start)

    def add(index: tf.Tensor, sums: Sums) -> tuple[tf.Tensor, Sums]:
        own = of_piece(index * piece, tf.minimum(piece, _size(source)))
        return index + 1, pieces.merged(_OPS, sums, own)

    whole = tf.maximum(_size(source) - 1, 0) // piece
    rest = of_piece(whole * piece, _size(source) - whole * piece)
    return tf.while_loop(lambda index, _: index < whole, add, (0, rest), parallel_iterations=1)[1]
