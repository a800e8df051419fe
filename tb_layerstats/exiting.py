"""Work at the process's exit that leaves its exit status as it is."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable


def at_exit(action: Callable[[], object]) -> Callable[[], object]:
    """Like `atexit.register`, and `atexit.unregister` undoes it."""
    _register_last_action()
    return atexit.register(action)


@functools.cache
def _register_last_action() -> None:
    atexit.register(_restore_interrupt)


def _restore_interrupt() -> None:
    """After an unhandled Ctrl-C, Python ends by SIGINT, which also stops a shell's loop.

    It notes that whenever source text has run, so any later `eval`, as in making a `namedtuple`,
    turns the status into 1. Running text that is interrupted makes it note the same again.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
