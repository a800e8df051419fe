"""Module hooks that may stay on a model while it is compiled, copied, saved and exported."""

import contextlib
from collections.abc import Callable

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.isolation import is_isolated
from tb_layerstats.faults import Faults


class _Idle:
    """The hook that a copy of the module gets in place of ours."""

    def __call__(self, module: torch.nn.Module, *call: object) -> None:
        pass

    def __deepcopy__(self, memo: object) -> "_Idle":
        return _Idle()

    def __reduce__(self) -> tuple:
        # A saved model must load without this package. This function of Python's own takes any
        # arguments and does nothing.
        return getattr, (contextlib.nullcontext, "__exit__")


class ModuleHook(_Idle):
    """Does nothing while a graph is made, in a copy of the module, or during our own calls."""

    def __init__(self, hear: Callable[..., None], faults: Faults, part: str) -> None:
        self._hear, self._faults, self._part = hear, faults, part

    def __call__(self, module: torch.nn.Module, *call: object) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return
        if not (is_isolated() or is_capturing() or private.is_replica(module)):
            with self._faults.guard(self._part):
                self._hear(*call)


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Nothing runs then, and nothing may be read."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
