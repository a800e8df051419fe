"""What the trainers' callbacks share: a watcher whose steps, epochs and logs are the trainer's."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from tb_layerstats.arguments import directory
from tb_layerstats.backends.torch.arguments import Settings
from tb_layerstats.backends.torch.tensors.scalars import held_if_single
from tb_layerstats.backends.torch.watcher import Watcher
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.lines import Line
from tb_layerstats.task.sources import Site
from tb_layerstats.task.summary import Recipe

FOLDER = "layerstats"
"""Within the trainer's own logs. TensorBoard reads only one writer's files in a folder."""


class TrainerWatcher(Watcher):
    def __init__(
        self,
        model: nn.Module,
        log_dir: str,
        settings: Settings,
        state: TrainingState,
        recipe: Recipe,
    ) -> None:
        self._state, self._stated_recipe = state, recipe
        super().__init__(model, log_dir, settings, state)

    @property
    def is_open(self) -> bool:
        return not (self._is_closed or self.faults.is_inherited)

    def note_line(self, site: Site, line: Line | None) -> None:
        if line:
            self._network.sources.note(site, line)

    def offer_batch(self, batch: object) -> None:
        self._capture.take_targets_from(batch)

    def reach(self, step: int) -> None:
        if (count := step - self._training.progress.step) > 0:
            self._counter.end_steps(count)

    def use_validation_set(self, index: int) -> None:
        self._data.evaluations.loader = index

    def end_validation(self, logs: Mapping[str, object]) -> None:
        self._data.note_logs(logs, is_validation=True)
        self._training.on_validation_begin()
        self._training.on_logs(self._joined(logs, is_validation=True))

    def finish_epoch(self, logs: Mapping[str, object], is_last: bool) -> None:
        training, progress = self._training, self._training.progress
        self._capture.stop()
        self._data.end_epoch()
        is_whole = progress.epoch_step >= self._state.epoch_length
        is_last |= 0 < self._state.last_step <= progress.step
        if is_whole or not is_last:
            training.on_epoch_end(self._joined(logs), is_last, is_whole)
        else:
            training.on_logs(self._joined(logs), only_if_measured=True)
            training.measure_now()

    def _joined(self, logs: Mapping[str, object], is_validation: bool = False) -> dict[str, object]:
        """A step's own loss stays, since a trainer's is a running mean."""
        given = {name: held_if_single(value) for name, value in logs.items()}
        if "loss" in self._training.logs:
            given.pop("loss", None)
        return self._validation.end(is_validation) | given


class WatchingCallback:
    """Holds the arguments, and a watcher from the start of training to its end."""

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        self._log_dir = None if log_dir is None else directory("log_dir", log_dir)
        self._settings = Settings(**keywords)
        if "initial_step" in keywords:
            raise TypeError("The steps come from the trainer. Leave initial_step= out.")
        self._watcher: TrainerWatcher | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watcher": None}

    def _watch(
        self,
        model: nn.Module,
        log_dir: str,
        scaler: torch.amp.GradScaler | None,
        state: TrainingState,
        recipe: Recipe,
    ) -> TrainerWatcher:
        """`log_dir` and `scaler` are the trainer's, and yield to the user's."""
        settings = copy.copy(self._settings)
        settings.scaler = settings.scaler or scaler
        self._watcher = TrainerWatcher(model, self._log_dir or log_dir, settings, state, recipe)
        return self._watcher

    def _end(self, error: BaseException | None = None) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.__exit__(None if error is None else type(error))


def guarded(hook: Callable[..., None]) -> Callable[..., None]:
    """Gives a callback's method its open watcher, if any, and turns a fault into a warning."""

    def run(callback: WatchingCallback, *args: object, **kwargs: object) -> None:
        watcher = callback._watcher
        if watcher and watcher.is_open:
            with watcher.faults.guard("following the trainer"):
                hook(callback, watcher, *args, **kwargs)

    return run
