"""Lets a copy of a model read the original's tensors, and gives it its own when it writes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tb_layerstats.backends.torch import private

_SMALL = 1 << 16
"""State of up to this many bytes is copied at once, as a custom kernel may write to it unseen."""
REACHES_ITSELF = "it reaches itself through a global variable"
_TO_NUMPY = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


class SharedMemory(TorchFunctionMode):
    """`before` has to see every operation. As a mode, it also sees tensors that go to NumPy.

    `torch._lazy_clone` would change the original: if that is written to or given to NumPy while
    the clone lives, as by another thread, it is the original that moves.
    """

    def __init__(self, refuse: Callable[[str], NoReturn], arrays: list[np.ndarray]) -> None:
        """`arrays` are shared too. They are read-only, which PyTorch does not respect."""
        super().__init__()
        self.unreadable: dict[int, str] = {}
        """By the id of a tensor, why an operation on it would give a wrong result."""
        self._refuse, self._arrays = refuse, arrays
        self._views: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        """Each storage of the original's, which keeps its id while it is held, and the copy's."""
        self._borrowed: dict[int, torch.UntypedStorage] = {}
        """Those of the copy's storages that still lead to the original's memory."""
        self._opaque: set[tuple[type, torch.layout]] = set()

    def share(self, tensor: torch.Tensor, is_weight: bool) -> torch.Tensor:
        """A tensor with the same values, outside autograd."""
        if not _has_storage(tensor):
            self._opaque.add((type(tensor), tensor.layout))
            return tensor.detach()
        storage = tensor.untyped_storage()
        if (key := private.storage_id(storage)) not in self._views:
            if storage.nbytes() <= (0 if is_weight else _SMALL):
                view = private.copy_of_storage(storage)
            else:
                view = private.view_of_storage(storage)
                self._borrowed[private.storage_id(view)] = view
            self._views[key] = storage, view
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(
            self._views[key][1], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def before(self, func: private.Operator, args: tuple, kwargs: dict[str, Any]) -> None:
        for value in _flat(args):
            if id(value) in self.unreadable:
                self._refuse(self.unreadable[id(value)])
        for place, name in _written_by(func):
            for tensor in _flat([args[place] if place < len(args) else kwargs.get(name)]):
                if isinstance(tensor, torch.Tensor):
                    self._before_write(tensor)

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func in _TO_NUMPY:
            self._before_write(args[0])
        return func(*args, **kwargs or {})

    def _before_write(self, tensor: torch.Tensor) -> None:
        if not _has_storage(tensor):
            if (type(tensor), tensor.layout) in self._opaque:
                self._refuse("it writes to a tensor that cannot be copied")
            return
        key = private.storage_id(tensor.untyped_storage())
        if key in self._views:
            self._refuse(REACHES_ITSELF)
        if key in self._borrowed and not private.give_own_memory(self._borrowed.pop(key)):
            self._refuse("it writes to its weights")
        for array in self._arrays:
            if 0 <= tensor.data_ptr() - array.ctypes.data < array.nbytes:
                self._refuse("it writes to a large array")


def _has_storage(tensor: torch.Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj()
    return tensor.layout == torch.strided and not is_odd and private.has_storage(tensor)


def _flat(values: Any) -> Iterator[object]:
    for value in values:
        if type(value) is list:
            yield from value
        else:
            yield value


@functools.cache
def _written_by(func: private.Operator) -> list[tuple[int, str]]:
    """Batch normalisation does not declare that it writes to its running statistics."""
    written = private.written_arguments(func) | {"running_mean", "running_var"}
    return [(at, name) for at, name in enumerate(private.argument_names(func)) if name in written]
