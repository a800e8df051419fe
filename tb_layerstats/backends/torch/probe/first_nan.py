"""Finds the line at which a model makes its first NaN, as a shadow runs it."""

import math
from collections.abc import Callable

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tb_layerstats.backends.torch.probe.lines import LOGARITHMS, name_of
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.lines import user_line


class FirstNan(TorchFunctionMode):
    """Follows each NaN or ∞ back to where it arose. −∞ is a mask, unless a logarithm gave it."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()
        """For each tensor that holds any: the line, or None for one that came with the inputs."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        given = nested.tensors((args, kwargs))
        bad = next((each for each in given if _is_bad(each, each in self.origins)), None)
        result = func(*args, **kwargs or {})
        is_no_mask = bad is not None or name_of(func) in LOGARITHMS
        for tensor in nested.tensors(result):
            if _is_bad(tensor, is_no_mask):
                self.origins[tensor] = user_line() if bad is None else self.origins.get(bad)
        return result


def _is_bad(tensor: torch.Tensor, is_no_mask: bool) -> bool:
    is_readable = nested.is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
    if not (is_readable and tensor.numel()):
        return False
    return not (tensor.abs() if is_no_mask else tensor).max() < math.inf
