"""A model's train or test function, traced with a hook around each step.

It stays on the model after `fit()`, with the hook idle, just as Keras's own would have: the trace
holds the state of seeded `tf.random` ops, which a later `fit()` must carry on from.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras

from tb_layerstats.backends.keras.engines.shared.traced import NotReplaceable, make_function
from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.model.python_state import PythonState
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.patch import Attribute
from tb_layerstats.core.measurement import Logs


class Hook:
    def step(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        raise NotImplementedError

    def light_step(self, step: Callable[[Nest], Nest], data: Nest) -> Nest:
        """Does only what every step needs, and so has no branch."""
        return step(data)

    def finish(self, logs: Logs) -> Logs:
        """Takes out of a call's result whatever `step` put in."""
        return logs

    def prefers_light_step(self, model: keras.Model) -> bool:
        """Whether `light_step` would do for the next steps, and be cheaper than `step`."""
        return False


class StepFunction:
    def __init__(self, model: keras.Model, kind: str, hook: Hook, replaced: Callable) -> None:
        plain = functools.partial(make_function, model, kind, None)
        with PythonState([model]).set_aside():
            obstacle = traces.obstacle_to_retracing(self.unwrap(replaced), plain)
        if obstacle:
            raise NotReplaceable(f"it has run before without this observer, and {obstacle}")
        self.hook = hook
        self._model, self._kind = model, kind
        own = getattr(model, f"{kind}_step")
        self._step, self._light_step = _hooked(own, hook.step), _hooked(own, hook.light_step)
        self.function = make_function(model, kind, self._step)
        self._light = make_function(model, kind, self._light_step)
        self._alike: bool | None = None

    @staticmethod
    def unwrap(function: Callable) -> Callable:
        """The function as Keras made it."""
        return function.function if isinstance(function, StepFunction) else function

    def __call__(self, iterator: Iterator) -> Logs:
        # Some Keras releases look the step up when they trace, not when they make the function.
        if self.hook.prefers_light_step(self._model):
            with Attribute(self._model, f"{self._kind}_step", self._light_step):
                if self._traces_are_alike():
                    return self._light(iterator)
        with Attribute(self._model, f"{self._kind}_step", self._step):
            return self.hook.finish(self.function(iterator))

    def _traces_are_alike(self) -> bool:
        """Whether it is known that the light function trains as the hooked one does."""
        if self._alike is None and traces.traces(self.function):
            self._alike = False
            state_aside = PythonState([self._model]).set_aside()
            with contextlib.suppress(Exception), primitives().own_random_streams(), state_aside:
                self._alike = not traces.obstacle_to_retracing(self.function, lambda: self._light)
        return bool(self._alike)


def _hooked(step: Callable[[Nest], Nest], around: Callable[..., Nest]) -> Callable[[Nest], Nest]:
    def hooked(data: Nest) -> Nest:
        return around(step, data)

    return hooked
