"""What is added to the traces of Keras's train and test steps."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

from tb_layerstats.backends.keras.engines.jax.bundles import bundled
from tb_layerstats.backends.keras.engines.jax.step_function import Hook
from tb_layerstats.backends.keras.engines.jax.tap import JaxTap
from tb_layerstats.backends.keras.fit.validation import ScoreWatcher
from tb_layerstats.backends.keras.model.step_inputs import Feeding, has_own_step


class TrainHook(Hook):
    """Sees every optimizer update of the step. What it always sees is the trace's row."""

    def __init__(self, tap: JaxTap, signature: Hashable) -> None:
        self.tap, self.signature, self.calls_host = tap, signature, tap.forward.is_needed
        self.feeding = Feeding() if has_own_step(tap.network.models[""]) else None

    def step(self, step: Callable[[], Any], data: Any, calls_host: bool) -> tuple[Any, Any, Any]:
        feeding = self.feeding
        is_first = feeding and feeding.is_own is None
        learning = feeding.watching(self.tap.network, data) if feeding and is_first else None
        with learning or nullcontext():
            return self.tap.watch(step, keeps=True, forward=calls_host)

    def briefly(self, step: Callable[[], Any]) -> tuple[Any, Any]:
        result, _, rows = self.tap.watch(step, keeps=False, forward=False)
        return result, rows

    def packed(self, detail: Any) -> Any:
        return bundled(detail)


class TestHook(ScoreWatcher, Hook):
    """Sees the validation pass's scores and targets."""

    def step(self, step: Callable[[], Any], data: Any, calls_host: bool) -> tuple[Any, Any, Any]:
        return *self.watch(step, data), None
