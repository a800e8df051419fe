"""The conditions under which the user's code runs for us. They hold on the calling thread only."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from tb_layerstats.backends.torch.model.random_streams import Check, own_random_streams

_state = threading.local()


def is_isolated() -> bool:
    """Whether the calls on this thread are ours, which no hook of ours should take for training."""
    return getattr(_state, "depth", 0) > 0


@contextlib.contextmanager
def isolated(check: Check | None = None) -> Iterator[None]:
    """`check` sees each of PyTorch's operations before it runs."""
    _state.depth = getattr(_state, "depth", 0) + 1
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            # On an accelerator, a backward pass would otherwise run on another thread.
            torch.autograd.set_multithreading_enabled(False),
            # TorchScript would optimise training's graph for the shapes of our calls.
            torch.jit.optimized_execution(False),
            _without_warnings(),
            own_random_streams(check),
        ):
            yield
    finally:
        _state.depth -= 1


class _MatchesOurs(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return is_isolated()


class _IsolatedWarning(Warning, metaclass=_MatchesOurs):
    """As the category of a filter, it matches every warning of our calls, and no other."""


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Training has given the model's warnings already.

    `catch_warnings` would silence other threads too, and have warnings repeated that show once.
    """
    entry, filters = ("ignore", None, _IsolatedWarning, None, 0), warnings.filters
    assert isinstance(filters, list)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The user's code may have reset the filters.
            filters.remove(entry)
