"""Lends stand-ins to the PyTorch modules in a Keras model, for state that is no Keras variable."""

import contextlib
import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.isolation import isolated
from tb_layerstats.backends.torch.model.walk import TorchWeight
from tb_layerstats.core.model import WeightValues

_CONTAINERS = (list, dict, set, OrderedDict, defaultdict, deque)
_SPARE_BYTES = 64 << 20
"""Parameters of up to this size in all are copied, in case a forward pass writes to them."""


@contextlib.contextmanager
def on_stand_ins(
    root: nn.Module,
    weights: Sequence[TorchWeight],
    values: WeightValues | None = None,
    training: bool = False,
) -> Iterator[None]:
    """Inside, `root` works on stand-ins for its state, with `values` in place of its weights.

    Whatever is set on its modules meanwhile is undone at the end, hooks included.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(isolated())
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
