"""Wraps attributes of other libraries for as long as any thread needs that."""

import contextlib
import importlib.machinery
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

Place = tuple[object, str, Callable[[Any], Any]]
"""A class or module, the name of an attribute, and a function that wraps its value."""


class SharedPatch:
    """The first thread to enter applies it, and the last to leave puts everything back."""

    def __init__(self, places: Callable[[], list[Place]]) -> None:
        self._places = places
        self._lock = threading.Lock()
        self._users = 0
        self._applied: list[tuple[object, str, Any, Any]] = []

    @property
    def is_applied(self) -> bool:
        """A wrapper that another library has wrapped in turn cannot be removed, and asks this."""
        return self._users > 0

    @contextlib.contextmanager
    def applied(self, afresh: bool = False) -> Iterator[None]:
        """With `afresh`, it also wraps the places that have appeared since the first entered."""
        with self._lock:
            done = {(id(owner), name) for owner, name, _, _ in self._applied} if afresh else set()
            for owner, name, wrap in self._places() if afresh or not self._users else ():
                if (id(owner), name) not in done:
                    done.add((id(owner), name))
                    original = vars(owner)[name]
                    setattr(owner, name, wrapped := wrap(original))
                    self._applied.append((owner, name, original, wrapped))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._applied and not self._users:
                    owner, name, original, wrapped = self._applied.pop()
                    if vars(owner)[name] is wrapped:  # Otherwise someone has wrapped it in turn.
                        setattr(owner, name, original)

    def renew(self) -> None:
        """While it is applied, this wraps the places that have appeared since."""
        with self.applied(afresh=True):
            pass


def definer(cls: type, name: str) -> type:
    """The class from which `cls` has that attribute."""
    return next(each for each in cls.__mro__ if name in vars(each))


@contextlib.contextmanager
def after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` if the module is imported meanwhile, so that we need not import it."""

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: types.ModuleType) -> None:
            super().exec_module(module)
            action()

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            spec = importlib.machinery.PathFinder.find_spec(name, path) if wanted == name else None
            if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
                spec.loader = Loader(name, spec.loader.path)
                return spec
            return None

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The program may have set the list anew.
            sys.meta_path.remove(finder)


class Attribute:
    """Sets an instance's attribute for a while. Every step uses it, and a generator is slower."""

    def __init__(self, owner: object, name: str, value: object) -> None:
        # Keras's `__setattr__` is slow and tracks what it is given, so this goes through `vars`.
        self._all, self._name, self._value = vars(owner), name, value

    def __enter__(self) -> None:
        self._before = {self._name: self._all[self._name]} if self._name in self._all else {}
        self._all[self._name] = self._value

    def __exit__(self, *_: object) -> None:
        del self._all[self._name]
        self._all.update(self._before)
