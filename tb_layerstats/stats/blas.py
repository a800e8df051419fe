"""Once woken, BLAS's threads go on spinning, and slow the next dozen training steps."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import threadpoolctl


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(internal_api="openblas")


_lock = threading.Lock()
_callers: list[None] = []
_limit = contextlib.ExitStack()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    # The limit is the whole process's, so the first caller sets it and the last one lifts it.
    with _lock:
        if not _callers:
            _limit.enter_context(_libraries().limit(limits=1))
        _callers.append(None)
    try:
        yield
    finally:
        with _lock:
            _callers.pop()
            if not _callers:
                _limit.close()
