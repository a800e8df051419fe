"""Tells on which replica of `DataParallel` a thread works.

Each call of the wrapper divides the batch, copies the model for each device, and runs the copies
on threads of their own. The copies have the hooks of the original.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn


class Replica(NamedTuple):
    place: int
    caller: int
    """The thread that has called the wrapper, and waits for it."""


class _ThisThread(threading.local):
    replica: Replica | None = None
    wrapper: nn.DataParallel | None = None
    """The one that is about to divide the arguments of the call that listeners now hear of."""


this_thread = _ThisThread()


def numbered(modules: Sequence[nn.Module]) -> list[Callable[..., object]]:
    """Each function calls one of the replicas, and lets its thread know which."""

    def function(module: nn.Module, replica: Replica) -> Callable[..., object]:
        def call(*args: Any, **kwargs: Any) -> object:
            with _set("replica", replica):
                return module(*args, **kwargs)

        return call

    caller = threading.get_ident()
    return [function(module, Replica(place, caller)) for place, module in enumerate(modules)]


def dividing(wrapper: nn.DataParallel) -> contextlib.AbstractContextManager[None]:
    return _set("wrapper", wrapper)


@contextlib.contextmanager
def _set(name: str, value: object) -> Iterator[None]:
    outer = getattr(this_thread, name)
    setattr(this_thread, name, value)
    try:
        yield
    finally:
        setattr(this_thread, name, outer)
