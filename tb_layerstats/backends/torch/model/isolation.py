"""Runs a model, or the user's code, so that training cannot tell afterwards."""

import contextlib
import copy
import threading
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from tb_layerstats.backends.randomness import own_python_streams
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.walk import TorchWeight
from tb_layerstats.core.model import WeightValues

_CONTAINERS = (list, dict, set, OrderedDict, defaultdict, deque)
_SPARE_BYTES = 64 << 20
"""Parameters of up to this size in all are copied, in case a forward pass writes to them."""
_state = threading.local()


def is_isolated() -> bool:
    """Whether the calls on this thread are ours, which no hook of ours should take for training."""
    return getattr(_state, "depth", 0) > 0


@contextlib.contextmanager
def own_random_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(own_python_streams())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in set(devices):
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def isolated(
    root: nn.Module,
    weights: Sequence[TorchWeight],
    values: WeightValues | None = None,
    training: bool = False,
) -> Iterator[None]:
    """Inside, `root` works on stand-ins for its state, with `values` in place of its weights.

    Whatever is set on its modules meanwhile is undone at the end, hooks included.
    """
    with contextlib.ExitStack() as stack:
        _state.depth = getattr(_state, "depth", 0) + 1
        stack.callback(setattr, _state, "depth", _state.depth - 1)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(own_random_streams(weight.tensor.device for weight in weights))
        stack.enter_context(private.run_uncompiled())
        # Training has given the model's warnings already, and stand-ins cause some of their own.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        given = {id(w.tensor): values[w.key] for w in weights if values and w.key in values}
        for weight in weights:
            if id(weight.tensor) in given and weight.tensor.is_complex():
                given[id(weight.tensor)] = torch.view_as_complex(given[id(weight.tensor)])
        stand_ins: dict[int, torch.Tensor] = {}
        for module in root.modules():
            _set_aside(module, stack, given, stand_ins)
            # `train()` is not called, since an override may merge weights or do more.
            vars(module)["training"] = training
        _swap_parameters(root, stack, given)
        yield


def _set_aside(
    module: nn.Module,
    stack: contextlib.ExitStack,
    given: dict[int, torch.Tensor],
    stand_ins: dict[int, torch.Tensor],
) -> None:
    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in stand_ins:
            stand_ins[id(tensor)] = given.get(id(tensor), tensor).detach().to(tensor, copy=True)
        return stand_ins[id(tensor)]

    attributes = vars(module)
    stack.callback(_restore, attributes, dict(attributes))
    for name, value in list(attributes.items()):
        if type(value) in _CONTAINERS:
            attributes[name] = copy.copy(value)
        elif type(value) is torch.Tensor and not value.requires_grad:
            attributes[name] = stand_in(value)
        elif isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        private.replace_buffer(module, name, stand_in(buffer))


def _restore(attributes: dict[str, object], original: dict[str, object]) -> None:
    for name in attributes.keys() - original.keys():
        del attributes[name]
    attributes.update(original)


def _swap_parameters(
    root: nn.Module, stack: contextlib.ExitStack, given: dict[int, torch.Tensor]
) -> None:
    """Only the storage is swapped, so that ties and references to a parameter all follow."""
    parameters = [p for p in root.parameters() if type(p) is nn.Parameter or id(p) in given]
    is_small = sum(p.nbytes for p in parameters) <= _SPARE_BYTES
    written = {id(p) for m in root.modules() if getattr(m, "max_norm", 0) for p in m.parameters()}
    for parameter in parameters:
        protected = is_small or id(parameter) in written
        if protected or id(parameter) in given:
            stack.callback(setattr, parameter, "data", parameter.data)
            value = given.get(id(parameter), parameter.data)
            parameter.data = value.to(parameter.data, copy=protected)
