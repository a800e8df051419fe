"""Runs a model's own `train_step` on JAX, and drops the state that comes out."""

import functools

import jax
import keras
import numpy as np

from tb_layerstats.backends.keras.engines.jax.probe import JaxProbe
from tb_layerstats.backends.keras.engines.jax.stateless import Arrays
from tb_layerstats.backends.keras.model import intercept
from tb_layerstats.backends.keras.model.intercept import Call
from tb_layerstats.backends.keras.primitives.base import Nest
from tb_layerstats.backends.keras.probe.chunked import Scores
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe
from tb_layerstats.core.calls import Output
from tb_layerstats.core.protocols import Consumer


class StepProbe(TrainStepProbe, JaxProbe):
    _calls_layers_in_a_trace = True  # It is the trace of `jax.grad`, which only a callback leaves.

    @functools.cached_property
    def _arrived(self) -> dict[Output, np.ndarray]:
        return {}

    def _variables(self) -> list[keras.Variable]:
        state = (variable for part in self._state() for variable in part)
        return list({id(each): each for each in (*super()._variables(), *state)}.values())

    def _state(self) -> tuple[list[keras.Variable], ...]:
        model = self.root.module
        own = model.optimizer.variables if model.optimizer else []
        weights = model.trainable_variables, model.non_trainable_variables
        return *weights, own, model.metrics_variables

    def _call(self, arrays: Arrays, chunk: Batch, index: int, consume: Consumer) -> list[Scores]:
        self._function((self._inputs(chunk), np.int32(index)), arrays)
        jax.effects_barrier()
        for output in self._handed:
            consume(output, self._arrived.pop(output), chunk.size)
        return []

    def _returned(self, output: Output, tensor: jax.Array) -> None:
        jax.debug.callback(lambda value: self._arrived.update({output: np.array(value)}), tensor)

    def _train_step(self, data: Nest) -> None:
        state = tuple([each.value for each in part] for part in self._state())
        with intercept.stateless_apply_calls(_no_update):
            self.root.module.train_step(state, data)


def _no_update(call: Call) -> tuple[list[jax.Array], list[jax.Array]]:
    own, _, weights = intercept.stateless_arguments(call)
    return list(weights), list(own)
