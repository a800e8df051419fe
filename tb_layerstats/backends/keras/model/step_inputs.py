"""Finds out what a model's own `train_step` gives to its layers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tb_layerstats.backends.keras.model.intercept import model_calls, outermost
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives.choice import primitives


class Feeding:
    def __init__(self) -> None:
        self.is_own: bool | None = None
        """False if the step just calls the model on the batch. It is None until the first step."""

    @contextlib.contextmanager
    def watching(self, network: ModelTree, data: Any) -> Iterator[None]:
        model = network.models[""]
        x = data[0] if isinstance(data, tuple) and data else data
        calls: list[tuple[Any, list[int]]] = []

        def listener(layer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
            calls.append((layer, _ids(args[0] if args else kwargs.get("inputs"))))
            return call()

        with model_calls(outermost(listener)):
            yield
        inside = {id(node.module) for node in network.nodes()}
        calls = [(layer, ids) for layer, ids in calls if id(layer) in inside and layer.weights]
        only_model = all(layer is model for layer, _ in calls)
        self.is_own = not (calls and only_model and calls[0][1] == _ids(x))


def has_own_step(model: Any) -> bool:
    """An eager step does not count: its Python may have effects that a probe must not repeat."""
    step = getattr(model.train_step, "__func__", None)
    return step is not keras.Model.train_step and primitives().is_traced(model)


def _ids(inputs: Any) -> list[int]:
    return [id(leaf) for leaf in primitives().nest.flatten(inputs)]
