"""A model's train or test function, traced with a hook around each step.

It stays on the model after `fit()`, with the hook idle, just as Keras's own would have: the trace
holds the state of seeded `tf.random` ops, which a later `fit()` must carry on from.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.fit.functions import NotReplaceable, make_function, refuse_foreign
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.patch import Attribute


class Hook:
    signature: Hashable = None
    """Hooks with equal signatures trace alike."""

    def step(self, step: Callable[[Any], Any], data: Any) -> Any:
        raise NotImplementedError

    def light_step(self, step: Callable[[Any], Any], data: Any) -> Any:
        """Stands in for `step` while that is in the way."""
        return step(data)

    def finish(self, logs: Any) -> Any:
        """Takes out of a call's result whatever `step` put in."""
        return logs

    def is_in_the_way(self, model: Any) -> bool:
        """Whether it has little to do, and `light_step` had better run in place of `step`."""
        return False


class StepFunction:
    def __init__(self, model: Any, kind: str, hook: Hook) -> None:
        self.hook = hook
        self._model, self._kind = model, kind
        own = getattr(model, f"{kind}_step")
        self._step, self._light_step = _hooked(own, hook.step), _hooked(own, hook.light_step)
        self.function = make_function(model, kind, self._step)
        self._light = make_function(model, kind, self._light_step)
        self._alike: bool | None = None

    @classmethod
    def install(cls, model: Any, kind: str, hook: Hook) -> "StepFunction":
        """Gives `model` a function with this hook, or keeps the one with an equal hook."""
        present = getattr(model, f"{kind}_function")
        if isinstance(present, cls) and present.hook.signature == hook.signature:
            return present
        inner = cls.unwrap(present)
        if inner is not None:
            refuse_foreign(model, kind, inner)
        if obstacle := traces.obstacle_to_retracing(
            inner, lambda: make_function(model, kind, None)
        ):
            raise NotReplaceable(f"it has run before without this observer, and {obstacle}")
        function = vars(model)[f"{kind}_function"] = cls(model, kind, hook)
        return function

    @staticmethod
    def unwrap(function: Any) -> Any:
        """The function as Keras made it."""
        return function.function if isinstance(function, StepFunction) else function

    def __call__(self, iterator: Any) -> Any:
        # Some Keras releases look the step up when they trace, not when they make the function.
        if self.hook.is_in_the_way(self._model):
            with Attribute(self._model, f"{self._kind}_step", self._light_step):
                if self._traces_are_alike():
                    return self._light(iterator)
        with Attribute(self._model, f"{self._kind}_step", self._step):
            return self.hook.finish(self.function(iterator))

    def _traces_are_alike(self) -> bool:
        """Whether it is known that the light function trains as the hooked one does."""
        if self._alike is None and traces.traces(self.function):
            self._alike = False
            with contextlib.suppress(Exception), primitives().own_random_streams():
                self._alike = not traces.obstacle_to_retracing(self.function, lambda: self._light)
        return bool(self._alike)


def _hooked(step: Callable[[Any], Any], around: Callable[..., Any]) -> Callable[[Any], Any]:
    def hooked(data: Any) -> Any:
        return around(step, data)

    return hooked
