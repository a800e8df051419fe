"""Stands in for a train function whose batches the host can see and count."""

from collections.abc import Callable, Iterable
from typing import Any

from tb_layerstats.backends.keras.arrays import on_host
from tb_layerstats.backends.keras.driver import TrainDriver
from tb_layerstats.backends.keras.engine import engine
from tb_layerstats.backends.keras.engines.shared.tap import UpdateTap
from tb_layerstats.core.training import TrainingRun


class BatchDriver(TrainDriver):
    def __init__(
        self,
        model: Any,
        training: TrainingRun,
        tap: UpdateTap,
        on_first_batch: Callable[[Any], None],
    ) -> None:
        super().__init__(training, on_first_batch)
        self._model, self._tap = model, tap
        self._has_blamed = False

    def _execute(
        self,
        count: int,
        batches: Iterable[Any],
        run_all: Callable[[], Any],
        run_one: Callable[[Any], Any],
    ) -> Any:
        """Runs one call's `count` batches: at once, unless something is to be seen among them."""
        wants_batches = self._wants_batches() and not engine().obstacle()
        if self._ready() >= count and not (self._tap.is_listening or wants_batches):
            logs = run_all()
            self._advance(count, logs)
        else:
            for batch in batches:
                self._ready()
                if wants_batches:
                    self._look_at([batch])
                logs = run_one(batch)
                self._advance(1, logs)
        if self._model.steps_per_execution == 1 and not (wants_batches or self.paused):
            self.coasting = self._training.uneventful_steps()
        return logs

    def _ready(self) -> int:
        if self._training.timeline.step_is_due:
            self._synchronise()
        return self._prepare()

    def _advance(self, steps: int, logs: Any) -> None:
        if self._tap.first_nonfinite() and not self._has_blamed:  # A measurement follows at once.
            self._has_blamed, logs = True, _on_host(logs)
            self._synchronise()
        super()._advance(steps, logs)

    def _synchronise(self) -> None:
        self._training.latest.logs = _on_host(self._training.latest.logs)


def _on_host(logs: Any) -> Any:
    return engine().nest.map_structure(
        lambda value: on_host(value) if engine().is_dense(value) else value, logs
    )
