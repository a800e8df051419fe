"""Runs a model so that nothing of it changes.

A stateless scope alone would not cover PyTorch's own modules, or its generators.
"""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from tb_layerstats.backends.keras.engine import Body
from tb_layerstats.backends.keras.engines.torch.stand_ins import on_stand_ins
from tb_layerstats.backends.keras.model.walk import ModelTree, Weights
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.core.model import WeightValues

_FIRST_BUFFERS: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)
"""Each module's buffers, as they were when `fit()` began."""


def keep_buffers(model: torch.nn.Module) -> None:
    """PyTorch's own modules hold state that is no variable. The first weights need theirs."""
    for module in _all_of(model).modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            _FIRST_BUFFERS[module] = {
                k: v.detach().to("cpu", copy=True) for k, v in buffers.items()
            }


@contextlib.contextmanager
def isolated_model(
    model: torch.nn.Module,
    weights: Weights,
    first: WeightValues | None = None,
    training: bool = False,
) -> Iterator[None]:
    """With the `first` weights, the model is inside as it was at the start of `fit()`."""
    held: list[Any] = [types.SimpleNamespace(key=w.key, tensor=w.variable.value) for w in weights]
    root = _all_of(model)
    with (
        primitives().own_random_streams(),
        on_stand_ins(root, held, primitives().as_tensors(first), training),
    ):
        for module in root.modules() if first else ():
            for name, buffer in _FIRST_BUFFERS.get(module, {}).items():
                module.get_buffer(name).copy_(buffer)  # By now it is a stand-in.
        yield


def _all_of(model: keras.Model) -> torch.nn.Module:
    """PyTorch knows neither the layers that Keras keeps in lists, nor all of their variables."""
    nodes = ModelTree(model).nodes()
    values = [weight.variable.value for node in nodes for weight in node.weights]
    return torch.nn.ModuleList([torch.nn.ParameterList(values), *(node.module for node in nodes)])


class StatelessFunction:
    def __init__(self, body: Body, model: keras.Model, weights: Weights, *_: object) -> None:
        self._body, self._model, self._weights = body, model, weights

    @contextlib.contextmanager
    def using(self, values: WeightValues | None = None) -> Iterator[Callable[[Nest], Nest]]:
        mapping = [(w.variable, values[w.key]) for w in self._weights if values]

        def function(inputs: Nest) -> Nest:
            with keras.StatelessScope(mapping, collect_losses=True):
                return self._body(primitives().as_tensors(inputs), {})

        with isolated_model(self._model, self._weights):
            yield function
