"""Keras on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.engines.tensorflow import replicas
from tb_layerstats.backends.keras.engines.tensorflow.fit import GraphFit
from tb_layerstats.backends.keras.engines.tensorflow.loop import RecorderTap
from tb_layerstats.backends.keras.engines.tensorflow.ops import TensorFlowOps
from tb_layerstats.backends.keras.engines.tensorflow.probe import CallProbe
from tb_layerstats.backends.keras.engines.tensorflow.stateless import (
    StatelessFunction,
    as_tensors,
    input_spec,
)
from tb_layerstats.backends.keras.engines.tensorflow.step_probe import StepProbe
from tb_layerstats.backends.keras.engines.tensorflow.steps import GraphSteps
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.walk import KerasWeight


class TensorFlowEngine(Engine):
    nest = tf.nest
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)
    ops = TensorFlowOps()
    fit_adapter = GraphFit
    call_probe, step_probe = CallProbe, StepProbe

    def is_dense(self, value: object) -> bool:
        return isinstance(value, tf.Tensor)

    def is_float(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor | tf.RaggedTensor) and value.dtype.is_floating

    def scope(self) -> object:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def is_chief(self, weights: Sequence[KerasWeight]) -> bool:
        return replicas.is_chief(weights)

    def is_traced(self, model: Any) -> bool:
        return not (model.run_eagerly or tf.config.functions_run_eagerly())

    def obstacle(self) -> str:
        return ""

    def as_tensors(self, inputs: Any) -> Any:
        return as_tensors(inputs)

    def stateless(
        self,
        body: Callable[[Any, Any], Any],
        model: Any,
        weights: Sequence[KerasWeight],
        batches: Sequence[Any],
        size: int | None,
    ) -> StatelessFunction:
        """A model that runs only eagerly gets no trace. Other errors recur with the first call."""
        try:
            return StatelessFunction(body, weights, input_spec(batches, size))
        except Exception:
            return StatelessFunction(body, weights, None)

    def loop_tap(self, network: KerasNetwork, check_numerics: bool, trace: bool) -> RecorderTap:
        steps = GraphSteps(1, counts_itself=False) if trace else None
        return RecorderTap(network, check_numerics, steps)


ENGINE = TensorFlowEngine()
