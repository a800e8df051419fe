"""The norms of a backward pass's gradients, which the trace and the window share."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.tensors.memory import widest

_KIND = operator.attrgetter("__class__", "layout", "device", "dtype")


@dataclass(eq=False)
class Norms:
    """The norms of some gradients that share a device and a type."""

    keys: tuple[int, ...]
    """The ids of their parameters."""
    values: torch.Tensor
    scale: torch.Tensor | None
    """The loss scale, which is still in the values."""
    is_plain: bool = False
    """These are all of the gradients, and they are ordinary dense tensors of real numbers."""

    def scale_on_device(self) -> torch.Tensor | None:
        if (scale := self.scale) is None:
            return None
        return scale.to(self.values.device, non_blocking=scale.is_cpu).reshape(())

    def squares(self) -> torch.Tensor:
        """Each ‖g‖² without the loss scale, on the device."""
        values, scale = self.values.to(widest(self.values.device)), self.scale_on_device()
        return (values if scale is None else values / scale).square()


def norms_of(grads: Mapping[int, torch.Tensor], scale: torch.Tensor | None) -> list[Norms]:
    scale = None if scale is None else scale.clone()  # The scaler changes it in place.
    if len(kinds := set(map(_KIND, grads.values()))) == 1:
        kind, layout, _, dtype = kinds.pop()
        if kind is torch.Tensor and layout == torch.strided and not dtype.is_complex:
            return [Norms(tuple(grads), private.norms([*grads.values()]), scale, is_plain=True)]
    groups: dict[tuple, tuple[list[int], list[torch.Tensor]]] = {}
    for key, grad in grads.items():
        values = grad
        if type(grad) is not torch.Tensor or grad.is_complex() or grad.is_sparse:
            values = private.local_part(grad)
            values = values.coalesce().values() if values.is_sparse else values
        keys, members = groups.setdefault((values.device, values.dtype), ([], []))
        keys.append(key)
        members.append(values)
    return [Norms(tuple(keys), private.norms(members), scale) for keys, members in groups.values()]
