"""Shares work on large arrays among the cores that training leaves idle during a measurement."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

PART = 1 << 21
"""The values in one part. Results depend on it, and not on the number of cores."""
_MOST_THREADS = 8
_A = TypeVar("_A")
_R = TypeVar("_R")


def mapped(function: Callable[[_A], _R], items: Sequence[_A]) -> list[_R]:
    """No thread outlives it. This one works too, so it also does if no other can start."""
    results: dict[int, _R] = {}
    errors: list[Exception] = []
    places = iter(range(len(items)))

    def work() -> None:
        try:
            with np.errstate(all="ignore"):
                for place in places:
                    results[place] = function(items[place])
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):
            for _ in range(min(len(items), os.cpu_count() or 1, _MOST_THREADS) - 1):
                (thread := threading.Thread(target=work, name="tb_layerstats")).start()
                stack.callback(thread.join)
        work()
    if errors:
        raise errors.pop()
    return [results[place] for place in range(len(items))]


def in_parts(function: Callable[..., _R], *arrays: np.ndarray) -> list[_R]:
    """Calls it on slices along the first axis, which is equally long in all `arrays`."""
    first = arrays[0]
    if first.size < 2 * PART:
        return [function(*arrays)]
    rows = max(PART * len(first) // first.size, 1)
    starts = range(0, len(first), rows)
    return mapped(lambda at: function(*(each[at : at + rows] for each in arrays)), starts)
