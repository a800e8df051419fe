"""The tap of a `Recorder`, which checks what the user's loop gives it."""

import contextlib
import sys
from collections.abc import Callable

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.model.variables import is_variable
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.faults import Faults


class RecorderTap(GraphTap):
    """Implements `core.tap.LoopTap`."""

    observed = False
    _is_in_fit = False

    def begin(self, faults: Faults, on_sight: Callable[[bool], None]) -> None:
        super().begin(faults, on_sight)
        self.some_skip_steps = (
            True  # A loop may update its models in turns, until a window shows otherwise.
        )
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(self.watching(all_threads=True))

    @tf.autograph.experimental.do_not_convert
    def observe(self, gradients: Nest, variables: Nest, optimizer: keras.Optimizer) -> None:
        gradients, variables = tf.nest.flatten(gradients), tf.nest.flatten(variables)
        if len(gradients) != len(variables) or not all(map(is_variable, variables)):
            raise ValueError(
                "observe(gradients, variables) takes one gradient, or None, for each variable. "
                f"Received {len(gradients)} gradients and {len(variables)} values, of which "
                f"{sum(map(is_variable, variables))} are variables."
            )
        if variables and not any(self._weights_of(variables)):
            self.faults.warn(
                "observe() was given only variables that belong to none of the Recorder's models, "
                "and ignores them. Pass their model to Recorder too."
            )
        self.observed = True
        self.on_observe(sys._getframe(1), optimizer)
        super().observe(gradients, variables, optimizer)

    def refuse_tracing(self, method: str) -> None:
        if tf.inside_function():
            raise RuntimeError(
                f"{method}() cannot run inside tf.function, where it would run only once. "
                "Call it from the Python loop; only observe() belongs in the traced step."
            )

    def end(self) -> None:
        with self._listening:
            super().end()
