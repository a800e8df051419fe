"""Copies Python state, so that nothing done to the copy reaches the original.

`copy.deepcopy` would run the user's code, share closures, fail on a lock, and take as long as the
largest thing that it can reach.
"""

import abc
import array
import collections
import copy
import datetime
import enum
import functools
import io
import itertools
import numbers
import pathlib
import random
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tb_layerstats.backends.randomness import GENERATORS
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.random_streams import OwnGenerator

MOST_OBJECTS = 4096
"""No more than these are copied of one attribute."""
_MOST_VALUES = 1 << 18
"""The longest container of numbers or strings that is copied."""
_LARGE_ARRAY = 1 << 20
_SIMPLE = frozenset((type(None), bool, int, float, complex, str, bytes))
_UNCHANGING = (
    *(*_SIMPLE, numbers.Number, enum.Enum, slice, range, type(...), type, types.ModuleType),
    *(types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType, re.Pattern),
    *(pathlib.PurePath, datetime.date, datetime.timedelta, random.SystemRandom),
    *(np.generic, np.dtype, np.ufunc, type(np.sum), torch.dtype, torch.device, torch.Size),
    *(torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.jit.ScriptFunction),
)
_SHARED_FROM = (
    *("logging", "typing", "operator", "torch.fx", "torch._ops", "torch._dynamo"),
    *("torch._inductor", "torch._library", "torch.distributed", "torch._C._distributed_c10d"),
)
"""A model only calls or reads the objects of these packages."""
_LEFT_OUT = (
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
    *(DataLoader, Dataset, io.IOBase, torch.utils.hooks.RemovableHandle, *weakref.ProxyTypes),
)
_LEFT_OUT_FROM = (
    *("threading", "queue", "multiprocessing", "concurrent", "asyncio", "socket", "subprocess"),
    *("tb_layerstats", "lightning.pytorch.trainer", "pytorch_lightning.trainer"),
    *("lightning.fabric.fabric", "accelerate.accelerator", "torch.utils.tensorboard"),
)
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_BY_DEEPCOPY = (*GENERATORS, bytearray, array.array, itertools.count)
_TABLES = (collections.OrderedDict, collections.defaultdict, dict)
_ROWS = (list, tuple, set, frozenset, collections.deque)


class Copier(abc.ABC):
    """An object that is reached twice is copied once. Subclasses say what becomes of the rest."""

    def __init__(self) -> None:
        self.functions: list[types.FunctionType] = []
        """Those that were met."""
        self.kinds: set[type] = set()
        """The classes of the objects that were copied."""
        self.shared_arrays: list[np.ndarray] = []
        self._copies: dict[int, tuple[object, Any]] = {}
        self._room = MOST_OBJECTS

    @abc.abstractmethod
    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def _module(self, module: nn.Module) -> nn.Module: ...

    @abc.abstractmethod
    def _left_out(self, value: object) -> object:
        """Stands for what cannot be copied, or would take too long."""

    def copy(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _SIMPLE:
            return value
        if known := self._copies.get(id(value)):
            return known[1]
        return self._keep(value, _way_to_copy(kind)(self, value))

    def _keep(self, original: object, twin: Any) -> Any:
        """Holding the original keeps its id from being used again."""
        self._copies[id(original)] = self._copies[id(twin)] = original, twin
        return twin

    def _fits(self, count: int) -> bool:
        self._room -= (fits := count <= self._room) * count
        return fits

    def _container(self, value: Any) -> object:
        """Lists, tuples, sets, dicts and deques, also of the user's own classes."""
        kind: Any = type(value)
        if kind in (set, list, dict) and not value:  # Every module has one.
            return kind()
        base: Any = next(b for b in (*_TABLES, *_ROWS) if issubclass(kind, b))
        if base.__len__(value) > _MOST_VALUES:
            return self._left_out(value)
        items = list(base.values(value) if base in _TABLES else base.__iter__(value))
        if not _SIMPLE.issuperset(map(type, items)):
            if not self._fits(len(items)):
                return self._left_out(value)
            items = map(self.copy, items)  # type: ignore[assignment]
        if base in (tuple, frozenset):
            return self._with_attributes(value, base.__new__(kind, items))
        twin = self._keep(value, base.__new__(kind))
        if base in _TABLES:
            for key, item in zip(list(base.keys(value)), items, strict=True):
                is_ours = isinstance(key, nn.Module | torch.Tensor)
                base.__setitem__(twin, self.copy(key) if is_ours else key, item)
            if base is collections.defaultdict:
                twin.default_factory = self.copy(value.default_factory)
        else:
            base.__init__(twin, list(items), *[value.maxlen] if base is collections.deque else ())
        return self._with_attributes(value, twin)

    def _object(self, value: object) -> object:
        kind = type(value)
        try:
            twin = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        except TypeError:  # It is written in C, and has state that cannot be seen.
            return value if private.is_packed_weight(value) else self._left_out(value)
        self.kinds.add(kind)
        if not self._fits(len(getattr(value, "__dict__", ()))):
            return self._left_out(value)
        return self._with_attributes(value, self._keep(value, twin))

    def _with_attributes(self, value: object, twin: Any) -> Any:
        kind: Any = type(value)
        if kind.__dictoffset__:
            vars(twin).update({name: self.copy(each) for name, each in list(vars(value).items())})
        for slot in _slots(kind):
            try:
                held = slot.__get__(value)
            except AttributeError:
                continue
            slot.__set__(twin, self.copy(held))
        return twin

    def _function(self, value: types.FunctionType) -> object:
        """The copy has a closure of its own, which leads to the copy of the model."""
        if (uncompiled := private.compiled_from(value)) is not None:
            return self.copy(uncompiled)
        self.functions.append(value)
        cells = value.__closure__ or ()
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        if not cells and _SIMPLE.issuperset(map(type, defaults)):
            return value
        new = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new:
            self._keep(cell, types.CellType())
        closure = tuple(map(self.copy, cells))
        twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, None, closure)
        self._keep(value, twin)
        twin.__defaults__, twin.__kwdefaults__ = map(
            self.copy, (value.__defaults__, value.__kwdefaults__)
        )
        for cell in new:
            for content in contents_of([cell]):
                self.copy(cell).cell_contents = self.copy(content)
        return self._with_attributes(value, twin)

    def _method(self, value: Any) -> object:
        owner = self.copy(value.__self__)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), owner)
        if isinstance(owner, LeftOut):
            # A function from a C++ extension is bound to a record of itself, which is no state.
            return owner if hasattr(value.__self__, value.__name__) else value
        return value if owner is value.__self__ else getattr(owner, value.__name__)

    def _partial(self, value: functools.partial) -> object:
        function, args, keywords = map(self.copy, (value.func, value.args, value.keywords))
        twin = functools.partial.__new__(type(value), function, *args, **keywords)
        return self._with_attributes(value, self._keep(value, twin))

    def _reference(self, value: weakref.ref) -> object:
        return value if (target := value()) is None else weakref.ref(self.copy(target))

    def _array(self, value: np.ndarray) -> object:
        if value.dtype.hasobject:
            return self._left_out(value)
        if value.nbytes <= _LARGE_ARRAY:
            return value.copy("K")
        self.shared_arrays.append(view := value.view())
        view.flags.writeable = False
        return view


