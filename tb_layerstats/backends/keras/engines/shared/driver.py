"""Stands in for a train function whose batches the host can see and count."""

from collections.abc import Callable, Iterable
from typing import Any

from tb_layerstats.backends.keras.engines.shared.tap import UpdateTap
from tb_layerstats.backends.keras.fit.driver import TrainDriver
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.core.measurement import Logs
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

    def _execute(
        self,
        count: int,
        batches: Iterable[Any],
        run_all: Callable[[], Any],
        run_one: Callable[[Any], Any],
    ) -> Any:
        """Runs one call's `count` batches: at once, unless something is to be seen among them."""
        wants_batches = self._wants_batches() and not primitives().obstacle()
        if self._prepare() >= count and not (self._tap.is_listening or wants_batches):
            logs = run_all()
            self._training.on_steps_end(count, logs)
        else:
            for batch in batches:
                self._prepare()
                if wants_batches:
                    self._look_at([batch])
                logs = run_one(batch)
                self._training.on_steps_end(1, logs)
        if self._model.steps_per_execution == 1 and not (wants_batches or self.paused):
            self.coasting = self._training.uneventful_steps()
        return logs

    def synchronise(self, logs: Logs) -> Logs:
        return primitives().nest.map_structure(
            lambda value: on_host(value) if primitives().is_dense(value) else value, logs
        )
