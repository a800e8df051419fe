"""Losses that stay on their device until a record needs them."""

import numpy as np
import torch


class Number:
    """A tensor of one value, which comes to the host when NumPy reads it."""

    def __init__(self, value: torch.Tensor) -> None:
        self.tensor = value

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return np.asarray(self.tensor.cpu().numpy())


def held(value: object) -> object:
    """A tensor's mean. It is a copy, as loops divide their loss in place."""
    if isinstance(value, torch.Tensor):
        is_ready = value.dtype == torch.float32 and not value.ndim
        return Number(value.detach().clone() if is_ready else value.detach().float().mean())
    return value


def held_if_single(value: object) -> object:
    """Logs may hold anything, and only single numbers are recorded."""
    return held(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value
