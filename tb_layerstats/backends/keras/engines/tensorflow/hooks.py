"""What is added to the traces of Keras's train and test steps."""

import operator
from collections.abc import Callable

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import replicas
from tb_layerstats.backends.keras.engines.tensorflow.step_function import Hook
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.fit.validation import PART, ScoreWatcher
from tb_layerstats.backends.keras.model.intercept import optimizer_updates
from tb_layerstats.backends.keras.model.step_inputs import StepInputs
from tb_layerstats.backends.keras.primitives.base import Nest
from tb_layerstats.backends.keras.primitives.tensorflow import SCOPE
from tb_layerstats.backends.keras.tap.step_loss import StepLoss
from tb_layerstats.core import tracing
from tb_layerstats.core.tap import Mode


class TrainHook(Hook):
    """Shows the tap every optimizer update of the step."""

    def __init__(self, tap: GraphTap) -> None:
        self.tap, self.step_inputs = tap, StepInputs(tap.network.models[""])

    def step(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        inputs = self.step_inputs.watching(self.tap.network, data)
        with inputs, self.tap.watching(), optimizer_updates(self.tap.observe):
            return self._traced(step, data)

    def light_step(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        with optimizer_updates(self.tap.trace):
            return self._traced(step, data)

    def _traced(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        tap, steps = self.tap, self.tap.steps
        if steps is None or replicas.are_hidden():
            return step(data)
        loss, found, is_spread = StepLoss(), None, tf.distribute.has_strategy()
        with loss.listening():
            logs = step(data)

        def merged(found: Nest) -> None:
            with tap.faults.guard(tracing.PART), tf.name_scope(SCOPE):
                if is_spread and found:
                    found = operator.truediv(*replicas.summed(list(found)))
                steps.end_step(found, weights)

        with tap.faults.guard("following the loss"), tf.name_scope(SCOPE):
            found = loss.weighted(logs) if is_spread else loss.mean(logs)
        weights = [] if steps.has_clock else tap.network.weights()
        if steps.has_clock or weights:
            replicas.across_replicas(merged, found)
        return logs

    def prefers_light_step(self, model: keras.Model) -> bool:
        # XLA reads a branch's condition back from the accelerator, which makes the host wait.
        costs = bool(model.jit_compile) or self.tap.has_no_room
        return costs and self.tap.mode == Mode.CLOSED and not self.tap.check_numerics


class TestHook(ScoreWatcher, Hook):
    """Returns the validation pass's scores and targets beside its logs."""

    def step(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        logs, tensors = self.watch(lambda: step(data), data)
        if tensors and isinstance(logs, dict):
            with self.faults.guard(PART), tf.name_scope(SCOPE):
                return {**logs, SCOPE: replicas.across_replicas(_joined, tensors)}
        return logs

    def finish(self, logs: Nest) -> Nest:
        self.add(logs.pop(SCOPE, ()) if isinstance(logs, dict) else ())
        return logs


def _joined(tensors: Nest) -> Nest:
    """One tensor for all replicas, so that Keras does not average them as it does the logs."""
    if not tf.distribute.has_strategy():
        return tensors
    return tf.nest.map_structure(lambda value: tf.concat(replicas.local_parts(value), 0), tensors)
