"""Reads from Adam and its kin what shows how many of a parameter's gradients lie under their ε."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import optim

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.tensors.transfer import numbers
from tb_layerstats.stats.gradients import AdamState

_CORRECTED = (optim.Adam, optim.AdamW, optim.NAdam)
"""They take the root after they have corrected the second moment's bias."""
_UNCORRECTED = (optim.RAdam, optim.SparseAdam)


class OptimizerStates:
    """Knows each parameter's latest optimizer, and does not keep it alive."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[weakref.ref[optim.Optimizer], int, int]] = {}
        self._counts: dict[int, float] = {}

    def note(self, optimizer: optim.Optimizer) -> None:
        reference = weakref.ref(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            for at, parameter in enumerate(group["params"]):
                self._places[id(parameter)] = reference, index, at

    def state_of(self, key: int) -> AdamState | None:
        """For this rank's part of the parameter."""
        reference, index, at = self._places.get(key, (lambda: None, 0, 0))
        if (optimizer := reference()) is None:
            return None
        group = optimizer.param_groups[index]
        parameter = group["params"][at]
        found = self._moments(optimizer, group, optimizer.state.get(parameter, {}))
        if not found or id(parameter) != key:
            return None
        return AdamState(private.local_part(found[0]), private.local_part(found[1]), found[2])

    def forget_counts(self) -> None:
        """Call it before each measurement."""
        self._counts = {}

    def _moments(
        self, optimizer: optim.Optimizer, group: Mapping[str, Any], state: Mapping[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor, float] | None:
        """The second and first moments, and the value that the second's root has to reach."""
        if isinstance(optimizer, _CORRECTED + _UNCORRECTED) and "exp_avg_sq" in state:
            if id(state) not in self._counts:
                self._counts |= step_counts(optimizer)
            second = state["max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq"]
            bias = float(group["betas"][1]) ** self._counts[id(state)]
            factor = math.sqrt(1 - bias) if isinstance(optimizer, _CORRECTED) else 1
            return second, state["exp_avg"], group["eps"] * factor
        if isinstance(optimizer, optim.RMSprop) and "square_avg" in state and not group["centered"]:
            return state["square_avg"], state["square_avg"], group["eps"]
        if isinstance(optimizer, optim.Adagrad) and "sum" in state:
            return state["sum"], state["sum"], group["eps"]
        return None


def step_counts(optimizer: optim.Optimizer) -> dict[int, float]:
    """By the id of each parameter's state. A fused optimizer keeps them on the device."""
    states = [
        each for each in optimizer.state.values() if isinstance(each, dict) and "step" in each
    ]
    counts = numbers([state["step"] for state in states])
    return dict(zip(map(id, states), counts, strict=True))
