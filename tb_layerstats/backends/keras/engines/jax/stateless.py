"""Runs a model so that nothing of it changes: not a weight, a seed or a recurrent state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
import keras

from tb_layerstats.backends.keras.engine import Body
from tb_layerstats.backends.keras.model.python_state import PythonState
from tb_layerstats.backends.keras.model.walk import ModelTree, Weights
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.core.model import WeightValues
from tb_layerstats.silence import without_warnings

Arrays = dict[int, jax.Array]
"""The values of variables, by the ids of those variables."""


class StatelessFunction:
    """Calls `body(inputs, arrays)`, in which the model's variables read as `arrays`."""

    def __init__(
        self, body: Body, model: object, variables: list[keras.Variable], is_compiled: bool
    ) -> None:
        self._body, self._variables, self._state = body, variables, PythonState([model])
        self._function: jax.stages.Wrapped = jax.jit(self._run) if is_compiled else self._run
        self._is_compiled = is_compiled

    def arrays(self, values: WeightValues | None = None) -> Arrays:
        """The present values, or `values` in their place."""
        arrays = {id(variable): variable.value for variable in self._variables}
        for key, value in (values or {}).items():
            sharding = arrays[key].sharding
            arrays[key] = jax.device_put(value, sharding if len(sharding.device_set) > 1 else None)
        return arrays

    @contextlib.contextmanager
    def using(self, values: WeightValues | None = None) -> Iterator[Callable[[Nest], Nest]]:
        arrays = self.arrays(values)
        yield lambda inputs: self(inputs, arrays)

    def __call__(self, inputs: Nest, arrays: Arrays) -> Nest:
        with keras.StatelessScope():  # It sets up what a trace has made, such as a loss's metrics.
            return self._function(
                inputs if self._is_compiled else primitives().as_tensors(inputs), arrays
            )

    def trace(self, inputs: Nest, arrays: Arrays) -> jax.stages.Traced:
        with keras.StatelessScope():
            return self._function.trace(inputs, arrays)

    def scope(self, arrays: Arrays) -> keras.StatelessScope:
        mapping = [(variable, arrays[id(variable)]) for variable in self._variables]
        return keras.StatelessScope(mapping, collect_losses=True, initialize_variables=False)

    def _run(self, inputs: Nest, arrays: Arrays) -> Nest:
        streams = primitives().own_random_streams()
        with streams, without_warnings(), self._state.set_aside(), self.scope(arrays):
            return self._body(inputs, arrays)


def stateless(
    body: Body, model: keras.Model, weights: Weights, batches: Sequence[Nest], size: int | None
) -> StatelessFunction:
    variables = [*model.variables, *(weight.variable for weight in weights)]
    return StatelessFunction(body, model, variables, primitives().is_traced(model))


def variables_of(network: ModelTree) -> list[keras.Variable]:
    """The weights, and also the state that layers keep beside them."""
    models = (model for model in network.models.values() if isinstance(model, keras.Layer))
    return list({id(v): v for model in models for v in model.variables}.values())
