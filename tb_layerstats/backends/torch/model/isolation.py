"""The conditions under which the user's code runs for us. They hold on the calling thread only."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from tb_layerstats.backends.torch.model.random_streams import Check, own_random_streams
from tb_layerstats.silence import without_warnings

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
            without_warnings(),
            own_random_streams(check),
        ):
            yield
    finally:
        _state.depth -= 1
