"""Spreads a measurement's arithmetic over the cores that training leaves idle meanwhile."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from tb_layerstats.faults import Faults

_MOST_THREADS = 4  # more would only wait for the interpreter's lock
MEMORY = 16 << 20
"""For the arrays that unfinished jobs hold. A job with more runs alone."""
_T = TypeVar("_T")


class Jobs:
    """Only pure NumPy work leaves the calling thread. Results are taken up on it, in order."""

    def __init__(self, faults: Faults, pool: ThreadPoolExecutor) -> None:
        self._faults, self._pool = faults, pool
        self._waiting: collections.deque[tuple[str, Callable, Callable, int]] = collections.deque()

    def start(
        self, part: str, compute: Callable[[], _T], take: Callable[[_T], Any], size: int
    ) -> None:
        """Calls `take(compute())` in time. `size` is in bytes; `part` names a fault in either."""

        def quietly() -> _T:
            with np.errstate(all="ignore"):
                return compute()

        while self._waiting and sum(job[-1] for job in self._waiting) + size > MEMORY:
            self._take_one()
        result = quietly
        if size <= MEMORY:
            # No thread starts at the system's limit, or once the main thread has ended.
            with contextlib.suppress(RuntimeError):
                result = self._pool.submit(quietly).result
        self._waiting.append((part, result, take, size))
        if size > MEMORY:
            self.finish()

    def then(self, part: str, action: Callable[[], Any]) -> None:
        """Calls `action` once the jobs so far have been taken up."""
        self._waiting.append((part, action, lambda _: None, 0))

    def finish(self) -> None:
        while self._waiting:
            self._take_one()

    def _take_one(self) -> None:
        part, result, take, _ = self._waiting.popleft()
        with self._faults.guard(part):
            take(result())


@contextlib.contextmanager
def running_jobs(faults: Faults) -> Iterator[Jobs]:
    """All have been taken up at its end, and no thread outlives it."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "tb_layerstats")
    try:
        jobs = Jobs(faults, pool)
        yield jobs
        jobs.finish()
    finally:
        pool.shutdown(cancel_futures=True)
