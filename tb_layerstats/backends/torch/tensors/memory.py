"""Copies between a device and the host, and the types to compute in."""

from collections.abc import Iterable

import torch

HOST = torch.device("cpu")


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
