"""What Keras does differently on JAX."""

from collections.abc import Sequence

import keras

from tb_layerstats.backends.keras.engine import Body, Engine, Weights
from tb_layerstats.backends.keras.engines.jax.probe import JaxProbe
from tb_layerstats.backends.keras.engines.jax.stateless import StatelessFunction
from tb_layerstats.backends.keras.engines.jax.step_probe import StepProbe
from tb_layerstats.backends.keras.primitives.choice import primitives


class JaxEngine(Engine):
    call_probe, step_probe = JaxProbe, StepProbe

    def stateless(
        self,
        body: Body,
        model: keras.Model,
        weights: Weights,
        batches: Sequence[object],
        size: int | None,
    ) -> StatelessFunction:
        variables = [*model.variables, *(weight.variable for weight in weights)]
        return StatelessFunction(body, variables, primitives().is_traced(model))
