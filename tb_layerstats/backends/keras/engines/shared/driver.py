"""Stands in for a train function whose batches the host can see and count."""

from collections.abc import Callable, Iterable

from tb_layerstats.backends.keras.engines.shared.tap import UpdateTap
from tb_layerstats.backends.keras.fit.driver import TrainDriver
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.core.measurement import Logs


class BatchDriver(TrainDriver):
    _tap: UpdateTap

    def _execute(
        self,
        count: int,
        batches: Iterable[Nest],
        run_all: Callable[[], Logs],
        run_one: Callable[[Nest], Logs],
    ) -> Logs:
        """Runs one call's `count` batches: at once, unless something is to be seen among them."""
        wants_batches = self._wants_batches() and not primitives().obstacle()
        if self._prepare() >= count and not (self._tap.is_listening or wants_batches):
            logs = run_all()
            self._training.on_steps_end(count, logs)
        else:
            for batch in batches:
                self._prepare()
                if wants_batches:
                    self._sample_batches([batch])
                logs = run_one(batch)
                self._training.on_steps_end(1, logs)
                if self._training.is_at_limit:
                    break
        if self._model.steps_per_execution == 1 and not (wants_batches or self.paused):
            self.uneventful = self._training.uneventful_steps()
        return logs

    def synchronise(self, logs: Logs) -> Logs:
        return primitives().nest.map_structure(
            lambda value: on_host(value) if primitives().is_dense(value) else value, logs
        )
