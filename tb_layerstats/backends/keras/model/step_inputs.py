"""Finds out what a model's own `train_step` gives to its layers."""

import contextlib
from collections.abc import Iterator

import keras

from tb_layerstats.backends.keras.model.intercept import Call, model_calls, outermost
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import Nest, primitives


class StepInputs:
    def __init__(self, model: keras.Model | None = None) -> None:
        """An eager step does not count, as a probe must not repeat its Python code's effects."""
        step = getattr(getattr(model, "train_step", None), "__func__", None)
        may_be = model is not None and step is not keras.Model.train_step
        self.are_custom = None if may_be and primitives().is_traced(model) else False
        """False if the step just calls the model on the batch, and None until that is known."""

    @contextlib.contextmanager
    def watching(self, network: ModelTree, data: Nest) -> Iterator[None]:
        if self.are_custom is not None:
            yield
            return
        calls: list[Call] = []

        def listener(call: Call) -> Nest:
            calls.append(call)
            return call.proceed()

        with model_calls(outermost(listener)):
            yield
        inside = {id(node.module) for node in network.nodes()}
        calls = [call for call in calls if id(call.owner) in inside and call.owner.weights]
        only_model = bool(calls) and all(call.owner is network.models[""] for call in calls)
        x = data[0] if isinstance(data, tuple) and data else data
        self.are_custom = not (only_model and _ids(calls[0].argument(0, "inputs")) == _ids(x))


def _ids(inputs: Nest) -> list[int]:
    return [id(leaf) for leaf in primitives().nest.flatten(inputs)]
