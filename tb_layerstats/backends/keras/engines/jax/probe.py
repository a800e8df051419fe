"""The probe and its gradients on JAX, compiled if training is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from tb_layerstats.backends.keras.engines.jax import traces
from tb_layerstats.backends.keras.engines.jax.stateless import (
    Arrays,
    StatelessFunction,
    variables_of,
)
from tb_layerstats.backends.keras.engines.shared.probe import OpsBackward, OpsProbe
from tb_layerstats.backends.keras.model.arrays import reducible
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.keras.probe.chunked import Run, Way
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer


class JaxBackward(OpsBackward):
    _function: StatelessFunction | None = None
    _zeros: list[bool] | None = None

    @contextlib.contextmanager
    def _using(self) -> Iterator[Callable[[Batch], list[Any]]]:
        is_compiled = primitives().is_traced(self._model)
        function = self._function = self._function or StatelessFunction(
            self._gradients, variables_of(self._network), is_compiled
        )
        arrays = function.arrays()

        def gradients(batch: Batch) -> list[Any]:
            found = function(tuple(batch), arrays)
            if self._zeros is None and is_compiled:
                self._zeros = traces.constant_zeros(function.trace(tuple(batch), arrays))
            return [None if self._zeros and self._zeros[at] else g for at, g in enumerate(found)]

        yield gradients

    def _gradients(self, batch: tuple, arrays: Arrays) -> list[Any]:
        keys, function = [weight.key for weight in self.trainable], self._function
        assert function

        def loss(trainable: list[Any]) -> Any:
            with function.scope(arrays | dict(zip(keys, trainable, strict=True))):
                return self._loss(Batch(*batch))

        return list(jax.grad(loss)([arrays[key] for key in keys]))


class JaxProbe(OpsProbe):
    """Implements `core.protocols.Probe`. Raises, when made, if the model cannot run."""

    _backward = JaxBackward

    def _ways(self) -> list[Way]:
        eager = [Way(size, "eager") for size in self._sizes()]
        is_traced = primitives().is_traced(self._nodes[0].module)
        return [way._replace(engine="xla") for way in eager if is_traced] + eager

    def _try(self, way: Way) -> None:
        function = StatelessFunction(self._outputs, self._variables(), way.engine == "xla")
        self._function, chunk = function, self._first_chunk(2)
        arguments = (self._inputs(chunk), np.int32(0)), function.arrays()
        # A trace shows the sizes, and takes far less time than compiling.
        _, values = (
            function.trace(*arguments).out_info if way.engine == "xla" else function(*arguments)
        )
        self.example_bytes = [
            int(np.prod(value.shape)) * value.dtype.itemsize // chunk.size for value in values
        ]
        self._example_values = self._chunk_values // chunk.size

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

    def _call(self, arrays: Arrays, chunk: Batch, index: int, consume: Consumer) -> list[Any]:
        scores, values = self._function((self._inputs(chunk), np.int32(index)), arrays)
        for output, value in zip(self._handed, values, strict=True):
            consume(output, reducible(value), chunk.size)
        return list(scores)

    def _variables(self) -> list[Any]:
        return variables_of(self._network)

    def _outputs(self, inputs: Any, _arrays: Arrays) -> tuple[Any, list[Any]]:
        handed: dict[Output, Any] = {}
        scores = self._forward(inputs[0], inputs[1], handed.__setitem__)
        self._handed = list(handed)
        return scores, list(handed.values())