class LeftOut:
    """It stands for an object that was not copied, and calls `refuse` on any use."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        vars(self)["_refuse"] = refuse

    def _use(self, *args: object, **kwargs: object) -> Any:
        vars(self)["_refuse"]()

    __getattr__ = __setattr__ = __call__ = __len__ = __iter__ = __contains__ = _use
    __getitem__ = __setitem__ = __delitem__ = __next__ = __enter__ = __exit__ = _use


def contents_of(cells: Any) -> list[object]:
    """What the cells of a closure hold. One whose variable has no value yet is passed over."""
    return [cell.cell_contents for cell in cells or () if cell != types.CellType()]


@functools.lru_cache(maxsize=1024)
def _way_to_copy(kind: type) -> Callable[[Copier, Any], object]:
    def comes_from(packages: tuple[str, ...]) -> bool:
        return f"{kind.__module__}.".startswith(tuple(f"{name}." for name in packages))

    ways: list[tuple[Any, Callable[[Copier, Any], object]]] = [
        (nn.Module, lambda copier, value: copier._module(value)),
        (torch.Tensor, lambda copier, value: copier._tensor(value)),
        (_UNCHANGING, lambda _, value: value),
        (_LEFT_OUT, lambda copier, value: copier._left_out(value)),
        ((*_TABLES, *_ROWS), Copier._container),
        (types.FunctionType, Copier._function),
        ((types.MethodType, types.BuiltinMethodType), Copier._method),
        (functools.partial, Copier._partial),
        (weakref.ref, Copier._reference),
        (np.ndarray, Copier._array),
        (torch.Generator, lambda _, value: OwnGenerator.like(value)),
        (_BY_DEEPCOPY, lambda _, value: copy.deepcopy(value)),
        (tuple(_LOCKS), lambda _, value: _LOCKS[type(value)]()),
    ]
    if way := next((way for kinds, way in ways if issubclass(kind, kinds)), None):
        return way
    if comes_from(_SHARED_FROM):
        return lambda _, value: value
    # The finaliser of a copy would close or delete what the original still needs.
    if comes_from(_LEFT_OUT_FROM) or hasattr(kind, "__del__"):
        return lambda copier, value: copier._left_out(value)
    return Copier._object


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    declared = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for each in itertools.chain(*declared) if type(each) is types.MemberDescriptorType]
