"""Decides where copies of a model's size are kept."""

from collections import Counter
from collections.abc import Iterable

import torch

from tb_layerstats.backends.torch import private

HOST = torch.device("cpu")
_SHARE = 0.1
"""The largest share of an accelerator's memory that the copies may take."""


def crowded_devices(tensors: Iterable[torch.Tensor], copies: int) -> set[torch.device]:
    """The devices on which that many float32 copies could take memory that training needs."""
    needed: Counter[torch.device] = Counter()
    for tensor in tensors:
        needed[tensor.device] += 4 * copies * private.local_part(tensor).numel()
    return {device for device, size in needed.items() if size > _room(device)}


def _room(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    # What the allocator holds is training's, also between two steps.
    return float(min(_SHARE * total, free / 2))


def start_copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, which is not to be read before `wait_for` its device."""
    return tensor.detach().to(HOST, copy=True, non_blocking=tensor.is_cuda)


def wait_for(devices: Iterable[torch.device]) -> None:
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.synchronize(device)


def as_float(tensor: torch.Tensor) -> torch.dtype:
    """The type to compute in: no narrower than float32."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
