"""What `Recorder` and the object that `watch` returns have in common."""

import abc
import contextlib
from collections.abc import Mapping
from numbers import Real
from types import MappingProxyType
from typing import TypeVar

from tb_layerstats.arguments import wrong
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.training import TrainingRun

_Self = TypeVar("_Self", bound="Recording")


class Recording(abc.ABC):
    """The calls that a hand-written loop makes."""

    _training: TrainingRun
    _writer: Writer
    _is_closed = False
    _waiting: Mapping[str, object] = MappingProxyType({})
    """The numbers that have been logged for a step that has yet to end."""

    def log(self, **numbers: object) -> None:
        """Notes numbers of the present step. They are read later, so the step does not wait.

        Args:
            **numbers: Numbers or tensors, which are recorded as `logs/NAME`. The values given as
                `loss` during one step are averaged, and are that step's loss.
        """
        if self._accepts("log"):
            for name, value in numbers.items():
                if not isinstance(value, Real) and not hasattr(value, "__array__"):
                    raise TypeError(wrong(name, value, "a number or a tensor"))
            self._log(numbers)

    def end_epoch(self, logs: Mapping[str, object] | None = None) -> None:
        """Ends an epoch.

        Args:
            logs: Numbers such as `{"loss": 0.3}`, for the record and the scalars dashboard.
        """
        if self._accepts("end_epoch"):
            if not isinstance(logs, Mapping | None):
                raise TypeError(f'logs must be a dict, such as {{"loss": 0.3}}. Received: {logs!r}')
            self._end_epoch(logs or {})

    def record(self) -> None:
        """Measures now. Gradient statistics are there only if a window happens to be open."""
        if self._accepts("record"):
            self._record()

    def close(self) -> None:
        """Measures the last step, closes the file, and prints any findings and the verdict."""
        self._close(interrupted=False)

    def __enter__(self: _Self) -> _Self:
        self._accepts("__enter__")
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(interrupted=kind is not None)

    @abc.abstractmethod
    def _log(self, numbers: Mapping[str, object]) -> None: ...

    def _defer(self, numbers: Mapping[str, object]) -> None:
        self._waiting = {**self._waiting, **numbers}

    def _flush(self) -> None:
        """Gives the latest step the numbers that still wait for a step to end."""
        if numbers := self._waiting:
            self._waiting = {}
            self._training.on_logs(numbers)

    def _end_epoch(self, logs: Mapping[str, object]) -> None:
        self._flush()
        self._training.on_epoch_end(logs, scalars=True)

    def _record(self) -> None:
        self._training.measure_now()

    def _accepts(self, method: str) -> bool:
        """Whether the call is to be carried out. Raises if it is a mistake."""
        if self._training.faults.is_inherited:
            return False
        if self._is_closed:
            raise RuntimeError(f"{method}() was called on a closed Recorder. Make a new one.")
        return True

    def _close(self, interrupted: bool) -> None:
        if not (self._is_closed or self._training.faults.is_inherited):
            self._is_closed = True
            with contextlib.closing(self._writer):
                self._flush()
                self._training.on_train_end(interrupted)
            self._report()

    def _report(self) -> None:
        self._training.report()
