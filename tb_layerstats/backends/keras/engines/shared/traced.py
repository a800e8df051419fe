"""Replaces a traced train or test function by one that Keras makes around a step of ours."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import keras

from tb_layerstats.backends.keras.fit.adapter import FitAdapter
from tb_layerstats.backends.keras.fit.validation import ScoreWatcher
from tb_layerstats.backends.keras.model.step_inputs import StepInputs
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.patch import Attribute

_Hook = TypeVar("_Hook")


class NotReplaceable(Exception):
    """The model's present function has to stay."""


class TracedFit(FitAdapter):
    """The new functions stay on the model, so a later `fit()` with equal settings reuses them."""

    _function: type
    _train_hook: type
    _test_hook: type[ScoreWatcher]
    _new_tap: type

    def _install_tap(self) -> Any:
        options = self._instrument.options
        tap = self._new_tap(self._network, options)
        settings = options.check_numerics, options.trace
        hook = self._install("train", self._train_hook(tap), settings, "gradient statistics")
        if hook:
            tap = hook.tap  # It may be that of an earlier `fit()`.
        tap.budget.is_exempt = bool(options.statistics)
        tap.steps, tap.is_disabled = hook and tap.steps, not hook
        self._network.step_inputs = hook.step_inputs if hook else StepInputs()
        return tap

    def _watch_validation(self) -> ScoreWatcher | None:
        task = self._instrument.options.task
        hook = self._test_hook(self._network, task, self._faults)
        return self._install("test", hook, task, "validation's precision-recall")

    def _install(self, kind: str, hook: _Hook, settings: object, what: str) -> _Hook | None:
        """Returns the hook that the model's function has afterwards, if any."""
        present: Any = getattr(self.model, f"{kind}_function", None)
        if present is None or primitives().obstacle():  # A loop may call the callback by hand.
            return None
        settings = settings, self._instrument.options.selection, self._other_settings(present)
        earlier = getattr(present, "hook", None) if type(present) is self._function else None
        if earlier and present.settings == settings:
            return earlier
        guard = self._faults.guard(f"preparing {what}", "They are left out")
        with guard, primitives().own_random_streams():
            try:
                code = getattr(make_function(self.model, kind, None), "__code__", None)
                if not earlier and getattr(present, "__code__", None) is not code:
                    raise NotReplaceable(f"its {kind}_function has been replaced by other code")
                function = self._function(self.model, kind, hook, present)
            except NotReplaceable as reason:
                loss = "keep the earlier fit's settings" if earlier else "are left out"
                self._faults.warn(refusal(f"{what} {loss}", reason))
                return earlier
            function.settings, vars(self.model)[f"{kind}_function"] = settings, function
            return hook
        return None

    def _other_settings(self, present: Callable[..., Nest]) -> object:
        """Whatever else must be as it was for the `present` function to be reused."""
        return None


def make_function(
    model: keras.Model, kind: str, step: Callable[..., Nest] | None
) -> Callable[..., Nest]:
    """A new function from Keras; the model keeps its present one."""
    name = f"{kind}_function"
    patch = Attribute(model, f"{kind}_step", step) if step else contextlib.nullcontext()
    with Attribute(model, name, None), patch:
        getattr(model, f"make_{name}")()
        return getattr(model, name)


def refusal(loss: str, reason: object) -> str:
    return (
        f"{loss}, as observing this model could change its training: {reason}. "
        "Call model.compile() again before fit() to have them."
    )
