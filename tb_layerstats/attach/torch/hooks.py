"""Tells of the signs of training anywhere in the process: optimizers, calls and backward passes.

PyTorch's global module hooks will not do: they make `torch.compile` warn and compile anew.

So the making of optimizers is wrapped. Until each has a run, so is `Tensor.backward`, and a
stand-in takes the place of the `_compiled_call_impl` that every module's call reads first.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tb_layerstats.attach.session import Session
from tb_layerstats.backends.patch import SharedPatch
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.hooks import is_real

PART = "finding what the program trains"
_Function = Callable[..., Any]
_lock = threading.RLock()
_thread = threading.local()


class Signs(Protocol):
    def on_optimizer(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
        """An optimizer has been given these parameters."""

    def before_call(self, module: nn.Module) -> None:
        """The module is about to be called, and not by another module. See `hear_rollouts`."""

    def before_backward(self, loss: torch.Tensor) -> None: ...

    def is_new(self, optimizer: Optimizer) -> bool:
        """Whether `before_step` is wanted for the update that is about to be made."""

    def before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None: ...


class _CallNotice:
    """Stands in for the `None` that every module's call looks up first, and leaves no frame."""

    tell: Callable[[nn.Module], None] | None = None
    hears_rollouts = False

    @private.never_compiled
    def __get__(self, module: nn.Module | None, kind: object = None) -> None:
        if torch.compiler.is_compiling() or not (tell := self.tell):
            return
        if not (torch.is_grad_enabled() or self.hears_rollouts):
            return
        compiler = private.set_compiler(None)
        try:
            if module is not None and private.is_outermost_call(sys._getframe(1)):
                tell(module)
        finally:
            private.set_compiler(compiler)


_NOTICE = _CallNotice()


class GlobalHooks:
    """New optimizers are always heard. The rest is heard only between `listen` and `rest`."""

    def __init__(self, signs: Signs, session: Session) -> None:
        self._signs, self._session = signs, session
        self._lasting = contextlib.ExitStack()
        self._listening: contextlib.ExitStack | None = None
        self._is_closed = False
        places = [
            (Optimizer, "add_param_group", functools.partial(self._made, slice(-1, None))),
            (Optimizer, "__setstate__", functools.partial(self._made, slice(None))),
        ]
        self._lasting.enter_context(SharedPatch(lambda: [*places]).applied())
        self._backward = SharedPatch(lambda: [(torch.Tensor, "backward", self._wrap_backward)])

    def listen(self) -> None:
        if self._listening or self._is_closed:
            return
        stack = self._listening = contextlib.ExitStack()
        stack.enter_context(self._backward.applied())
        stack.callback(register_optimizer_step_pre_hook(self._before_any_step).remove)
        _NOTICE.tell = self._before_call
        private.set_call_notice(_NOTICE)

    def hear_rollouts(self, hears: bool) -> None:
        """Whether calls without gradients are told too."""
        _NOTICE.hears_rollouts = hears

    def rest(self) -> None:
        """It must not be called from an optimizer's hook, as PyTorch is going through those."""
        stack, self._listening = self._listening, None
        if stack:
            stack.close()
            _NOTICE.tell = None
            private.set_call_notice(None)

    def close(self) -> None:
        self._is_closed = True
        self.hear_rollouts(False)
        self.rest()
        self._lasting.close()

    @private.never_compiled
    def _tell(self, hear: _Function, *arguments: object) -> Any:
        compiler = private.set_compiler(None)
        try:
            is_ours = getattr(_thread, "is_busy", False) or not is_real()
            if self._is_closed or is_ours or private.in_backward():
                return None
            _thread.is_busy = True
            try:
                with _lock, self._session.guard(PART):
                    return hear(*arguments)
            finally:
                _thread.is_busy = False
        finally:
            private.set_compiler(compiler)

    def _before_call(self, module: nn.Module) -> None:
        self._tell(self._signs.before_call, module)

    def _made(self, new: slice, original: _Function) -> _Function:
        def tell(optimizer: Optimizer) -> None:
            parameters = [p for group in optimizer.param_groups[new] for p in group["params"]]
            self._signs.on_optimizer(optimizer, parameters)

        @functools.wraps(original, updated=())
        @private.never_compiled
        def method(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._tell(tell, optimizer)
            return result

        return method

    def _wrap_backward(self, original: _Function) -> _Function:
        @functools.wraps(original)
        @private.never_compiled
        def backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._tell(self._signs.before_backward, loss)
            return original(loss, *args, **kwargs)

        return backward

    @private.never_compiled
    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        """A watcher adds global hooks, so it waits for the optimizer's own, which come next."""
        if torch.compiler.is_compiling() or not self._tell(self._signs.is_new, optimizer):
            return

        @private.never_compiled
        def once(*call: object) -> None:
            handle.remove()
            self._tell(self._signs.before_step, *call)

        handle = optimizer.register_step_pre_hook(once)


def _renew_lock() -> None:
    """The thread that holds it does not live on in a forked child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
