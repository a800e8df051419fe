"""Remembers how far each model has come, so that the next `fit()` carries the count on."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tb_layerstats.assemble.variables import fingerprint
from tb_layerstats.capture.private import batch_counter
from tb_layerstats.capture.variables import read
from tb_layerstats.capture.walk import Subject
from tb_layerstats.record.logdir import load_folder
from tb_layerstats.record.model import Record
from tb_layerstats.timing import resume
from tb_layerstats.timing.rules import Clock


@dataclass
class Progress:
    clock: Clock | None = None
    """The latest fit's own, so it is right even if no hook ran at the end."""
    fit_params: Any = None
    """Keras gives all callbacks of one `fit()` the same object."""
    stock_batches: int = 0
    findings: set[tuple[str, str]] = field(default_factory=set)
    _optimizer: Callable[[], Any] = lambda: None
    _anchor: tuple[int, int] = (0, 0)
    """A step, and the optimizer's count at that step."""

    def anchor(self, optimizer: Any) -> None:
        if self.clock:
            self._optimizer = (lambda: None) if optimizer is None else weakref.ref(optimizer)
            self._anchor = self.clock.step, _count(optimizer)

    def find_start(
        self, subject: Subject, optimizer: Any, directory: str, epoch: int, epoch_length: int
    ) -> tuple[resume.Start, Sequence[Record]]:
        """Where this `fit()` starts, and the directory's records that it continues."""
        history = load_folder(directory)
        count = _count(optimizer)
        if self.clock is None:
            chosen = [w for w in subject.weights() if subject.selects(w.layer, w.name)]
            start = resume.from_the_logs(
                history.moments,
                lambda: fingerprint(read(weight.variable) for weight in chosen),
                count,
                epoch,
                epoch_length,
            )
        else:
            step, then = self._anchor
            gain = count
            if optimizer is self._optimizer() and (count or then):
                gain = count - then - (self.clock.step - step)
            ended = resume.Start(self.clock.step, self.clock.epoch)
            start = resume.after_earlier_fit(ended, gain, epoch, history.moments)
        return start, history.records if start.step else []


_BY_MODEL: "weakref.WeakKeyDictionary[Any, Progress]" = weakref.WeakKeyDictionary()


def progress_of(model: Any) -> Progress:
    return _BY_MODEL.setdefault(model, Progress())


def _count(optimizer: Any) -> int:
    return 0 if optimizer is None else int(read(batch_counter(optimizer)))
