"""Keras on TensorFlow."""

from collections.abc import Sequence

import keras

from tb_layerstats.backends.keras.engine import Body, Engine, Weights
from tb_layerstats.backends.keras.engines.tensorflow import replicas
from tb_layerstats.backends.keras.engines.tensorflow.loop import RecorderTap
from tb_layerstats.backends.keras.engines.tensorflow.probe import CallProbe
from tb_layerstats.backends.keras.engines.tensorflow.stateless import StatelessFunction, input_spec
from tb_layerstats.backends.keras.engines.tensorflow.step_probe import StepProbe
from tb_layerstats.backends.keras.engines.tensorflow.steps import GraphSteps
from tb_layerstats.backends.keras.model.walk import ModelTree


class TensorFlowEngine(Engine):
    call_probe, step_probe = CallProbe, StepProbe

    def is_chief(self, weights: Weights) -> bool:
        return replicas.is_chief(weights)

    def stateless(
        self,
        body: Body,
        model: keras.Model,
        weights: Weights,
        batches: Sequence[object],
        size: int | None,
    ) -> StatelessFunction:
        """A model that runs only eagerly gets no trace. Other errors recur with the first call."""
        try:
            return StatelessFunction(body, weights, input_spec(batches, size))
        except Exception:
            return StatelessFunction(body, weights, None)

    def loop_tap(self, network: ModelTree, check_numerics: bool, trace: bool) -> RecorderTap:
        steps = GraphSteps(1, counts_itself=False) if trace else None
        return RecorderTap(network, check_numerics, steps)
