"""Listens in on calls of layers and optimizers, without changing any of them.

Keras has no hooks for these, so their classes' methods are wrapped while anyone listens. Calls
from other threads pass straight through.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from tb_layerstats.backends.keras.primitives import Nest, Tensor, Variable
from tb_layerstats.backends.keras.private import optimizer_variables
from tb_layerstats.backends.patch import SharedPatch, definer


class Call(NamedTuple):
    """A call of a method, which a listener may make, repeat or leave out."""

    owner: Any
    name: str
    args: tuple
    kwargs: dict[str, Any]
    proceed: Callable[[], Nest]

    def argument(self, position: int, name: str) -> Nest:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


Listener = Callable[[Call], Nest]
"""What it returns becomes the call's result."""
Observer = Callable[[Sequence[Tensor], Sequence[Variable], keras.Optimizer], None]
"""Given the gradients, the variables and the optimizer of an update."""


class Method:
    def __init__(self, name: str, classes: Callable[[], list[type]]) -> None:
        self._name = name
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

    def _wrap(self, original: Callable[..., object]) -> Callable[..., object]:
        # `wraps` also gives it Keras's module name, so AutoGraph treats it as before.
        @functools.wraps(original)
        def method(owner: object, *args: object, **kwargs: object) -> object:
            proceed = functools.partial(original, owner, *args, **kwargs)
            for listener, thread in tuple(self._listeners):
                if thread in (None, threading.get_ident()):
                    call = Call(owner, self._name, args, kwargs, proceed)
                    proceed = functools.partial(listener, call)
            return proceed()

        return method


def _defining(name: str, base: type) -> list[type]:
    """The classes in which `base` and its descendants find the method."""
    family = [base]
    for cls in family:
        family += cls.__subclasses__()
    return list({definer(cls, name) for cls in family})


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

    def stateless(call: Call) -> Nest:
        result = functools.cache(call.proceed)
        listener(call._replace(args=call.args[2:], proceed=lambda: result()[0]))
        return result()

    with layer_calls(listener), stateless_calls(stateless):
        yield


def outermost(listener: Listener) -> Listener:
    """Lets the calls pass that are made from inside another."""
    nested = False

    def once(call: Call) -> Nest:
        nonlocal nested
        if nested:
            return call.proceed()
        nested = True
        try:
            return listener(call)
        finally:
            nested = False

    return once


@contextlib.contextmanager
def optimizer_updates(observe: Observer, stateless: bool = False) -> Iterator[None]:
    """Calls `observe(gradients, variables, optimizer)` before each update in this thread.

    With `stateless`, a `stateless_apply` also counts. Variables then read as it was given them.
    """

    @outermost  # A wrapping optimizer hands the same gradients to its inner ones.
    def listener(call: Call) -> Nest:
        optimizer = call.owner
        if call.name == "apply":
            show_update(call, observe)
        elif optimizer.built:
            own, gradients, values = stateless_arguments(call)
            state = [*zip(optimizer.variables, own, strict=False)]
            state += zip(optimizer_variables(optimizer), values, strict=False)
            with keras.StatelessScope(state):
                show_update(call._replace(args=(gradients,), kwargs={}), observe)
        return call.proceed()

    also = stateless_apply_calls(listener) if stateless else contextlib.nullcontext()
    with apply_calls(listener), also:
        yield


def show_update(call: Call, observe: Observer) -> None:
    """Gives `observe` the gradients and the variables of a call of `apply`."""
    gradients, variables = call.argument(0, "grads"), call.argument(1, "trainable_variables")
    if variables is None and call.owner.built:
        variables = optimizer_variables(call.owner)
    # An iterator is left alone: reading it would take it from the optimizer.
    if isinstance(gradients, Sequence) and isinstance(variables, Sequence):
        observe(gradients, variables, call.owner)


def stateless_arguments(call: Call) -> list[list[Tensor]]:
    """The optimizer's values, the gradients and the weights in a call of `stateless_apply`."""
    names = ("optimizer_variables", "grads", "trainable_variables")
    return [call.argument(position, name) for position, name in enumerate(names)]
