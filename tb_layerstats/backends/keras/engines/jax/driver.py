"""Stands in for JAX's train function, which is given the model's state and returns the next.

During `fit()` the state lives outside the variables, so it is loaded into them before a
measurement.
"""

import functools
from collections.abc import Callable, Iterable
from typing import cast

import jax

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.engines.jax import traces
from tb_layerstats.backends.keras.engines.jax.step_function import (
    OUTDATED,
    Execution,
    State,
    StepFunction,
)
from tb_layerstats.backends.keras.engines.jax.tap import JaxTap
from tb_layerstats.backends.keras.engines.shared.driver import BatchDriver
from tb_layerstats.backends.keras.engines.shared.traced import refusal
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.core.measurement import Logs
from tb_layerstats.core.windows import PART


class JaxDriver(BatchDriver):
    _tap: JaxTap
    _state: State = ()
    _has_read_trace = False

    def run_uneventful(self, function: Callable, *arguments: Nest) -> Nest:
        self._state, iterator = arguments
        logs = self._steps(cast(StepFunction, function), Execution.of(next(iterator)))
        self.uneventful -= 1
        self._training.on_steps_end(1, logs)
        return logs, self._state

    def _run(self, function: Callable, *arguments: Nest) -> Nest:
        state, iterator = arguments
        self._keep((None, state))
        execution = Execution.pull(iterator, self._model.steps_per_execution)
        if isinstance(function, StepFunction) and not function.trains_alike(state, execution):
            self._tap.note(refusal("gradient statistics are left out", OUTDATED))
            self._tap.disable()
            function = function.withdraw()
        if not isinstance(function, StepFunction):
            self._prepare()
            if self._wants_batches() and not primitives().obstacle():
                self._sample_batches(execution.batches())
            logs = self._keep(function(state, execution.iterator()))
            self._training.on_steps_end(execution.size, logs)
            return logs, self._state

        def run_one(batch: Nest) -> Logs:
            if self._tap.is_listening:
                return self._detailed_step(function, batch)
            return self._steps(function, Execution.of(batch))

        run_all = functools.partial(self._steps, function, execution)
        return self._execute(execution.size, execution.batches(), run_all, run_one), self._state

    def _steps(self, function: StepFunction, execution: Execution) -> Logs:
        logs, state, all_rows = function.run(self._state, execution)
        for rows in all_rows:
            self._tap.note_steps(rows)
        return self._keep((logs, state))

    def _detailed_step(self, function: StepFunction, batch: Nest) -> Logs:
        """If our form of a compiled step fails, as for want of memory, the plain one stands in."""
        is_traced = primitives().is_traced(self._model)
        if is_traced and not self._has_read_trace:
            self._read_trace(function.trace(self._state, batch))
        try:
            request = self._tap.request(self._state)
            logs, state, updates, rows = function.run_in_detail(self._state, batch, request)
        except Exception as error:
            if not is_traced or any(array.is_deleted() for array in jax.tree.leaves(self._state)):
                raise
            self._training.faults.report(PART, error, "They are left out")
        else:
            self._keep((logs, state))
            self._tap.note_steps(rows)
            self._tap.take_kept(updates)
            return logs
        self._tap.disable()
        return self._steps(function, Execution.of(batch))

    def _keep(self, result: tuple[Logs, State]) -> Logs:
        logs, self._state = result
        private.store_state(self._model, self._state)
        return logs

    def synchronise(self, logs: Logs) -> Logs:
        if self._state:  # It is empty in a loop that calls the callback's hooks by hand.
            private.load_state(self._model)
        return super().synchronise(logs)

    def _sample_batches(self, batches: Iterable[Nest]) -> None:
        if not self._training.batch_size:
            private.load_state(self._model)  # The first batch may bring the making of the probe.
        super()._sample_batches(batches)

    def _read_trace(self, traced: jax.stages.Traced) -> None:
        """Finds the variables on which the loss does not depend."""
        self._has_read_trace = True
        with self._training.faults.guard(PART):
            _, updates, _ = traces.constant_zeros(traced)
            zeros = [(key, zero) for each in updates for [key], zero in each.gradients.items()]
            reached = {key for key, is_zero in zeros if not is_zero}
            self._tap.unreached |= {key for key, _ in zeros} - reached
