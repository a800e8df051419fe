"""A probe for models whose `train_step` feeds inner models with inputs of its own making.

It runs that `train_step` itself on the probe's examples, and drops the state that comes out.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np

from tb_layerstats.backends.keras import intercept
from tb_layerstats.backends.keras.calls import LayerCalls
from tb_layerstats.backends.keras.engines.jax.probe import JaxProbe
from tb_layerstats.backends.keras.engines.jax.stateless import Arrays
from tb_layerstats.backends.keras.examples import Batch, TensorExamples
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.probe import BATCH_SIZE, Way, kept_attributes, kept_weights
from tb_layerstats.backends.keras.walk import KerasNode
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.task.study import Scored


class StepProbe(JaxProbe):
    """`plain` calls the model as `predict` does, if it can be, and gives precision-recall."""

    def __init__(
        self,
        network: KerasNetwork,
        root: KerasNode,
        examples: TensorExamples,
        options: Options,
        plain: JaxProbe | None,
    ) -> None:
        self._arrived: dict[int, np.ndarray] = {}
        super().__init__(network, root, examples, options)
        self._plain = plain if plain and plain.heads else None
        self.heads = plain.heads if plain else []

    def run(
        self, consume: Consumer, values: WeightValues | None = None, all_scores: bool = False
    ) -> Iterator[list[Scored]]:
        for _ in super().run(consume, values):
            pass
        if self._plain:
            yield from self._plain.run(lambda *_: None, values, all_scores)

    def _ways(self) -> list[Way]:
        """Run eagerly, the step's Python would have its effects at each measurement."""
        return [way for way in super()._ways() if way.engine != "eager"]

    def _try(self, way: Way) -> None:
        super()._try(way)
        size = self._first_chunk(2).size
        self.example_bytes = [each // size for each in self._bytes]

    def _chunk_size(self) -> int:
        return self._training_size() or BATCH_SIZE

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

    def _inputs(self, batch: Batch) -> Any:
        return self.examples.packed(batch)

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

    def _pass(self, x: Any, log: LayerCalls, listener: intercept.Listener) -> list[Any]:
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
            model.train_step(tuple([each.value for each in part] for part in self._state()), x)
        ends = [result for layer, result in results if isinstance(layer, keras.Model)]
        log.mark_results(keras.tree.flatten([*ends, *(result for _, result in results[-1:])]))
        return []


def _no_update(_optimizer: Any, args: tuple, kwargs: dict, _call: Callable[[], Any]) -> Any:
    own, _, weights = intercept.stateless_arguments(args, kwargs)
    return list(weights), list(own)
