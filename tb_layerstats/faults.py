"""A fault in observing must never end a training run."""

import contextlib
import logging
import os
import traceback
import warnings
from collections.abc import Iterator

_logger = logging.getLogger("tb_layerstats")


@contextlib.contextmanager
def caught() -> Iterator[list[Exception]]:
    """Gives a list in which to keep exceptions, and releases them at the end.

    An exception and the frames of its traceback hold each other, and so keep `fit()`'s iterator
    alive. Left to the garbage collector, that iterator can stall the program for a minute.
    """
    errors: list[Exception] = []
    try:
        yield errors
    finally:
        while errors:
            _release(errors.pop())


def _release(error: BaseException | None) -> None:
    """Also clears the exception's context, in whose frames some Keras versions store it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Each framework has a class of its own for that, or only a message."""
    text = f"{type(error).__name__} {error}".lower().replace("_", "").replace(" ", "")
    signs = "outofmemory", "resourceexhausted", "can'tallocatememory"
    return isinstance(error, MemoryError) or any(sign in text for sign in signs)


class Faults:
    """Turns exceptions into warnings, one for each part that fails."""

    def __init__(self, training: bool = True) -> None:
        self.failures: dict[str, None] = {}
        """The parts that have failed, in order."""
        self._said: set[str] = set()
        self._reassurance = "; training goes on" if training else ""
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has to leave the run to its parent."""
        return os.getpid() != self._process

    def guard(self, part: str, outcome: str = "It is skipped") -> "_Guard":
        return _Guard(self, part, outcome)

    def report(self, part: str, error: Exception, outcome: str = "It is skipped") -> None:
        if part not in self._said:
            _logger.debug("%s failed", part, exc_info=error)
        _release(error)
        self.failures[part] = None
        self.warn(f"{part} failed ({cause_of(error)}). {outcome}{self._reassurance}.", part)

    def warn(self, message: str, key: str | None = None) -> None:
        if (key or message) in self._said or self.is_inherited:
            return
        self._said.add(key or message)
        try:
            warnings.warn(f"tb_layerstats: {message}", stacklevel=2)
        except UserWarning as raised:  # This happens under `-W error`.
            _logger.warning("%s", raised)


class _Guard:
    """It is a class because each step enters a dozen, and `contextmanager` is 3 times as slow."""

    def __init__(self, faults: Faults, part: str, outcome: str) -> None:
        self._faults, self._part, self._outcome = faults, part, outcome

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._faults.report(self._part, error, self._outcome)
        return True
