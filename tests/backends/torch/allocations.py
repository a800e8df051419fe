"""Counts the bytes of the tensors that are made inside it, also on the device `meta`."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live = self.peak = self.operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        result = func(*args, **(kwargs or {}))
        known = {id(each) for each in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in known:
                known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, size):
        self.live -= size


def _storages(nest):
    tensors = (each for each in tree_leaves(nest) if isinstance(each, torch.Tensor))
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]
