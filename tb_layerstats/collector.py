"""Keeps our short-lived objects from setting off a full garbage collection."""

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def young_collections_only() -> Iterator[None]:
    """Cycles are still freed meanwhile, but nothing moves on to the oldest generation.

    Python goes through that whenever it has grown by a quarter, which takes 0.2 s once a
    framework is imported. One measurement of a deep model would cause that several times.
    """
    young, middle, old = gc.get_threshold()
    if middle == _NEVER:  # An outer call, or another thread, will put it back.
        yield
        return
    gc.set_threshold(young, _NEVER, old)
    try:
        yield
    finally:
        if gc.get_threshold() == (young, _NEVER, old):
            gc.set_threshold(young, middle, old)
