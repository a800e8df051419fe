"""The probe and its gradients on JAX, compiled if training is."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import keras
import numpy as np

from tb_layerstats.backends.keras.engines.jax import traces
from tb_layerstats.backends.keras.engines.jax.stateless import (
    Arrays,
    StatelessFunction,
    variables_of,
)
from tb_layerstats.backends.keras.model import intercept
from tb_layerstats.backends.keras.model.arrays import reducible
from tb_layerstats.backends.keras.model.intercept import Call
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.private import temporary_loss
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe, Run, Scores, Way
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer


class JaxBackward(KerasBackward):
    _function: StatelessFunction | None = None
    _zeros: list[bool] | None = None

    @contextlib.contextmanager
    def _using(self) -> Iterator[Callable[[Batch], list[jax.Array]]]:
        is_compiled = primitives().is_traced(self._model)
        function = self._function = self._function or StatelessFunction(
            self._gradients, self._model, variables_of(self._network), is_compiled
        )
        arrays = function.arrays()

        def gradients(batch: Batch) -> list[jax.Array]:
            found = function(tuple(batch), arrays)
            if self._zeros is None and is_compiled:
                self._zeros = traces.constant_zeros(function.trace(tuple(batch), arrays))
            return [None if self._zeros and self._zeros[at] else g for at, g in enumerate(found)]

        yield gradients

    def _gradients(self, batch: tuple, arrays: Arrays) -> list[jax.Array]:
        keys, function = [weight.key for weight in self.trainable], self._function
        assert function

        def loss(trainable: list[jax.Array]) -> jax.Array:
            values = arrays | dict(zip(keys, trainable, strict=True))
            with function.scope(values), temporary_loss(self._model):
                return self._loss(Batch(*batch))

        return list(jax.grad(loss)([arrays[key] for key in keys]))


class JaxProbe(ChunkedProbe):
    _backward = JaxBackward

    def _ways(self) -> list[Way]:
        eager = super()._ways()
        is_traced = primitives().is_traced(self._nodes[0].module)
        return [way._replace(engine="xla") for way in eager if is_traced] + eager

    def _try(self, consume: Consumer, most: int = 2) -> int:
        is_compiled, chunk = self._way.engine == "xla", self._first_chunk(most)
        function = self._function = StatelessFunction(
            self._outputs, self.root.module, self._variables(), is_compiled
        )
        # A trace shows the sizes, and takes far less time than compiling.
        run = function.trace if is_compiled else function
        run((self._inputs(chunk), np.int32(0)), function.arrays())
        for output, spec in self._handed.items():
            consume(output, spec, chunk.size)
        return chunk.size

    def _chunk_size(self) -> int:
        """Where it can, it leaves no remainder, for which the probe would be compiled again."""
        most = super()._chunk_size()
        if not self.example_bytes:  # The probe is still being tried.
            return most
        even = (size for size in range(most, most // 2, -1) if self._chosen.size % size == 0)
        return next(even, most)

    @contextlib.contextmanager
    def _using(self, values: WeightValues | None) -> Iterator[Run]:
        yield functools.partial(self._call, self._function.arrays(values))

    def _call(self, arrays: Arrays, chunk: Batch, index: int, consume: Consumer) -> list[Scores]:
        scores, values = self._function((self._inputs(chunk), np.int32(index)), arrays)
        for output, value in zip(self._handed, values, strict=True):
            consume(output, reducible(value), chunk.size)
        return list(scores)

    def _variables(self) -> list[keras.Variable]:
        return variables_of(self._network)

    def _outputs(self, inputs: Nest, _arrays: Arrays) -> tuple[list[Scores], list[jax.Array]]:
        self._handed: dict[Output, jax.ShapeDtypeStruct] = {}
        values = []

        def hand_over(output: Output, tensor: jax.Array) -> None:
            self._handed[output] = jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
            values.append(self._returned(output, tensor))

        return self._forward(inputs[0], inputs[1], hand_over), values

    def _returned(self, output: Output, tensor: jax.Array) -> jax.Array | None:
        return tensor


class StepProbe(TrainStepProbe, JaxProbe):
    """Runs the model's own `train_step`, and drops the state that comes out."""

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
