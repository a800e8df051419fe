"""Wraps the functions of PyTorch that have no hooks, for as long as any model is watched.

Those are `torch.autograd.backward`, the loss operators, `GradScaler`, the calls of DDP and
`DataParallel`, and the start of scripting and of an export.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tb_layerstats.backends.patch import Place, SharedPatch, after_import
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop.events import Events, Listener
from tb_layerstats.backends.torch.loop.loss_functions import OPERATORS
from tb_layerstats.backends.torch.model import hooks, replicas

_Function = Callable[..., Any]
_audience: "list[weakref.ref[Events]]" = []
_thread = threading.local()


class Wrappers(Listener):
    """From when it is made until watching ends, the wrappers send their events to `events`."""

    part = "wrapping PyTorch's functions"

    def __init__(self, events: Events) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(_PATCH.applied(afresh=True))
        self._stack.enter_context(after_import(private.EXPORT, _PATCH.renew))
        _audience.append(weakref.ref(events))
        self._stack.callback(_audience.remove, _audience[-1])

    def on_close(self) -> None:
        self._stack.close()


def _tell(event: Callable[..., None], *arguments: object) -> None:
    for each in _audience.copy():
        if events := each():
            events.send(event, *arguments)


@torch.compiler.disable
def _send(event: Callable[..., None], *arguments: object) -> None:
    if hooks.is_real():
        _tell(event, *arguments)


def _is_heard(event: Callable[..., None]) -> bool:
    for each in _audience:  # noqa: SIM110  A generator would be slower.
        if (events := each()) and events.hearers[event]:
            return True
    return False


def _wraps(original: _Function, wrapper: _Function) -> _Function:
    """The compiler leaves the wrapper alone, and treats what it calls as it would without us."""
    return functools.wraps(original)(torch.compiler.disable(wrapper, recursive=False))


def _backward(original: _Function) -> _Function:
    def backward(tensors: object, grad_tensors: object = None, *args: Any, **kwargs: Any) -> Any:
        # Checkpointing runs passes within a pass, and a function mode calls this once more.
        if private.in_backward() or getattr(_thread, "is_inside", False) or not hooks.is_real():
            return original(tensors, grad_tensors, *args, **kwargs)
        _tell(Listener.before_autograd, tensors, grad_tensors)
        _thread.is_inside, is_complete = True, False
        try:
            result = original(tensors, grad_tensors, *args, **kwargs)
            is_complete = True
            return result
        finally:
            _thread.is_inside = False
            _tell(Listener.after_autograd, is_complete)

    # Our hooks run inside it, and must not be compiled.
    return functools.wraps(original)(torch.compiler.disable(backward))


def _scale(original: _Function) -> _Function:
    def scale(scaler: torch.amp.GradScaler, outputs: object) -> Any:
        scaled = original(scaler, outputs)
        _send(Listener.on_scale, scaler, scaled)
        return scaled

    return _wraps(original, scale)


def _unscale(original: _Function) -> _Function:
    def unscale_(scaler: torch.amp.GradScaler, optimizer: object, *args: Any, **kwargs: Any) -> Any:
        if _is_heard(Listener.before_unscale):
            _send(Listener.before_unscale, optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    return _wraps(original, unscale_)


def _scaler_step(original: _Function) -> _Function:
    def step(scaler: torch.amp.GradScaler, optimizer: object, *args: Any, **kwargs: Any) -> Any:
        _send(Listener.before_scaler_step, optimizer)
        result = original(scaler, optimizer, *args, **kwargs)
        _send(Listener.after_scaler_step, optimizer)
        return result

    return _wraps(original, step)


def _data_parallel(original: _Function) -> _Function:
    def call(wrapper: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        _send(Listener.on_data_parallel, wrapper)
        return original(wrapper, *args, **kwargs)

    return _wraps(original, call)


def _divided(original: _Function) -> _Function:
    def forward(wrapper: torch.nn.DataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if len(wrapper.device_ids) < 2:  # It calls the module itself.
            return original(wrapper, *args, **kwargs)
        _send(Listener.before_replicas, wrapper, args, kwargs)
        result = original(wrapper, *args, **kwargs)
        _send(Listener.after_replicas, wrapper, args, result)
        return result

    return _wraps(original, forward)


def _replicas(original: _Function) -> _Function:
    def apply(modules: list[torch.nn.Module], *args: Any, **kwargs: Any) -> Any:
        return original(replicas.numbered(modules), *args, **kwargs)

    return _wraps(original, apply)


def _scripting(original: _Function) -> _Function:
    @functools.wraps(original)
    def script(*args: Any, **kwargs: Any) -> Any:
        with hooks.lifted():
            return original(*args, **kwargs)

    return script


@functools.cache
def _loss(name: str, original: _Function) -> _Function:
    """It is made once, since TorchScript knows it by its address."""

    @functools.wraps(original)
    def loss(*args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and not kwargs and type(value) is torch.Tensor:
            event = Listener.on_loss_function if value.requires_grad else Listener.on_bare_loss
            if _is_heard(event):
                _send(event, name, args, value)
        return value

    private.script_as(loss, name)
    return loss


def _places() -> list[Place]:
    scalers = [torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()]
    places: list[Place] = [(torch.autograd, "backward", _backward)]
    places += [(torch.nn.DataParallel, "forward", _divided), (*private.REPLICAS_CALL, _replicas)]
    for module, name in private.SCRIPTING.items():
        if hasattr(owner := sys.modules.get(module), name):
            places.append((owner, name, _scripting))
    for name, wrap in ("scale", _scale), ("unscale_", _unscale), ("step", _scaler_step):
        places += [(kind, name, wrap) for kind in scalers if name in vars(kind)]
    for name in OPERATORS:
        places.append((private.owner_of_loss(name), name, functools.partial(_loss, name)))
    return places + [(*private.DATA_PARALLEL_CALL, _data_parallel)] * (world_size() > 1)


_PATCH = SharedPatch(_places)
