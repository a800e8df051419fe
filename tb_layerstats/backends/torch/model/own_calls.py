"""Tells our own calls of the user's code from the program's. Processes that never train load it."""

import contextlib
import threading
from collections.abc import Iterator

_state = threading.local()


def is_isolated() -> bool:
    """Whether the calls on this thread are ours, which no hook of ours should take for training."""
    return getattr(_state, "depth", 0) > 0


@contextlib.contextmanager
def as_our_own() -> Iterator[None]:
    _state.depth = getattr(_state, "depth", 0) + 1
    try:
        yield
    finally:
        _state.depth -= 1
