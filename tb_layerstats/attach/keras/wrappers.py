"""Wraps `fit()`, and notices training that goes past it. The back end loads with the first fit."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import keras

from tb_layerstats.attach.session import Session
from tb_layerstats.backends.keras import recorders
from tb_layerstats.backends.keras.sources import making
from tb_layerstats.backends.patch import Place, SharedPatch, definer

if TYPE_CHECKING:
    from tb_layerstats.attach.keras.runs import KerasRuns

Method = Callable[..., Any]

_WITH_RECORDER = (
    "Put `with tb_layerstats.Recorder(log_dir, model) as recorder:` around the loop, and call "
    "recorder.observe(gradients, variables) before each update and recorder.step() after it."
)
_WITH_FIT = "Move the step into the model's train_step(), and call fit()."


@contextlib.contextmanager
def wrapped(session: Session) -> Iterator[None]:
    wrappers = _Wrappers(session)
    with contextlib.ExitStack() as stack:
        stack.callback(wrappers.close)
        stack.enter_context(SharedPatch(wrappers.places).applied())
        with session.guard("noting the program's lines", "Findings will have fewer"):
            stack.enter_context(making.noting())
        if keras.backend.backend() == "torch":
            from tb_layerstats.attach.keras.torch_optim import hearing_updates

            tell = functools.partial(wrappers.tell_of_loop, "with an optimizer of torch.optim")
            stack.enter_context(hearing_updates(session, tell))
        stack.enter_context(session.when_idle(wrappers.report))
        recorders.adopters.append(adopt := lambda *given: wrappers.runs.adopt_recorder(*given))
        stack.callback(recorders.adopters.remove, adopt)
        yield


class _Wrappers:
    """`functools.wraps` gives each wrapper Keras's module name, so AutoGraph leaves it alone."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runs: dict[int, KerasRuns] = {}
        """By process, as a forked child leaves its parent's runs alone."""
        self._fits: list[contextlib.ExitStack] = []
        """Those under way, in any thread. What is entered in one lasts until its end."""
        self._thread = threading.local()
        self._is_closed = False

    @property
    def runs(self) -> "KerasRuns":
        from tb_layerstats.attach.keras.runs import KerasRuns

        if os.getpid() not in self._runs:
            self._runs[os.getpid()] = KerasRuns(self._session)
        return self._runs[os.getpid()]

    def places(self) -> list[Place]:
        methods = [
            (keras.Model, "fit", self._fit),
            (keras.callbacks.CallbackList, "on_train_begin", self._on_train_begin),
            (keras.Model, "train_on_batch", self._train_on_batch),
            (keras.optimizers.Optimizer, "apply", self._apply),
        ]
        return [(definer(owner, name), name, wrap) for owner, name, wrap in methods]

    def report(self) -> None:
        if runs := self._runs.get(os.getpid()):
            runs.report()

    def close(self) -> None:
        self._is_closed = True
        if runs := self._runs.pop(os.getpid(), None):
            runs.close()

    def _fit(self, original: Method) -> Method:
        @functools.wraps(original)
        def fit(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
            with self._under_way() as stack:
                self._thread.beginning = model, stack
                stack.callback(vars(self._thread).clear)
                return original(model, *args, **kwargs)

        return fit

    def _on_train_begin(self, original: Method) -> Method:
        """Here the callbacks have one form, however they were given, and Keras has decided how to
        call them."""

        @functools.wraps(original)
        def on_train_begin(
            callbacks: keras.callbacks.CallbackList, *args: Any, **kwargs: Any
        ) -> Any:
            if (beginning := vars(self._thread).pop("beginning", None)) and not self._is_closed:
                model, stack = beginning
                with self._session.guard("watching fit()", "The model is not watched"):
                    stack.enter_context(self.runs.watching(model, callbacks))
            return original(callbacks, *args, **kwargs)

        return on_train_begin

    def _train_on_batch(self, original: Method) -> Method:
        @functools.wraps(original)
        def train_on_batch(*args: Any, **kwargs: Any) -> Any:
            self.tell_of_loop("with train_on_batch()", "Call fit() in its place.")
            with self._under_way():
                return original(*args, **kwargs)

        return train_on_batch

    def _apply(self, original: Method) -> Method:
        cure = _WITH_RECORDER if keras.backend.backend() == "tensorflow" else _WITH_FIT

        @functools.wraps(original)
        def apply(*args: Any, **kwargs: Any) -> Any:
            if self.is_outside_fit:
                self.tell_of_loop("in a loop of its own", cure, not _is_traced(args[1:], kwargs))
            return original(*args, **kwargs)

        return apply

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as stack:
            self._fits.append(stack)
            stack.callback(self._fits.remove, stack)
            yield stack

    @property
    def is_outside_fit(self) -> bool:
        return not (self._fits or self._is_closed)

    def tell_of_loop(self, how: str, cure: str = _WITH_FIT, is_one_step: bool = True) -> None:
        if self.is_outside_fit and not recorders.networks:
            reason = (
                f"this program trains a Keras model {how}, and without an edit only fit() can be "
                f"watched. {cure}"
            )
            self._session.cannot_watch(reason, is_one_step)


def _is_traced(*arguments: object) -> bool:
    """Whether an update with these arguments goes into a graph, which Python will not see run."""
    backend = keras.backend.backend()
    if backend == "jax":
        tracer = sys.modules["jax"].core.Tracer
        return any(isinstance(each, tracer) for each in keras.tree.flatten(arguments))
    return backend == "tensorflow" and not sys.modules["tensorflow"].executing_eagerly()
