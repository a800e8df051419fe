"""A probe for models whose `train_step` feeds inner models with inputs of its own making.

It runs that `train_step` itself on the probe's examples, in a stateless scope and with no update.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tb_layerstats.backends.keras import intercept
from tb_layerstats.backends.keras.calls import LayerCalls
from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.engines.tensorflow.intercept import gradient_calls, watch_calls
from tb_layerstats.backends.keras.engines.tensorflow.probe import CallProbe
from tb_layerstats.backends.keras.examples import Batch, TensorExamples
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.probe import BATCH_SIZE, Way, kept_attributes, kept_weights
from tb_layerstats.backends.keras.walk import KerasNode
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.task.study import Scored


class StepProbe(CallProbe):
    """`plain` calls the model as `predict` does, if it can be, and gives precision-recall."""

    def __init__(
        self,
        network: KerasNetwork,
        root: KerasNode,
        examples: TensorExamples,
        options: Options,
        plain: CallProbe | None,
    ) -> None:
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

    def _chunk_size(self) -> int:
        return self._training_size() or BATCH_SIZE

    def _inputs(self, batch: Batch) -> Any:
        return self.examples.packed(batch)

    def _pass(self, x: Any, log: LayerCalls, listener: intercept.Listener) -> list[Any]:
        model, results = self.root.module, []

        def outermost(layer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
            # The layer is observed in inference mode, but passes on what it does in training.
            twice = kwargs.get("training") is True and bool(layer.weights)
            with intercept.layer_calls(listener):
                result = layer(*args, **kwargs | ({"training": False} if twice else {}))
            if layer.weights:
                results.append((layer, result))
            with kept_weights(layer):
                return call() if twice else result

        with (
            kept_attributes(model),
            intercept.outermost_layer_calls(outermost),
            intercept.apply_calls(lambda *_: None),
            gradient_calls(_zeros_for_variables),
            watch_calls(_ignore_variables),
        ):
            model.train_step(x)
        if effect := traces.lasting_effect(tf.compat.v1.get_default_graph()):
            raise ValueError(f"its train_step has effects that cannot be undone ({effect})")
        ends = [result for layer, result in results if isinstance(layer, keras.Model)]
        log.mark_results(keras.tree.flatten([*ends, *(result for _, result in results[-1:])]))
        return []


def _zeros_for_variables(_tape: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
    """A gradient penalty still gets its gradients, which are those of inputs."""
    sources = args[1] if args[1:] else kwargs["sources"]
    if not _has_variables(sources):
        return call()
    return tf.nest.map_structure(lambda each: tf.zeros(each.shape, each.dtype), sources)


def _ignore_variables(_tape: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
    return None if _has_variables((args, kwargs)) else call()


def _has_variables(structure: Any) -> bool:
    return any(isinstance(each, keras.Variable) for each in tf.nest.flatten(structure))
