"""Module hooks that may stay on a model while it is compiled, copied, saved and scripted."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.own_calls import is_isolated
from tb_layerstats.backends.torch.model.replicas import this_thread
from tb_layerstats.faults import Faults

_placed: "weakref.WeakValueDictionary[int, ModuleHook]" = weakref.WeakValueDictionary()
"""Our hooks, by their keys in the modules' tables."""


class ModuleHook:
    """Calls `hear` with what a hook gets, for the program's own calls of the module."""

    def __init__(self, hear: Callable[..., None], faults: Faults, part: str) -> None:
        self._hear, self._faults, self._part = hear, faults, part
        self._handle: RemovableHandle | None = None
        self.is_paused = False
        """A compiled graph would notice if the hook were taken off and put back."""

    def __call__(self, module: torch.nn.Module, *call: object) -> None:
        if torch.compiler.is_compiling() or self.is_paused:
            return
        try:
            if is_real() and (this_thread.replica or not private.is_replica(module)):
                self._hear(*call)
        except Exception as error:
            self._faults.report(self._part, error)

    def before(self, module: torch.nn.Module) -> "ModuleHook":
        """`hear` will get the arguments and the keywords."""
        return self._place(module.register_forward_pre_hook(self, with_kwargs=True))

    def after(self, module: torch.nn.Module, with_kwargs: bool = False) -> "ModuleHook":
        """`hear` will get the arguments, the keywords if asked for, and the result."""
        return self._place(module.register_forward_hook(self, with_kwargs=with_kwargs))

    def remove(self) -> None:
        if handle := self._handle:
            self._handle, self.is_paused = None, True  # Another thread may be about to call it.
            handle.remove()
            del _placed[handle.id]
            for table in private.tables_of(handle):
                if not any(key in _placed for key in table):
                    vars(table).pop("__reduce_ex__", None)

    def _place(self, handle: RemovableHandle) -> "ModuleHook":
        """`pickle` and `deepcopy` ask each table how to copy it, so it can leave our hooks out."""
        self._handle, _placed[handle.id] = handle, self
        for table in private.tables_of(handle):
            vars(table)["__reduce_ex__"] = functools.partial(_without_ours, weakref.ref(table))
        return self


def on_gradient(tensor: torch.Tensor, hear: Callable[..., None], *arguments: object) -> None:
    """Calls `hear(*arguments, gradient)` if the tensor is backpropagated."""
    tensor.register_hook(unserializable_hook(functools.partial(hear, *arguments)))


def _without_ours(table: "weakref.ref[OrderedDict]", protocol: int) -> tuple:
    theirs = [item for item in (table() or OrderedDict()).items() if item[0] not in _placed]
    return OrderedDict, (), None, None, iter(theirs)


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Takes all of our hooks off for a while, since TorchScript and export would compile them."""
    handles = [hook._handle for hook in _placed.values() if hook._handle]
    tables = [(table, dict(table)) for each in handles for table in private.tables_of(each)]
    for handle in handles:
        handle.remove()
    try:
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)


def is_real() -> bool:
    """False during our own calls, and while PyTorch only traces, transforms or records code."""
    return not (private.in_trace() or is_capturing() or is_isolated())


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Nothing runs then, and nothing may be read."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
