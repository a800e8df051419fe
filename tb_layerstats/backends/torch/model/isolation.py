"""The conditions under which the user's code runs for us. They hold on the calling thread only."""

import contextlib
from collections.abc import Iterator

import torch

from tb_layerstats.backends.torch.model.own_calls import as_our_own
from tb_layerstats.backends.torch.model.random_streams import Check, own_random_streams
from tb_layerstats.silence import without_warnings


@contextlib.contextmanager
def isolated(check: Check | None = None) -> Iterator[None]:
    """`check` sees each of PyTorch's operations before it runs."""
    with (
        as_our_own(),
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
