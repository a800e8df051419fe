"""Recognises attention among the functions that a forward pass calls.

Where it is written out, as in Transformers' eager models, it is a product of two activations that
is scaled, masked and given to a softmax over its last axis. Scores that pass through anything else
on their way are not followed, and so their layer has no attention statistics.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.probe import attention
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.faults import cause_of

_FUSED: dict[str, Callable[..., torch.Tensor]] = {
    "scaled_dot_product_attention": attention.of_fused_call,
    "multi_head_attention_forward": attention.of_multi_head_call,
}
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_MASKINGS = {"add", "masked_fill", "where"}
_SCALINGS = {"mul", "div", "tanh", "clamp", "max", "maximum"}
_MOVES = {"view", "reshape", "contiguous", "to", "float", "type", "type_as"}
_KNOWN = {*_FUSED, *_PRODUCTS, *_MASKINGS, *_SCALINGS, *_MOVES, "softmax"}


class _Scores(NamedTuple):
    layer: str
    """The layer that made the product."""
    plain: torch.Tensor | None = None
    """The values without masks and biases, once any have been applied."""
    version: int = 0


class AttentionCalls:
    def __init__(self, is_wanted: Callable[[str], bool], room: int) -> None:
        self._is_wanted, self._room = is_wanted, room
        self._followed = WeakIdKeyDictionary()
        self._found: dict[str, list[torch.Tensor | str]] = {}

    def call(
        self, layer: str, function: Callable[..., object], args: tuple, kwargs: dict[str, object]
    ) -> object:
        """Makes a call on behalf of that layer, and returns its result."""
        full_name = getattr(function, "__name__", "")
        name, scores = full_name.strip("_"), None
        if name in _KNOWN:
            try:
                scores = self._before(layer, name, function, args, kwargs)
                if scores and scores.plain is not None and full_name == f"{name}_":
                    scores = scores._replace(plain=scores.plain.clone())  # It works in place.
            except Exception as error:
                self._found.setdefault(layer, []).append(cause_of(error))
        result = function(*args, **kwargs)
        if scores and isinstance(result, torch.Tensor):
            self._followed[result] = scores._replace(version=private.version_of(result))
        return result

    def take(self, layer: str) -> list[torch.Tensor | str]:
        """Returns the sums of each attention that the layer has computed, or what went wrong."""
        return self._found.pop(layer, [])

    def _before(
        self,
        layer: str,
        name: str,
        function: Callable[..., object],
        args: tuple,
        kwargs: dict[str, object],
    ) -> _Scores | None:
        """Returns what is known of the call's result, if that holds scores."""
        if name in _FUSED:
            if self._is_wanted(layer):
                with private.without_dispatch_modes("tb_layerstats."):
                    sums = _FUSED[name](self._room, *args, **kwargs)
                self._found.setdefault(layer, []).append(sums)
        elif name in _PRODUCTS:
            return _product(layer, name, args, kwargs) if self._is_wanted(layer) else None
        elif operands := list(filter(self._holds_scores, args)):
            return self._follow(name, function, args, kwargs, operands)
        return None

    def _holds_scores(self, value: object) -> bool:
        """A tensor stops counting as scores after a change in place that was not followed."""
        scores = self._followed.get(value) if isinstance(value, torch.Tensor) else None
        return scores is not None and scores.version == private.version_of(value)

    def _follow(
        self,
        name: str,
        function: Callable[..., object],
        args: tuple,
        kwargs: dict[str, object],
        operands: list[torch.Tensor],
    ) -> _Scores | None:
        tensor = operands[0]
        layer, plain, _ = scores = self._followed[tensor]
        if name == "softmax":
            if (args[1] if len(args) > 1 else kwargs.get("dim")) in (-1, tensor.ndim - 1):
                sums = attention.of_softmax(self._room, tensor if plain is None else plain, tensor)
                self._found.setdefault(layer, []).append(sums)
            return None
        if name in _MOVES:
            return scores if tensor is args[0] else None
        if name in _SCALINGS and plain is not None:
            plain = plain.reshape(tensor.shape).clone()
            return _Scores(layer, function(*(plain if x is tensor else x for x in args), **kwargs))
        # The sum of two products, as with relative positions, is still all scores.
        if name in _MASKINGS and plain is None and len(operands) == 1:
            return _Scores(layer, tensor)
        return scores


def _product(layer: str, name: str, args: tuple, kwargs: dict[str, object]) -> _Scores | None:
    factors = nested.tensors((args, kwargs))[-2:]
    if len(factors) < 2 or any(x.ndim < 3 or isinstance(x, torch.nn.Parameter) for x in factors):
        return None
    if name == "baddbmm" and kwargs.get("beta", 1):  # Its first argument is a bias or a mask.
        return _Scores(layer, torch.bmm(*factors) * kwargs.get("alpha", 1))
    return _Scores(layer)
