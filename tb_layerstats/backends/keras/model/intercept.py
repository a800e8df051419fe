"""Listens in on calls of layers and optimizers, without changing any of them.

Keras has no hooks for these, so their classes' methods are wrapped while anyone listens. Calls
from other threads pass straight through.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tb_layerstats.backends.keras.private import optimizer_variables
from tb_layerstats.backends.patch import SharedPatch

Listener = Callable[[Any, tuple, dict, Callable[[], Any]], Any]
"""Given the instance, its arguments and a function that makes the call; returns its result."""
Observer = Callable[[Sequence[Any], Sequence[Any], Any], None]
"""Given the gradients, the variables and the optimizer of an update."""


class Method:
    def __init__(self, name: str, classes: Callable[[], list[type]]) -> None:
        self._listeners: list[tuple[Listener, int | None]] = []
        self.patch = SharedPatch(lambda: [(cls, name, self._wrap) for cls in classes()])

    @contextlib.contextmanager
    def listen(self, listener: Listener, all_threads: bool = False) -> Iterator[None]:
        entry = (listener, None if all_threads else threading.get_ident())
        with self.patch.applied():
            self._listeners.append(entry)
            try:
                yield
            finally:
                self._listeners.remove(entry)

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        # `wraps` also gives it Keras's module name, so AutoGraph treats it as before.
        @functools.wraps(original)
        def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            call: Callable[[], Any] = functools.partial(original, instance, *args, **kwargs)
            for listener, thread in tuple(self._listeners):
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


layer_calls = Method("__call__", lambda: [keras.layers.Layer]).listen
stateless_calls = Method("stateless_call", lambda: [keras.layers.Layer]).listen
_IN_STEPS = (
    Method("apply", lambda: _defining("apply", keras.optimizers.Optimizer)),
    Method("update_state", lambda: [keras.metrics.Mean]),
    Method("result", lambda: [keras.metrics.Mean]),
)
apply_calls, mean_updates, mean_results = (method.listen for method in _IN_STEPS)
stateless_apply_calls = Method(
    "stateless_apply", lambda: _defining("stateless_apply", keras.optimizers.Optimizer)
).listen


@contextlib.contextmanager
def wrapped_for_steps() -> Iterator[None]:
    """Inside, listening to optimizers and metrics is cheap enough to do anew at every step."""
    with contextlib.ExitStack() as stack:
        for method in _IN_STEPS:
            # An interrupted `fit()` calls no hook, so its callback may still hold the patch.
            stack.enter_context(method.patch.applied(afresh=True))
        yield


@contextlib.contextmanager
def model_calls(listener: Listener) -> Iterator[None]:
    """As `layer_calls`, but a `stateless_call` also counts, without its state."""

    def stateless(layer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
        results = []

        def outputs() -> Any:
            results.append(call())
            return results[0][0]

        listener(layer, args[2:], kwargs, outputs)
        return results[0]

    with layer_calls(listener), stateless_calls(stateless):
        yield


def outermost_layer_calls(listener: Listener) -> contextlib.AbstractContextManager[None]:
    return layer_calls(outermost(listener))


def outermost(listener: Listener) -> Listener:
    """Lets the calls pass that are made from inside another."""
    nested = False

    def once(instance: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
        nonlocal nested
        if nested:
            return call()
        nested = True
        try:
            return listener(instance, args, kwargs, call)
        finally:
            nested = False

    return once


@contextlib.contextmanager
def optimizer_updates(observe: Observer, stateless: bool = False) -> Iterator[None]:
    """Calls `observe(gradients, variables, optimizer)` before each update in this thread.

    With `stateless`, a `stateless_apply` also counts. Variables then read as it was given them.
    """
    state: list[tuple[Any, Any]] = []

    @outermost  # A wrapping optimizer hands the same gradients to its inner ones.
    def listener(optimizer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
        if given := apply_arguments(optimizer, args, kwargs):
            with keras.StatelessScope(state) if state else contextlib.nullcontext():
                observe(*given, optimizer)
        return call()

    def with_state(optimizer: Any, args: tuple, kwargs: dict, call: Callable[[], Any]) -> Any:
        if not optimizer.built:
            return call()
        own, gradients, values = stateless_arguments(args, kwargs)
        state[:] = zip(optimizer.variables, own, strict=False)
        state.extend(zip(optimizer_variables(optimizer), values, strict=False))
        try:
            return listener(optimizer, (gradients,), {}, call)
        finally:
            state.clear()

    also = stateless_apply_calls(with_state) if stateless else contextlib.nullcontext()
    with apply_calls(listener), also:
        yield


def apply_arguments(
    optimizer: Any, args: tuple, kwargs: dict
) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The gradients and the variables that `apply` was given."""
    given = dict(zip(("grads", "trainable_variables"), args, strict=False)) | kwargs
    gradients, variables = given.get("grads"), given.get("trainable_variables")
    if variables is None and optimizer.built:
        variables = optimizer_variables(optimizer)
    # An iterator is left alone: reading it would take it from the optimizer.
    if isinstance(gradients, Sequence) and isinstance(variables, Sequence):
        return gradients, variables
    return None


def stateless_arguments(args: tuple, kwargs: dict) -> list[Any]:
    """Those of `stateless_apply`: the optimizer's values, the gradients, and the weights."""
    names = ("optimizer_variables", "grads", "trainable_variables")
    return [*args, *(kwargs[name] for name in names[len(args) :])]
