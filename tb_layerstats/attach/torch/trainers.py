"""Lets our callbacks hear Lightning's and Transformers' trainers, without being among their own.

So the trainer's list of callbacks, and whatever it saves of them, stays as it is.
"""

import contextlib
import functools
import importlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tb_layerstats.attach.session import Session
from tb_layerstats.attach.torch.finder import Finder
from tb_layerstats.backends.patch import SharedPatch, after_import
from tb_layerstats.backends.torch import private
from tb_layerstats.lines import Line, user_line

_PART = "following the trainer"
_CALLBACKS = "tb_layerstats.backends.torch.trainers."
_Function = Callable[..., Any]


@contextlib.contextmanager
def following_trainers(session: Session, finder: Finder) -> Iterator[None]:
    trainers = _Trainers(session, finder)
    wraps: dict[tuple[str, ...], _Function]
    wraps = dict.fromkeys(private.LIGHTNING_EVENTS, trainers.wrap_lightning)
    wraps[private.TRANSFORMERS_EVENTS] = trainers.wrap_transformers
    with contextlib.ExitStack() as stack:

        def apply(place: tuple[str, ...]) -> None:
            with session.guard(_PART, "Its model is watched as in a loop of your own"):
                owner = functools.reduce(getattr, place[1:-1], sys.modules[place[0]])
                patch = SharedPatch(lambda: [(owner, place[-1], wraps[place])])
                stack.enter_context(patch.applied())

        for place in wraps:
            if place[0] in sys.modules:
                apply(place)
            else:
                stack.enter_context(after_import(place[0], functools.partial(apply, place)))
        yield


class _Trainers:
    def __init__(self, session: Session, finder: Finder) -> None:
        self._session, self._finder = session, finder
        self._callbacks: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        """By the trainer, while it trains."""
        self._lines: weakref.WeakKeyDictionary[object, Line | None] = weakref.WeakKeyDictionary()
        """Where each trainer of Transformers was made."""

    def wrap_lightning(self, original: _Function) -> _Function:
        @functools.wraps(original)
        def call_hooks(trainer: Any, event: str, *args: Any, **kwargs: Any) -> Any:
            if event == "on_train_start":  # The others may still change the weights.
                result = original(trainer, event, *args, **kwargs)
                with self._session.guard(_PART, "Its model is not recorded"):
                    model = trainer.lightning_module
                    if _is_tuning():
                        self._finder.leave(model)
                    elif callback := self._begin(trainer, model, "lightning"):
                        callback.on_train_start(trainer, model)
                return result
            callback = self._callbacks.get(trainer)
            # An epoch's end is told a second time, to the callbacks that save and stop.
            if callback and event in callback.events and not kwargs.get("monitoring_callbacks"):
                with self._session.guard(_PART):
                    self._tell_lightning(callback, trainer, event, args)
            return original(trainer, event, *args, **kwargs)

        return call_hooks

    def wrap_transformers(self, original: _Function) -> _Function:
        @functools.wraps(original)
        def call_event(
            handler: Any, event: str, args: Any, state: Any, *rest: Any, **more: Any
        ) -> Any:
            control = original(handler, event, args, state, *rest, **more)
            if event == "on_init_end":
                with self._session.guard(_PART):
                    self._lines[handler] = user_line()
            elif event == "on_train_begin":
                with self._session.guard(_PART, "Its model is not recorded"):
                    if callback := self._begin(handler, handler.model, "transformers"):
                        parts = ("model", "optimizer", "train_dataloader")
                        given = {name: getattr(handler, name) for name in parts}
                        callback.trainer_line = self._lines.get(handler)
                        callback.on_train_begin(args, state, control, **given)
            elif (callback := self._callbacks.get(handler)) and event in callback.events:
                with self._session.guard(_PART):
                    getattr(callback, event)(args, state, control, **more)
                    if event == "on_train_end":
                        del self._callbacks[handler]
            return control

        return call_event

    def _tell_lightning(self, callback: Any, trainer: Any, event: str, args: tuple) -> None:
        is_end = event in ("on_train_end", "on_exception")
        if is_end and _is_tuning():
            return
        getattr(callback, event)(trainer, trainer.lightning_module, *args)
        if is_end:
            del self._callbacks[trainer]

    def _begin(self, trainer: Any, model: nn.Module, library: str) -> Any:
        """Returns None if the program watches the model itself."""
        self._callbacks.pop(trainer, None)
        if self._finder.is_watched_by_program(model):
            return None
        self._callbacks[trainer] = callback = _callback_class(library)()
        callback.follow = self._finder.follow_trainer
        return callback


@functools.cache
def _callback_class(library: str) -> type:
    base: Any = importlib.import_module(_CALLBACKS + library).LayerStats

    class Callback(base):
        events = frozenset(name for name in vars(base) if name.startswith("on_"))

        def _watch(self, model: nn.Module, log_dir: str, *facts: Any) -> Any:
            self._watcher = self.follow(model, *facts)
            return self._watcher

    return Callback


def _is_tuning() -> bool:
    """Lightning's tuner tries rates and batch sizes, and then puts the first weights back."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(private.LIGHTNING_TUNERS) for name in modules)
