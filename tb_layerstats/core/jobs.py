"""Spreads a measurement's arithmetic over the cores that training leaves idle meanwhile."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tb_layerstats.faults import Faults

_MOST_HELPERS = 3  # More would only wait for the interpreter's lock.
MEMORY = 16 << 20
"""The bytes that unfinished jobs may hold. A job with more runs alone."""
_SMALL = 1 << 16
_T = TypeVar("_T")


@dataclass
class _Job:
    part: str
    compute: Callable[[], Any]
    take: Callable[[Any], Any]
    size: int
    asked: Future | None = None
    """A helper's work on it."""
    results: list[Any] = field(default_factory=list)
    """Empty until it is computed, and if that fails."""

    def run(self) -> None:
        with np.errstate(all="ignore"):
            self.results.append(self.compute())

    def try_here_unless_begun(self) -> None:
        if self.asked and self.asked.cancel():
            self.asked = None
            with contextlib.suppress(Exception):  # It will fail again when its turn comes.
                self.run()

    def finish(self) -> None:
        if self.asked:
            self.asked.exception()  # This waits for the helper.
        if not self.results:  # A job that failed runs again, so that this thread can report it.
            self.run()
        self.take(self.results[0])


class Jobs:
    """Only pure NumPy work leaves the calling thread. Results are taken up on it, in order."""

    def __init__(self, faults: Faults, pool: ThreadPoolExecutor) -> None:
        self._faults, self._pool = faults, pool
        self._waiting: collections.deque[_Job] = collections.deque()
        self._held = 0

    def start(
        self, part: str, compute: Callable[[], _T], take: Callable[[_T], Any], size: int
    ) -> None:
        """Calls `take(compute())` in time. `part` names a fault in either.

        `size` is in bytes. A small job is not worth a thread, and waits here for its turn.
        """
        while self._waiting and self._held + size > MEMORY:
            self._take_one()
        job = _Job(part, compute, take, size)
        self._waiting.append(job)
        self._held += size
        if size > MEMORY:
            self.finish()
            return
        if size < _SMALL:
            return
        # No thread starts at the system's limit, or once the main thread has ended.
        with contextlib.suppress(RuntimeError):
            job.asked = self._pool.submit(job.run)

    def then(self, part: str, action: Callable[[], Any]) -> None:
        """Calls `action` once the jobs so far have been taken up."""
        self._waiting.append(_Job(part, lambda: None, lambda _: action(), 0))

    def finish(self) -> None:
        while self._waiting:
            self._take_one()

    def _take_one(self) -> None:
        first = self._waiting[0]
        for job in self._waiting:  # This thread works too, instead of waiting.
            if first.asked is None or first.asked.done():
                break
            job.try_here_unless_begun()
        self._held -= self._waiting.popleft().size
        with self._faults.guard(first.part):
            first.finish()


@contextlib.contextmanager
def running_jobs(faults: Faults) -> Iterator[Jobs]:
    """All jobs have been taken up when it ends, and no thread outlives it."""
    pool = ThreadPoolExecutor(
        min(max((os.cpu_count() or 1) - 1, 1), _MOST_HELPERS), "tb_layerstats"
    )
    try:
        jobs = Jobs(faults, pool)
        yield jobs
        jobs.finish()
    finally:
        pool.shutdown(cancel_futures=True)
