"""Reads from autograd's graph which loss was called on what, and which activation came last."""

from typing import NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node

from tb_layerstats.backends.torch import private

_RESHAPES = (
    "View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward", "ToCopy",
    "Clone", "Select", "Slice", "Alias", "UnsafeView", "Expand",
)  # fmt: skip
_ACTIVATIONS = {
    "SoftmaxBackward0": "softmax",
    "LogSoftmaxBackward0": "log_softmax",
    "SigmoidBackward0": "sigmoid",
    "TanhBackward0": "tanh",
    "ReluBackward0": "relu",
    "SoftplusBackward0": "softplus",
    "ExpBackward0": "exponential",
}
_LOSSES = {
    "NllLossBackward0": nn.NLLLoss,
    "NllLoss2DBackward0": nn.NLLLoss,
    "MseLossBackward0": nn.MSELoss,
    "SmoothL1LossBackward0": nn.SmoothL1Loss,
    "HuberLossBackward0": nn.HuberLoss,
    "BinaryCrossEntropyBackward0": nn.BCELoss,
    "BinaryCrossEntropyWithLogitsBackward0": nn.BCEWithLogitsLoss,
}


class LossCall(NamedTuple):
    loss: nn.Module
    outputs: torch.Tensor
    targets: torch.Tensor
    activation: str
    is_swapped: bool = False
    """The targets came first."""


def last_activation(node: Node | None) -> str:
    """The activation that made a tensor, also if it is a function or lies outside the model."""
    node = _past_reshapes(node)
    return "" if node is None else _ACTIVATIONS.get(node.name(), "")


def call_behind(value: torch.Tensor) -> LossCall | None:
    """For the result of one of PyTorch's loss functions, until the backward pass has run."""
    node = value.grad_fn
    reduction, is_by_target = "mean", False
    while node is not None and node.name().startswith(("Div", "Mul", "Mean")):
        if any(other is not None for other, _ in node.next_functions[1:]):
            return None
        if node.name().startswith("Mean"):
            is_by_target = True
        elif is_by_target:  # A mask, or weights such as rewards.
            reduction = "none"
        node = node.next_functions[0][0]
    if node is None or node.name() not in _LOSSES or not (saved := private.saved_by_loss(node)):
        return None
    outputs, targets, ignored = saved
    # An unweighted constant says nothing of a weighted loss.
    reduction = "none" if private.has_weights(node) else reduction
    kind, before = _LOSSES[node.name()], node.next_functions[0][0]
    if kind is nn.NLLLoss:
        inner = _past_reshapes(before)
        # `cross_entropy` is a log-softmax and then this. Its results serve as raw scores too.
        if inner is not None and inner.name() == "LogSoftmaxBackward0":
            scores = inner.next_functions[0][0]
            if last_activation(scores):
                kind, before = nn.CrossEntropyLoss, scores
        loss = kind(ignore_index=ignored, reduction=reduction)
        return LossCall(loss, outputs, targets, last_activation(before))
    if outputs.ndim == 2 and outputs.stride(1) == targets.stride(0) == 0:  # They were broadcast.
        outputs, targets = outputs[:, :1], targets[0]
    loss = kind(reduction=reduction)
    return LossCall(loss, outputs, targets, last_activation(before)) if before else None


def _past_reshapes(node: Node | None) -> Node | None:
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node
