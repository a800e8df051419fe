"""Shares NumPy work among the cores that training leaves idle during a measurement.

No thread outlives the call that started it, so a fork or an exit needs no special care.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np
import threadpoolctl

PART = 1 << 21
"""The values in one part of an array. Results depend on it, and not on the number of cores."""
_MOST_HELPERS = 7
_A = TypeVar("_A")
_R = TypeVar("_R")
_blas_lock, _blas_limit, _blas_users = threading.Lock(), contextlib.ExitStack(), 0


class Job(Generic[_R]):
    """A computation that runs once, on whichever thread comes to it first."""

    def __init__(self, compute: Callable[[], _R]) -> None:
        self._unclaimed = [compute]
        self.future: Future[_R] = Future()

    def run(self) -> None:
        try:
            compute = self._unclaimed.pop()  # Only one thread can succeed in this.
        except IndexError:
            return
        try:
            with np.errstate(all="ignore"):
                self.future.set_result(compute())
        except BaseException as error:
            self.future.set_exception(error)
            if not isinstance(error, Exception):
                raise

    def result(self) -> _R:
        """Runs the job here, or waits for the thread that has begun it."""
        self.run()
        return self.future.result()


@contextlib.contextmanager
def helper_threads(most: int) -> Iterator[Callable[[Job], None]]:
    """Gives a function that offers a job to a pool of threads."""
    pool = ThreadPoolExecutor(max(min((os.cpu_count() or 1) - 1, most), 1), "tb_layerstats")

    def offer(job: Job) -> None:
        # A thread cannot start at the system's limit, or once the main thread has ended. The job
        # then runs when its result is asked for.
        with contextlib.suppress(RuntimeError):
            pool.submit(job.run)

    try:
        yield offer
    finally:
        pool.shutdown(cancel_futures=True)


def mapped(function: Callable[[_A], _R], items: Sequence[_A]) -> list[_R]:
    """Works like `map`, on several threads, of which the calling thread is one."""
    jobs = [Job(functools.partial(function, item)) for item in items]
    with helper_threads(_MOST_HELPERS) as offer:
        for job in jobs[1:]:
            offer(job)
        for job in jobs:
            job.run()
        return [job.result() for job in jobs]


def in_parts(function: Callable[..., _R], *arrays: np.ndarray) -> list[_R]:
    """Calls `function` on slices along the first axis, which is equally long in all `arrays`."""
    first = arrays[0]
    if first.size < 2 * PART:
        return [function(*arrays)]
    rows = max(PART * len(first) // first.size, 1)
    starts = range(0, len(first), rows)
    return mapped(lambda at: function(*(each[at : at + rows] for each in arrays)), starts)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keeps BLAS's threads asleep. Once woken, they spin and slow the next dozen training steps.

    The limit holds for the whole process, so the first caller sets it and the last one lifts it.
    """
    global _blas_users
    with _blas_lock:
        if not _blas_users:
            _blas_limit.enter_context(_blas_libraries().limit(limits=1))
        _blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users -= 1
            if not _blas_users:
                _blas_limit.close()


@functools.cache
def _blas_libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(internal_api="openblas")
