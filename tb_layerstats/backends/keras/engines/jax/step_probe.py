"""Runs a model's own `train_step` on JAX, and drops the state that comes out."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np

from tb_layerstats.backends.keras.engines.jax.probe import JaxProbe
from tb_layerstats.backends.keras.engines.jax.stateless import Arrays
from tb_layerstats.backends.keras.model import intercept
from tb_layerstats.backends.keras.model.intercept import Listener
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.chunked import (
    Way,
    kept_attributes,
    kept_weights,
)
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe
from tb_layerstats.core.calls import Output
from tb_layerstats.core.protocols import Consumer


class StepProbe(TrainStepProbe, JaxProbe):
    def _try(self, way: Way) -> None:
        self._arrived: dict[int, np.ndarray] = {}
        super()._try(way)
        size = self._first_chunk(2).size
        self.example_bytes = [each // size for each in self._bytes]

    def _variables(self) -> list[Any]:
        state = (variable for part in self._state() for variable in part)
        return list({id(each): each for each in (*super()._variables(), *state)}.values())

    def _state(self) -> tuple[list[Any], ...]:
        model = self.root.module
        own = model.optimizer.variables if model.optimizer else []
        return (
            model.trainable_variables,
            model.non_trainable_variables,
            own,
            model.metrics_variables,
        )

    def _call(self, arrays: Arrays, chunk: Batch, index: int, consume: Consumer) -> list[Any]:
        self._function((self._inputs(chunk), np.int32(index)), arrays)
        jax.effects_barrier()
        for place, output in enumerate(self._handed):
            consume(output, self._arrived.pop(place), chunk.size)
        return []

    def _outputs(self, inputs: Any, _arrays: Arrays) -> tuple[Any, list[Any]]:
        """The layers run inside `jax.grad`, out of which only a callback leads."""
        self._handed: list[Output] = []
        self._bytes: list[int] = []

        def hand_over(output: Output, tensor: Any) -> None:
            jax.debug.callback(functools.partial(self._receive, len(self._handed)), tensor)
            self._handed.append(output)
            self._bytes.append(tensor.size * tensor.dtype.itemsize)

        self._forward(inputs[0], inputs[1], hand_over)
        return [], []

    def _receive(self, place: int, value: Any) -> None:
        self._arrived[place] = np.array(value)

    def _train_step(
        self, data: object, log: LayerCalls, listener: Listener
    ) -> list[tuple[keras.Layer, object]]:
        model, results = self.root.module, []
        is_inside = False

        def observed(
            is_stateless: bool, layer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]
        ) -> Any:
            nonlocal is_inside
            if is_inside:
                return call()
            # The layer is observed in inference mode, but passes on what it does in training.
            resting = kwargs | ({"training": False} if kwargs.get("training") is True else {})
            is_inside = True
            try:
                log.descend()
                with kept_weights(layer), intercept.model_calls(listener):
                    result = (layer.stateless_call if is_stateless else layer)(*args, **resting)
                if layer.weights:
                    results.append((layer, result[0] if is_stateless else result))
                with kept_weights(layer):
                    return call()
            finally:
                is_inside = False

        with (
            kept_attributes(model),
            intercept.layer_calls(functools.partial(observed, False)),
            intercept.stateless_calls(functools.partial(observed, True)),
            intercept.apply_calls(lambda *_: None),
            intercept.stateless_apply_calls(_no_update),
        ):
            model.train_step(tuple([each.value for each in part] for part in self._state()), data)
        return results


def _no_update(_optimizer: Any, args: tuple, kwargs: dict, _call: Callable[[], Any]) -> Any:
    own, _, weights = intercept.stateless_arguments(args, kwargs)
    return list(weights), list(own)
