"""One `fit()` on JAX, where the train and test functions gain a form that shows us more."""

from typing import Any

from tb_layerstats.backends.keras.engines.jax.driver import JaxDriver
from tb_layerstats.backends.keras.engines.jax.hooks import TestHook, TrainHook
from tb_layerstats.backends.keras.engines.jax.step_function import OUTDATED, Execution, StepFunction
from tb_layerstats.backends.keras.engines.jax.tap import JaxTap
from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.fit.functions import NotReplaceable, refusal
from tb_layerstats.backends.keras.primitives.choice import primitives


class JaxFit(FitAdapter):
    def validate(self, function: Any, *arguments: Any) -> Any:
        (state, iterator), scores, steps = arguments, self._scores, self.model.steps_per_execution
        # Single steps keep to one form in all epochs, which saves compiling the other.
        if not (scores and isinstance(function, StepFunction) and (scores.curves or steps == 1)):
            return function(state, iterator)
        execution = Execution.pull(iterator, steps)
        if not function.suits(state, execution):
            self._faults.warn(refusal("validation's precision-recall is left out", OUTDATED))
            self._scores = None
            return function.withdraw()(state, execution.iterator())
        for batch in execution.batches():
            logs, state, tensors, _ = function.see(state, batch)
            scores.add(tensors)
        return logs, state

    def _showing_batches(self, function: Any, *arguments: Any) -> tuple:
        state, iterator = arguments
        return state, map(self._count_validation, iterator)

    def _install_tap(self) -> JaxTap:
        options = self._instrument.options
        tap = JaxTap(self._network, options.check_numerics, options.trace)
        hook = TrainHook(tap, (options.selection, options.check_numerics, options.trace))
        installed = self._install("train", hook, "gradient statistics")
        tap.steps = tap.steps if installed else None
        self._network.feeding = installed and installed.feeding
        self._tap: JaxTap = installed.tap if installed else tap
        self._tap.optimizer, self._tap.is_blind = self._optimizer, not installed
        return self._tap

    def _make_driver(self) -> JaxDriver:
        return JaxDriver(self.model, self.training, self._tap, self._on_first_batch)

    def _watch_validation(self) -> TestHook | None:
        options = self._instrument.options
        hook = TestHook(
            self._network, options.task, self._faults, (options.selection, options.task)
        )
        return self._install("test", hook, "validation's precision-recall")

    def _install(self, kind: str, hook: Any, what: str) -> Any:
        """The hook that the model's function has afterwards, if any."""
        if getattr(self.model, f"{kind}_function", None) is None or primitives().obstacle():
            return None
        with self._faults.guard(f"preparing {what}", "They are left out"):
            try:
                return StepFunction.install(self.model, kind, hook).hook
            except NotReplaceable as reason:
                self._faults.warn(refusal(f"{what} are left out", reason))
        return None
