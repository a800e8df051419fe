"""Runs a model's own `train_step` on TensorFlow, in a stateless scope and with no update."""

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.engines.tensorflow.probe import CallProbe
from tb_layerstats.backends.keras.model.intercept import Call, Method
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe

_gradient_calls = Method("gradient", lambda: [tf.GradientTape]).listen
_watch_calls = Method("watch", lambda: [tf.GradientTape]).listen


class StepProbe(TrainStepProbe, CallProbe):
    def _train_step(self, data: Nest) -> None:
        with _gradient_calls(_zeros_for_variables), _watch_calls(_ignore_variables):
            self.root.module.train_step(data)
        if effect := traces.lasting_effect(tf.compat.v1.get_default_graph()):
            raise ValueError(f"its train_step has effects that cannot be undone ({effect})")


def _zeros_for_variables(call: Call) -> Nest:
    """A gradient penalty still gets its gradients, which are those of inputs."""
    sources = call.argument(1, "sources")
    if not _has_variables(sources):
        return call.proceed()
    return tf.nest.map_structure(lambda each: tf.zeros(each.shape, each.dtype), sources)


def _ignore_variables(call: Call) -> Nest:
    return None if _has_variables((call.args, call.kwargs)) else call.proceed()


def _has_variables(structure: Nest) -> bool:
    return any(isinstance(each, keras.Variable) for each in tf.nest.flatten(structure))
