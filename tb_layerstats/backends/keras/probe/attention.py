"""Sums the scores of Keras's attention layers, inside the probe's own pass.

A fused kernel shows no scores, so they are computed again from its arguments.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.model.intercept import Listener, Method, layer_calls

SCORES = 1 << 19
"""Those of one example that are computed at a time."""
_MULTI_HEAD = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
LAYERS = (*_MULTI_HEAD, keras.layers.Attention)

_head_calls = Method(private.HEADS_METHOD, lambda: list(_MULTI_HEAD)).listen
_score_calls = Method(private.SCORES_METHOD, lambda: [keras.layers.Attention]).listen


class Attended:
    """One call of an attention layer, with what was heard inside it."""

    def __init__(self, layer: Any, call: Callable[[], Any]) -> None:
        self._layer = layer
        self._heard: dict[str, tuple[Any, tuple, dict]] = {}
        with contextlib.ExitStack() as stack:
            if isinstance(layer, _MULTI_HEAD):
                softmaxes = [x for x in private.sublayers(layer) if type(x) is keras.layers.Softmax]
                stack.enter_context(layer_calls(self._keeping("softmax", softmaxes)))
                stack.enter_context(_head_calls(self._keeping("heads", [layer])))
            else:
                stack.enter_context(_score_calls(self._keeping("scores", [layer])))
            self.result = call()

    def sums(self) -> Any:
        """Those that `ReducedAttention.add` takes; None for a subclass that goes its own way."""
        if "scores" in self._heard:
            scores, visible = private.scores_and_mask(*self._heard["scores"])
            if visible is not None and len(visible.shape) == 2:
                visible = ops.expand_dims(visible, -2)
            if (asks := private.mask_of(keras.tree.flatten(self.result)[0])) is not None:
                visible = _both(visible, ops.expand_dims(asks, -1))
            return _sums(scores, visible)
        if "softmax" in self._heard:
            softmax, args, kwargs = self._heard["softmax"]
            axes = tuple(keras.tree.flatten(softmax.axis))
            return _sums(args[0], kwargs.get("mask"), axes) if axes else None
        if "heads" in self._heard:
            return recomputed(*private.head_arguments(*self._heard["heads"]))
        return None

    def _keeping(self, topic: str, wanted: list[Any]) -> Listener:
        def listener(instance: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
            if any(instance is each for each in wanted):
                self._heard[topic] = instance, args, kwargs
            return call()

        return listener


def recomputed(query: Any, key: Any, scale: float, mask: Any, is_causal: bool) -> Any:
    """Queries and keys have the axes of examples, positions, heads and features."""
    query, key = _widened(query) * scale, _widened(key)
    queries, keys = ops.shape(query)[1], ops.shape(key)[1]
    while mask is not None and len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)

    def of_rows(query: Any, visible: Any, rows: Any) -> Any:
        if is_causal:
            visible = _both(visible, rows[:, None] >= ops.arange(keys, dtype="int32"))
        return _sums(ops.einsum("bthd,bshd->bhts", query, key), visible)

    # On TensorFlow the layer makes all scores at once too, and the probe's chunks allow for that.
    if keras.backend.backend() == "tensorflow" or queries * keys * query.shape[2] <= SCORES:
        return of_rows(query, mask, ops.arange(queries, dtype="int32"))
    size = max(SCORES // (keys * query.shape[2]), 1)

    def add_block(index: Any, total: Any) -> Any:
        rows = index * size + ops.arange(size, dtype="int32")
        taken = ops.minimum(rows, queries - 1)
        part = mask if mask is None or mask.shape[2] == 1 else ops.take(mask, taken, axis=2)
        sums = of_rows(ops.take(query, taken, axis=1), _both(part, rows[:, None] < queries), rows)
        return ops.concatenate([total[:2] + sums[:2], ops.maximum(total[2:], sums[2:])])

    return ops.fori_loop(0, math.ceil(queries / size), add_block, ops.zeros((3,), query.dtype))


def _sums(scores: Any, visible: Any, key_axes: tuple[int, ...] = (-1,)) -> Any:
    scores = offered = _widened(scores)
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


def _both(visible: Any, also: Any) -> Any:
    return also if visible is None else ops.logical_and(visible, also)


def _widened(tensor: Any) -> Any:
    return tensor if "64" in str(tensor.dtype) else ops.cast(tensor, "float32")
