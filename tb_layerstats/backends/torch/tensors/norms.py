"""The norms of a backward pass's gradients, which the trace and the window share."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tb_layerstats.backends.torch import private


class Norms(NamedTuple):
    """Of some gradients of one device and type."""

    keys: tuple[int, ...]
    """The ids of their parameters."""
    values: torch.Tensor
    scale: torch.Tensor | None
    """That of the loss, which is still in the values."""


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
