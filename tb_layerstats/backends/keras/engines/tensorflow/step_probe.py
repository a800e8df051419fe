"""Runs a model's own `train_step` on TensorFlow, in a stateless scope and with no update."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.engines.tensorflow.intercept import gradient_calls, watch_calls
from tb_layerstats.backends.keras.engines.tensorflow.probe import CallProbe
from tb_layerstats.backends.keras.model import intercept
from tb_layerstats.backends.keras.model.intercept import Listener
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.chunked import (
    kept_attributes,
    kept_weights,
)
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe


class StepProbe(TrainStepProbe, CallProbe):
    def _train_step(
        self, data: object, log: LayerCalls, listener: Listener
    ) -> list[tuple[keras.Layer, object]]:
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
            model.train_step(data)
        if effect := traces.lasting_effect(tf.compat.v1.get_default_graph()):
            raise ValueError(f"its train_step has effects that cannot be undone ({effect})")
        return results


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
