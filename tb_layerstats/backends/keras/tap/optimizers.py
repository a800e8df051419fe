"""What a gradient tap needs to know of an optimizer, and whom it blames for a bad gradient."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from tb_layerstats.backends.keras.model.walk import KerasWeight
from tb_layerstats.core.model import Key

INPUT: Key = ("", "")
"""Stands for the batch among the suspects."""


def learning_rates(optimizers: Mapping[int, Any]) -> dict[int, float]:
    """Under the keys of `optimizers`."""
    rates = {id(each): _learning_rate(each) for each in set(optimizers.values()) if each}
    return {key: rates[id(each)] for key, each in optimizers.items() if each}


def names_of(optimizers: Iterable[Any]) -> set[str]:
    """A loss scaler is named by the optimizer inside it."""
    return {type(getattr(each, "inner_optimizer", each)).__name__ for each in optimizers if each}


def _learning_rate(optimizer: Any) -> float:
    rate = present_rate(optimizer)
    return rate if isinstance(rate, float) else float(keras.ops.convert_to_numpy(rate))


def present_rate(optimizer: Any) -> Any:
    """A number, a tensor or a variable. It is NaN for no optimizer, and for a MultiOptimizer."""
    if hasattr(getattr(optimizer, "inner_optimizer", optimizer), "optimizers"):
        return math.nan
    return getattr(optimizer, "learning_rate", math.nan)


def skips_steps(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def scales_loss(optimizer: Any) -> bool:
    return bool(skips_steps(optimizer) or getattr(optimizer, "loss_scale_factor", None))


def accumulated_steps(optimizer: Any) -> int:
    """The steps that make one update, or 0 without gradient accumulation."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return getattr(inner, "gradient_accumulation_steps", None) or 0


def backward_order(weights: Sequence[KerasWeight], outputs: Iterable[Key]) -> list[int]:
    """The places of `weights` in the order of the backward pass, given that of the forward pass."""
    called = {layer: place for place, (layer, _) in enumerate(outputs)}

    def depth(index: int) -> int:
        layer = weights[index].layer
        while layer and layer not in called:
            layer = layer.rpartition("/")[0]
        return called.get(layer, -1)

    return sorted(range(len(weights)), key=depth)[::-1]
