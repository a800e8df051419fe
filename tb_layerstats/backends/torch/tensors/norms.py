"""The norms of a backward pass's gradients, which the trace and the window share."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.tensors.memory import widest


@dataclass(eq=False)
class Norms:
    """The norms of some gradients that share a device and a type."""

    keys: tuple[int, ...]
    """The ids of their parameters."""
    values: torch.Tensor
    scale: torch.Tensor | None
    """The loss scale, which is still in the values."""

    def scale_on_device(self) -> torch.Tensor | None:
        if (scale := self.scale) is None:
            return None
        return scale.to(self.values.device, non_blocking=scale.is_cpu).reshape(())

    def squares(self) -> torch.Tensor:
        """Each ‖g‖² without the loss scale, on the device."""
        values, scale = self.values.to(widest(self.values.device)), self.scale_on_device()
        return (values if scale is None else values / scale).square()


def norms_of(grads: Mapping[int, torch.Tensor], scale: torch.Tensor | None) -> list[Norms]:
    groups: dict[tuple, tuple[list[int], list[torch.Tensor]]] = {}
    for key, grad in grads.items():
        values = grad
        if type(grad) is not torch.Tensor or grad.is_complex() or grad.is_sparse:
            values = private.local_part(grad)
            values = values.coalesce().values() if values.is_sparse else values
        keys, members = groups.setdefault((values.device, values.dtype), ([], []))
        keys.append(key)
        members.append(values)
    if groups and scale is not None:
        scale = scale.clone()  # The scaler changes it in place.
    return [Norms(tuple(keys), private.norms(members), scale) for keys, members in groups.values()]
