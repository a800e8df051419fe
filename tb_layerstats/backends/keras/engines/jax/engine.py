"""What Keras does differently on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import keras

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.engines.jax.fit import JaxFit
from tb_layerstats.backends.keras.engines.jax.ops import JaxOps
from tb_layerstats.backends.keras.engines.jax.probe import JaxProbe
from tb_layerstats.backends.keras.engines.jax.stateless import StatelessFunction
from tb_layerstats.backends.keras.engines.jax.step_probe import StepProbe
from tb_layerstats.backends.keras.walk import KerasWeight

_CORE: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core


class JaxEngine(Engine):
    ops = JaxOps()
    fit_adapter = JaxFit
    call_probe, step_probe = JaxProbe, StepProbe

    def scope(self) -> object:
        return _CORE.get_opaque_trace_state(convention="nnx")

    def is_traced(self, model: Any) -> bool:
        return bool(
            getattr(model, "jit_compile", True) and not getattr(model, "run_eagerly", False)
        )

    def process(self) -> int:
        return int(jax.process_index())

    def obstacle(self) -> str:
        if jax.__version_info__ < (0, 4, 38):
            return "they need JAX 0.4.38 or newer"
        if jax.process_count() > 1:
            return "all of JAX's processes must run the same programs, and only the first measures"
        if getattr(keras.config, "is_nnx_enabled", bool)():
            return "they cannot be reached under KERAS_NNX_ENABLED"
        return ""

    def stateless(
        self,
        body: Callable[[Any, Any], Any],
        model: Any,
        weights: Sequence[KerasWeight],
        batches: Sequence[Any],
        size: int | None,
    ) -> StatelessFunction:
        variables = [*model.variables, *(weight.variable for weight in weights)]
        return StatelessFunction(body, variables, self.is_traced(model))


ENGINE = JaxEngine()
