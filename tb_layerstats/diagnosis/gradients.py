"""Gradients that are missing, vanish or explode."""

from collections.abc import Iterator

import numpy as np

from tb_layerstats.diagnosis.finding import Finding
from tb_layerstats.diagnosis.model import Model, last, others


def no_gradient(model: Model) -> Iterator[Finding]:
    cut = [model.tensors[i] for i in model.weights if model.tensors[i].disconnected]
    if cut:
        tensor = cut[-1]
        yield model.finding(
            "no_gradient",
            "error",
            tensor,
            "weight_norm",
            0,
            "It is trainable, but the loss gives it no gradient."
            + others([t.layer for t in cut if t.layer != tensor.layer]),
            "Look for a stop_gradient after it, or set trainable=False.",
        )


def vanishing_gradient(model: Model) -> Iterator[Finding]:
    if len(model.kernels) < 2:
        return
    pull = model.values("grad_norm", model.kernels) * model.values("weight_norm", model.kernels)
    ratio = pull[0] / np.fmax.reduce(pull[1:])
    if (start := model.since(ratio < 1e-4, ratio)) is not None:
        yield model.finding(
            "vanishing_gradient",
            "warning",
            model.tensors[model.kernels[0]],
            "grad_norm",
            start,
            f"Its gradient is {last(ratio):.1g} times that of later layers.",
            "Use relu in place of sigmoid, normalization layers or residual connections.",
        )
