"""Lets `run` and `auto` know of the watchers that a program sets itself."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

if TYPE_CHECKING:  # A process that never trains does without the core.
    from tb_layerstats.core.limit import StepLimit


class Oversight(NamedTuple):
    limit: "StepLimit | None" = None
    on_training: Callable[[], object] | None = None
    """Called at the first backward pass into the model, or at its first update."""
    on_closed: Callable[[], object] | None = None


_Adopt = Callable[[str, list[nn.Module]], Oversight | None]
_adopters: list[_Adopt] = []
_watched: "weakref.WeakKeyDictionary[object, list[weakref.ref[nn.Module]]]"
_watched = weakref.WeakKeyDictionary()
"""The models of the program's open watchers."""


@contextlib.contextmanager
def adopting(adopt: _Adopt) -> Iterator[None]:
    """Meanwhile `adopt` gets the directory and the models of each new watcher."""
    _adopters.append(adopt)
    try:
        yield
    finally:
        _adopters.remove(adopt)


def announce(watcher: object, directory: str, models: list[nn.Module]) -> Oversight:
    _watched[watcher] = [*map(weakref.ref, models)]
    return (_adopters and _adopters[-1](directory, models)) or Oversight()


def withdraw(watcher: object) -> None:
    _watched.pop(watcher, None)


def watched_models() -> list[nn.Module]:
    models = (each() for references in _watched.values() for each in references)
    return [model for model in models if model is not None]
