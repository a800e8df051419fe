"""Gives the user's layers and losses copies of their Python state while they run for us.

A stateless scope covers Keras's variables only. A layer may also count its calls, fill a cache or
draw on a generator. Its code names what it can reach, so nothing else has to be copied.
"""

import collections
import contextlib
import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from tb_layerstats.backends import randomness
from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.tf_interop import is_tensorflows, tensorflow
from tb_layerstats.backends.user_code import is_users, names_used

_ENTRANCES = frozenset(
    """
    __call__ call compute_mask get_initial_state compute_loss compute_metrics train_step test_step
    update_state result
    """.split()  # noqa: SIM905
)
"""The methods through which Keras enters the user's classes."""
_FRAMEWORKS = ("keras", "tensorflow", "torch", "jax", "builtins", "tb_layerstats")
_NEVER_COPIED = frozenset(("torch", "threading", "queue", "tb_layerstats"))
_OWNERS = (keras.Layer, keras.Loss, keras.Metric)
_TABLES = (collections.OrderedDict, collections.defaultdict, collections.Counter, dict)
_ROWS = (list, set, collections.deque, tuple)
_SIMPLE = frozenset((type(None), bool, int, float, str, bytes))
Copy = Callable[[Any], Any]


class PythonState:
    """Finds where the code of these models keeps state. Make one for each function that runs it."""

    def __init__(self, models: Iterable[object], names: Iterable[str] = ()) -> None:
        """`names` are further attributes to set aside."""
        self._names = {*_ENTRANCES, *names}
        self._owners: dict[int, object] = {}
        """The objects that stay themselves, and whose attributes are exchanged."""
        self._spaces: list[Any] = []
        """The attributes of every object, class and module that the code can reach."""
        self._slots: dict[tuple[int, str], object] = {}
        """Closures, default arguments and classes' generators, by their owner's id and name."""
        self._globals: dict[tuple[int, str], dict[str, object]] = {}
        self._seen: dict[int, object] = {}
        waiting = list(models)
        waiting += keras.tree.flatten([getattr(model, "loss", None) for model in waiting])
        self._owners |= {id(x): x for x in waiting if _is_plain(x)}
        while waiting:
            while waiting:
                if id(each := waiting.pop()) not in self._seen:
                    self._seen[id(each)] = each
                    waiting += self._reached_from(each)
            named = (space[name] for space in self._spaces for name in space.keys() & self._names)
            waiting = [each for each in named if id(each) not in self._seen]
        self._note_shared_generators()
        self._seen, self._spaces = {}, []

    @contextlib.contextmanager
    def set_aside(self, copy_other: Copy = lambda value: value) -> Iterator[None]:
        """`copy_other` gets the values that are not Python's or NumPy's, such as tensors."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(randomness.own_python_streams())
            copier = _Copier(self._names, self._owners, copy_other, stack)
            for owner in self._owners.values():
                attributes = vars(owner)
                own = {name: attributes[name] for name in attributes.keys() & self._names}
                stack.callback(self._put_back, owner, own, getattr(owner, "built", True))
                attributes.update({name: copier.copy(value) for name, value in own.items()})
            for (_, name), owner in self._slots.items():
                stack.callback(setattr, owner, name, value := getattr(owner, name))
                setattr(owner, name, copier.copy(value))
            for (_, name), space in self._globals.items():
                stack.callback(space.__setitem__, name, value := space[name])
                space[name] = copier.copy(value)
            yield

    def _put_back(self, owner: object, own: dict[str, object], was_built: bool) -> None:
        attributes = vars(owner)
        if getattr(owner, "built", True) == was_built:  # A layer needs what `build` has set.
            for name in (attributes.keys() & self._names) - own.keys():
                del attributes[name]
        else:
            own = {name: value for name, value in own.items() if value is not None}
        attributes.update(own)

    def _reached_from(self, value: Any) -> Iterable[object]:
        if type(value) in _SIMPLE:
            return ()
        if isinstance(value, types.FunctionType):
            return self._named_by(value)
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, (dict, *_ROWS)):
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, _OWNERS):
            return self._parts_of(value)
        if isinstance(value, type) and value.__module__.partition(".")[0] not in _FRAMEWORKS:
            if issubclass(value, _OWNERS) or is_users(value):
                self._spaces.append(vars(value))
                return value.__bases__
        elif _is_plain(value) or (isinstance(value, types.ModuleType) and is_users(value)):
            self._spaces.append(vars(value))
            return [type(value)]
        elif is_tensorflows(value, "types.experimental.PolymorphicFunction"):
            return [value.python_function]
        return ()

    def _parts_of(self, owner: Any) -> Iterable[object]:
        self._owners[id(owner)] = owner
        self._spaces.append(vars(owner))
        # Keras's own classes call what they were given, as `Lambda` does.
        self._names.update(name for name, value in vars(owner).items() if _is_own_callable(value))
        return type(owner), *(private.sublayers(owner) if isinstance(owner, keras.Layer) else ())

    def _named_by(self, function: types.FunctionType) -> Iterable[object]:
        wrapped = [inspect.unwrap(function)]
        is_method = "." in function.__qualname__
        if (function.__module__ or "").partition(".")[0] in _FRAMEWORKS:
            return wrapped
        if not (is_method or is_users(function)):
            return wrapped
        self._names |= (names := names_used(function.__code__))
        if not is_users(function):
            return wrapped
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        slots: list[tuple[object, str]] = [(cell, "cell_contents") for cell in cells]
        slots += [(function, "__defaults__"), (function, "__kwdefaults__")]
        self._slots |= {(id(owner), name): owner for owner, name in slots}
        space = function.__globals__
        self._note_generators(space, names)
        named = [space[name] for name in names & space.keys()]
        # A global container may be all of the data, and is none of the model's state.
        named = [each for each in named if not isinstance(each, (dict, *_ROWS))]
        return *wrapped, *named, *(getattr(owner, name) for owner, name in slots)

    def _note_shared_generators(self) -> None:
        """Of what modules and classes hold, nothing else is set aside."""
        for each in self._seen.values():
            if isinstance(each, types.ModuleType) and is_users(each):
                self._note_generators(vars(each), self._names)
            elif isinstance(each, type) and is_users(each):
                names = vars(each).keys() & self._names
                self._slots |= {(id(each), n): each for n in names if _draws(vars(each)[n])}

    def _note_generators(self, space: dict[str, object], names: Iterable[str]) -> None:
        for name in space.keys() & names:
            if _draws(space[name]):
                self._globals[id(space), name] = space


class _Copier:
    def __init__(
        self, names: set[str], owners: dict[int, object], other: Copy, stack: contextlib.ExitStack
    ) -> None:
        self._names, self._other, self._stack = names, other, stack
        self._copies: dict[int, Any] = dict(owners)
        self._originals: list[object] = []
        """Holding them keeps their ids from being used again."""

    def copy(self, value: Any) -> Any:
        if type(value) in _SIMPLE or isinstance(value, (*_OWNERS, keras.Variable)):
            return value
        if id(value) not in self._copies:
            self._originals.append(value)
            self._copies[id(value)] = value  # This ends a circle of references.
            self._copies[id(value)] = self._copied(value)
        return self._copies[id(value)]

    def _copied(self, value: Any) -> object:
        if randomness.draws(value):
            return randomness.routed(value)
        if isinstance(value, np.ndarray):
            return value.copy() if value.flags.writeable else value
        if isinstance(value, bytearray | itertools.count):
            return copy.copy(value)
        if isinstance(value, (dict, *_ROWS)):
            return self._container(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            return functools.partial(
                self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords)
            )
        if _is_plain(value):
            is_namespace = type(value) is types.SimpleNamespace
            twin = types.SimpleNamespace() if is_namespace else object.__new__(type(value))
            self._copies[id(value)] = twin
            for name, each in list(vars(value).items()):
                vars(twin)[name] = self.copy(each) if name in self._names else each
            return twin
        if is_tensorflows(value, "random.Generator", "Variable"):
            self._keep_variable(getattr(value, "state", value))
        return self._other(value)

    def _container(self, value: Any) -> object:
        """Keras and TensorFlow wrap containers in classes that report to the layer."""
        base: Any = next(base for base in (*_TABLES, *_ROWS) if isinstance(value, base))
        is_wrapper = type(value).__module__.startswith(("keras.", "tensorflow."))
        if base is tuple:
            items = [*map(self.copy, value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return tuple(items) if is_wrapper else tuple.__new__(type(value), items)
        if not is_wrapper:
            twin = copy.copy(value)
        elif base is collections.defaultdict:
            twin = base(value.default_factory)
        else:
            twin = base()
        if base in _TABLES:
            for key, item in list(value.items()):
                twin[key] = self.copy(item)
        else:
            twin.clear()
            (twin.update if base is set else twin.extend)([*map(self.copy, list(value))])
        return twin

    def _keep_variable(self, variable: Any) -> None:
        """A trace captures TensorFlow's own variables, so these are put back and not copied."""
        if tensorflow().executing_eagerly() and not hasattr(variable, "values"):
            self._stack.callback(variable.assign, variable.read_value())


def _is_plain(value: object) -> bool:
    """Whether it is an object of the user's whose attributes are all of its state."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    is_simple = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    bases = (base.__module__.partition(".")[0] for base in kind.__mro__[:-1])
    is_ordinary = is_simple and bool(kind.__dictoffset__) and is_users(kind)
    return is_ordinary and _NEVER_COPIED.isdisjoint(bases) and not _is_keras(value)


def _draws(value: object) -> bool:
    return randomness.draws(value) or is_tensorflows(value, "random.Generator")


def _is_keras(value: object) -> bool:
    return isinstance(value, (*_OWNERS, keras.Optimizer, keras.callbacks.Callback))


def _is_own_callable(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_own_callable(value.func)
    if isinstance(value, types.MethodType):
        return _is_own_callable(value.__func__)
    if isinstance(value, types.FunctionType):
        return is_users(value)
    return callable(value) and _is_plain(value)
