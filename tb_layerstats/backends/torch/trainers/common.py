"""A watcher whose steps, epochs and logs come from a trainer."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from tb_layerstats.arguments import directory
from tb_layerstats.backends.torch.loop.arguments import check_arguments
from tb_layerstats.backends.torch.loop.watcher import Watcher
from tb_layerstats.backends.torch.tensors.scalars import held_if_single
from tb_layerstats.core.options import Options
from tb_layerstats.core.resume import Start

FOLDER = "layerstats"
"""Within the trainer's own logs. TensorBoard reads only one writer's files in a folder."""


@dataclasses.dataclass
class Progress:
    """Where the trainer stands as it starts. A count that is unknown is 0."""

    step: int
    epoch: int
    epoch_length: int
    last_step: int


class Settings:
    """A callback's arguments, checked as far as they can be without the model."""

    def __init__(self, log_dir: str | os.PathLike[str] | None, keywords: dict[str, Any]) -> None:
        self.log_dir = None if log_dir is None else directory("log_dir", log_dir)
        self.loss, self.optimizer, self.scaler = (
            keywords.pop(name, None) for name in ("loss", "optimizer", "scaler")
        )
        self.keywords = keywords
        check_arguments(self.loss, self.optimizer, self.scaler, keywords)
        if "initial_step" in keywords:
            raise TypeError("The steps come from the trainer. Leave initial_step= out.")
        names = {field.name for field in dataclasses.fields(Options)}
        checked = Options(**{name: keywords[name] for name in names & keywords.keys()})
        keywords |= {"include": checked.include, "exclude": checked.exclude}


class TrainerWatcher(Watcher):
    _counts_updates = False

    def __init__(
        self, model: nn.Module, log_dir: str, settings: Settings, scaler: Any, progress: Progress
    ) -> None:
        """`log_dir` and `scaler` are the trainer's, and yield to the user's."""
        self._progress = progress
        super().__init__(
            model,
            settings.log_dir or log_dir,
            settings.loss,
            settings.optimizer,
            settings.scaler or scaler,
            initial_step=progress.step,
            **settings.keywords,
        )

    def listen_to(self, module: nn.Module, hear: Callable[..., None]) -> None:
        """Until it closes, calls `hear(args, kwargs, result)` after each call of the module."""
        self._listen_to(module, hear)

    def reach(self, step: int) -> None:
        if step > self._training.step:
            self.advance(step - self._training.step)

    def offer_batch(self, batch: object) -> None:
        if self._is_copying:
            self._capture.take_targets_from(batch)

    def add_logs(self, logs: Mapping[str, object], is_validation: bool = False) -> None:
        if is_validation and self._validation:
            self._validation.measure_if_far()
        self._training.add_logs(self._joined(logs))

    def finish_epoch(self, logs: Mapping[str, object], is_last: bool) -> None:
        training, length = self._training, self._progress.epoch_length
        self._stop_copying()
        # One that was cut short says nothing of how long an epoch is.
        complete = training.step - training.timeline.clock.epoch_start >= length
        is_last |= 0 < self._progress.last_step <= training.step
        if complete or not is_last:
            training.end_epoch(self._joined(logs), is_last, complete)
            training.timeline.begin_epoch(length)
            training.prepare()
        else:
            training.add_logs(self._joined(logs))
            training.record()

    def abandon(self) -> None:
        self._close(interrupted=True)

    def _joined(self, logs: Mapping[str, object]) -> dict[str, object]:
        """A step's own loss stays, since a trainer's is a running mean."""
        known = dict(self._training.latest.logs or {})
        given = {name: held_if_single(value) for name, value in logs.items()}
        own = {"loss": known["loss"]} if "loss" in known else {}
        return known | self._end_validation() | given | own

    def _restart(self) -> None:
        progress = self._progress
        recorded = self._earlier_records() if progress.step else []
        self._start(Start(progress.step, progress.epoch), recorded, progress.epoch_length)
        self._training.timeline.appointments.steps["the end"] = progress.last_step
        if progress.epoch_length:  # A checkpoint may lie within an epoch.
            self._training.timeline.clock.epoch_start -= progress.step % progress.epoch_length
        self._training.prepare()


def guarded(hook: Callable[..., None]) -> Callable[..., None]:
    """Gives a callback's method its open watcher, if any, and turns a fault into a warning."""

    def run(callback: Any, *args: Any, **kwargs: Any) -> None:
        watcher: TrainerWatcher | None = callback._watcher
        if watcher and not watcher._closed:
            with watcher._instrument.faults.guard("following the trainer"):
                hook(callback, watcher, *args, **kwargs)

    return run
