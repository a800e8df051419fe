"""Listens in on layer calls and optimizer updates, without changing any layer or optimizer.

The classes' methods are wrapped while anyone listens, and put back after the last one leaves.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tb_layerstats.capture.private import optimizer_variables

Listener = Callable[[Any, tuple, dict, Callable[[], Any]], Any]
"""Given the instance, its arguments and a function that makes the call; returns its result."""


class _Method:
    def __init__(self, name: str, classes: Callable[[], list[type]]) -> None:
        self._name, self._classes = name, classes
        self._lock = threading.Lock()
        self._listeners: list[tuple[Listener, int | None]] = []
        self._originals: dict[type, Any] = {}

    @contextlib.contextmanager
    def listen(self, listener: Listener, all_threads: bool = False) -> Iterator[None]:
        entry = (listener, None if all_threads else threading.get_ident())
        with self._lock:
            if not self._listeners:
                self._originals = {cls: vars(cls)[self._name] for cls in self._classes()}
                for cls, original in self._originals.items():
                    setattr(cls, self._name, self._wrap(original))
            self._listeners = [*self._listeners, entry]
        try:
            yield
        finally:
            with self._lock:
                self._listeners = [other for other in self._listeners if other is not entry]
                if not self._listeners:
                    for cls, original in self._originals.items():
                        setattr(cls, self._name, original)

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        # `wraps` also gives it Keras's module name, so AutoGraph treats it as before.
        @functools.wraps(original)
        def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            call: Callable[[], Any] = functools.partial(original, instance, *args, **kwargs)
            for listener, thread in self._listeners:
                if thread in (None, threading.get_ident()):
                    call = functools.partial(listener, instance, args, kwargs, call)
            return call()

        return method


def _defining(name: str, base: type) -> list[type]:
    """The classes in which `base` and its descendants find the method."""
    family = [base]
    for cls in family:
        family += cls.__subclasses__()
    return list({next(c for c in cls.__mro__ if name in vars(c)) for cls in family})


layer_calls = _Method("__call__", lambda: [keras.layers.Layer]).listen
_applies = _Method("apply", lambda: _defining("apply", keras.optimizers.Optimizer))


def optimizer_updates(
    observe: Callable[[Sequence[Any], Sequence[Any], Any], None],
) -> contextlib.AbstractContextManager[None]:
    """Calls `observe(gradients, variables, optimizer)` before each update in this thread."""
    nested = False

    def listener(optimizer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
        nonlocal nested
        if nested:  # a wrapping optimizer hands the same gradients to its inner ones
            return call()
        given = dict(zip(("grads", "trainable_variables"), args, strict=False)) | kwargs
        variables = given.get("trainable_variables")
        if variables is None and optimizer.built:
            variables = optimizer_variables(optimizer)
        # An iterator is left alone: reading it would take it from the optimizer.
        if isinstance(given.get("grads"), Sequence) and isinstance(variables, Sequence):
            observe(given["grads"], variables, optimizer)
        nested = True
        try:
            return call()
        finally:
            nested = False

    return _applies.listen(listener)
