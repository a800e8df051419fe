"""Runs a measurement's arithmetic on helper threads, and handles the results in order.

Training waits meanwhile. The model, warnings and the user's functions stay on the training thread.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from tb_layerstats.faults import Faults
from tb_layerstats.stats.threads import Job, helper_threads

_MOST_HELPERS = 3  # More threads would only wait for the GIL.
MEMORY = 16 << 20
"""The bytes that unfinished jobs may hold. A job with more runs alone."""
_SMALL = 1 << 16
"""A job with fewer bytes is not worth a thread, and runs when its turn comes."""
_OBJECTS = 1 << 15
"""The least that a job on the host counts for, with Python's objects and its stacked copies."""
_T = TypeVar("_T")


class _Entry(NamedTuple):
    part: str
    result: Callable[[], Any]
    job: Job | None
    """None for work that stays on this thread."""
    take: Callable[[Any], object]
    size: int


class Jobs:
    """Only pure NumPy work leaves the calling thread. Results and faults come back to it."""

    def __init__(self, faults: Faults, offer: Callable[[Job], None]) -> None:
        self._faults, self._offer = faults, offer
        self._waiting: collections.deque[_Entry] = collections.deque()
        self._held = 0

    def start(
        self, part: str, compute: Callable[[], _T], take: Callable[[_T], object], size: int
    ) -> None:
        """Calls `take(compute())`, now or later.

        `part` names the work in a warning if either fails, and `size` is the bytes that it holds.
        """
        held = size and max(size, _OBJECTS)
        while self._waiting and self._held + held > MEMORY:
            self._take_first()
        job = Job(compute) if _SMALL <= size <= MEMORY else None
        self._waiting.append(_Entry(part, job.result if job else compute, job, take, held))
        self._held += held
        if size > MEMORY:
            self.finish()
        elif job:
            self._offer(job)

    def then(self, part: str, action: Callable[[], object]) -> None:
        """Calls `action` once the results of the jobs so far have been handled."""
        self.start(part, lambda: None, lambda _: action(), 0)

    def finish(self) -> None:
        while self._waiting:
            self._take_first()

    def _take_first(self) -> None:
        first = self._waiting.popleft()
        self._held -= first.size
        if first.job:  # While a helper has the first job, this thread does others.
            for each in itertools.chain([first], self._waiting):
                if first.job.is_done:
                    break
                if each.job:
                    each.job.run()
        with self._faults.guard(first.part):
            first.take(first.result())


@contextlib.contextmanager
def running_jobs(faults: Faults) -> Iterator[Jobs]:
    """When the block ends, all results have been handled and no helper thread is left."""
    with helper_threads(_MOST_HELPERS) as offer:
        jobs = Jobs(faults, offer)
        yield jobs
        jobs.finish()
