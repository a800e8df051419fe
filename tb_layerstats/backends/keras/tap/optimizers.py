"""What a gradient tap needs to know of an optimizer, and whom it blames for a bad gradient."""

import math
from collections.abc import Iterable

import keras

from tb_layerstats.backends.keras.model.variables import local_copy
from tb_layerstats.backends.keras.model.walk import Weights
from tb_layerstats.backends.keras.primitives.base import Tensor
from tb_layerstats.backends.keras.private import batch_counter, unscaled
from tb_layerstats.core.model import Key


def present_rate(optimizer: keras.Optimizer) -> Tensor:
    """A number, a tensor or a variable. It is NaN for no optimizer, and for a MultiOptimizer."""
    if hasattr(unscaled(optimizer), "optimizers"):
        return math.nan
    return getattr(optimizer, "learning_rate", math.nan)


def skips_steps(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def loss_scale(optimizer: keras.Optimizer) -> Tensor | None:
    if not (skips_steps(optimizer) or getattr(optimizer, "loss_scale_factor", None)):
        return None
    return optimizer.scale_loss(keras.ops.convert_to_tensor(1.0, "float32"))


def changes_weights(optimizer: keras.Optimizer) -> Tensor | None:
    """Whether gradient accumulation lets this step's update through. None without accumulation."""
    steps = getattr(unscaled(optimizer), "gradient_accumulation_steps", None)
    return (local_copy(batch_counter(optimizer)) + 1) % steps == 0 if steps else None


def backward_order(weights: Weights, outputs: Iterable[Key]) -> list[int]:
    """The places of `weights` in the order of the backward pass, given that of the forward pass."""
    called = {layer: place for place, (layer, _) in enumerate(outputs)}

    def depth(index: int) -> int:
        layer = weights[index].layer
        while layer and layer not in called:
            layer = layer.rpartition("/")[0]
        return called.get(layer, -1)

    return sorted(range(len(weights)), key=depth)[::-1]
