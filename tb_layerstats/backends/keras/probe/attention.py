"""Sums the scores of Keras's attention layers, inside the probe's own pass.

A fused kernel shows no scores, so they are computed again from its arguments.
"""

import math

import keras
from keras import ops

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.model.arrays import widened
from tb_layerstats.backends.keras.model.intercept import Call, Method, layer_calls
from tb_layerstats.backends.keras.primitives import Nest, Tensor

SCORES = 1 << 21
"""How many scores are computed at a time."""
_MULTI_HEAD = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
LAYERS = (*_MULTI_HEAD, keras.layers.Attention)

_head_calls = Method(private.HEADS_METHOD, lambda: list(_MULTI_HEAD)).listen
_score_calls = Method(private.SCORES_METHOD, lambda: [keras.layers.Attention]).listen


class AttentionCall:
    """Makes one call of an attention layer, and notes the calls of its inner parts."""

    def __init__(self, call: Call) -> None:
        self._inner: dict[str, Call] = {}
        layer = call.owner
        softmaxes = [x for x in private.sublayers(layer) if type(x) is keras.layers.Softmax]

        def note(inner: Call) -> Nest:
            if any(inner.owner is each for each in (layer, *softmaxes)):
                self._inner[inner.name] = inner
            return inner.proceed()

        with layer_calls(note), _head_calls(note), _score_calls(note):
            self.result = call.proceed()

    def sums(self) -> Tensor:
        """The sums for `ReducedAttention.add`, or None if a subclass calls none of the parts."""
        if call := self._inner.get(private.SCORES_METHOD):
            scores, visible = call.argument(0, "scores"), call.argument(2, "scores_mask")
            if visible is not None and len(visible.shape) == 2:
                visible = ops.expand_dims(visible, -2)
            if (query_mask := private.mask_of(keras.tree.flatten(self.result)[0])) is not None:
                visible = _both(visible, ops.expand_dims(query_mask, -1))
            return _sums(scores, visible)
        if call := self._inner.get("__call__"):  # This is the layer's softmax.
            axes = tuple(keras.tree.flatten(call.owner.axis))
            return _sums(call.args[0], call.kwargs.get("mask"), axes) if axes else None
        if call := self._inner.get(private.HEADS_METHOD):
            return recomputed(*private.head_arguments(call.owner, call.args, call.kwargs))
        return None


def recomputed(query: Tensor, key: Tensor, scale: float, mask: Tensor, is_causal: bool) -> Tensor:
    """Queries and keys have the axes of examples, positions, heads and features."""
    query, key = widened(query) * scale, widened(key)
    queries, keys = ops.shape(query)[1], ops.shape(key)[1]
    while mask is not None and len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)

    def of_rows(query: Tensor, visible: Tensor, rows: Tensor) -> Tensor:
        if is_causal:
            visible = _both(visible, rows[:, None] >= ops.arange(keys, dtype="int32"))
        return _sums(ops.einsum("bthd,bshd->bhts", query, key), visible)

    # On TensorFlow the layer makes all scores at once too, and the probe's chunks allow for that.
    is_tensorflow = keras.backend.backend() == "tensorflow"
    size = 0 if is_tensorflow else max(SCORES // (query.shape[0] * query.shape[2] * keys), 1)
    if is_tensorflow or size >= queries:
        return of_rows(query, mask, ops.arange(queries, dtype="int32"))

    def add_block(index: Tensor, total: Tensor) -> Tensor:
        rows = index * size + ops.arange(size, dtype="int32")
        taken = ops.minimum(rows, queries - 1)
        part = mask if mask is None or mask.shape[2] == 1 else ops.take(mask, taken, axis=2)
        sums = of_rows(ops.take(query, taken, axis=1), _both(part, rows[:, None] < queries), rows)
        return ops.concatenate([total[:2] + sums[:2], ops.maximum(total[2:], sums[2:])])

    return ops.fori_loop(0, math.ceil(queries / size), add_block, ops.zeros((3,), query.dtype))


def _sums(scores: Tensor, visible: Tensor, key_axes: tuple[int, ...] = (-1,)) -> Tensor:
    scores = offered = widened(scores)
    if visible is not None:
        visible = ops.cast(visible, "bool")
        scores, offered = ops.where(visible, scores, 0), ops.where(visible, scores, -math.inf)
    top = ops.max(offered, key_axes, keepdims=True)
    # The floor keeps 0 × ∞ out, and subnormal numbers, which are slow.
    gaps = ops.maximum(offered - top, -80)
    shares = ops.exp(gaps)
    total = ops.sum(shares, key_axes, keepdims=True)
    nats = ops.log(total) - ops.sum(shares * gaps, key_axes, keepdims=True) / total
    sees = ops.not_equal(top, -math.inf)
    largest = ops.max(ops.abs(scores))
    sums = ops.sum(ops.where(sees, nats, 0)), ops.sum(ops.cast(sees, "int32")), largest
    return ops.stack([ops.cast(each, scores.dtype) for each in sums])


def _both(visible: Tensor, also: Tensor) -> Tensor:
    return also if visible is None else ops.logical_and(visible, also)
