"""Turns a call of one of PyTorch's loss functions into the call of a module that does the same."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn

_REDUCTIONS = "none", "mean", "sum"
_NUMBERS = {int, float, type(None)}
OPERATORS: dict[str, tuple[Callable[..., nn.Module], tuple[str, ...]]] = {
    "cross_entropy_loss": (
        nn.CrossEntropyLoss,
        ("weight", "reduction", "ignore_index", "label_smoothing"),
    ),
    "nll_loss_nd": (nn.NLLLoss, ("weight", "reduction", "ignore_index")),
    "binary_cross_entropy": (nn.BCELoss, ("weight", "reduction")),
    "binary_cross_entropy_with_logits": (
        nn.BCEWithLogitsLoss,
        ("weight", "pos_weight", "reduction"),
    ),
    "mse_loss": (nn.MSELoss, ("reduction",)),
    "l1_loss": (nn.L1Loss, ("reduction",)),
    "smooth_l1_loss": (nn.SmoothL1Loss, ("reduction", "beta")),
    "huber_loss": (nn.HuberLoss, ("reduction", "delta")),
}
"""Each operator's module, and the names of its arguments after the outputs and the targets."""


def as_module_call(name: str, arguments: Sequence) -> tuple[nn.Module, list[torch.Tensor]]:
    """The module, and the outputs and the targets as they were before broadcasting."""
    settings = tuple(arguments[2:])
    module = _shared(name, settings) if _NUMBERS.issuperset(map(type, settings)) else None
    return module or _module(name, settings), [*map(_unexpanded, arguments[:2])]


@functools.lru_cache(maxsize=32)
def _shared(name: str, values: tuple) -> nn.Module | None:
    """The study may change the reduction of one that does not reduce, so that is not shared."""
    module = _module(name, values)
    return None if module.reduction == "none" else module


def _module(name: str, values: tuple) -> nn.Module:
    kind, names = OPERATORS[name]
    settings = dict(zip(names, values, strict=False))
    settings["reduction"] = _REDUCTIONS[settings.get("reduction", 1)]
    for key, value in settings.items():
        settings[key] = value.detach() if isinstance(value, torch.Tensor) else value
    # A binary loss's weights belong to one batch's examples, and say nothing of others.
    if name.startswith("binary") and settings.pop("weight", None) is not None:
        settings["reduction"] = "none"
    return kind(**settings)


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or all(tensor.stride()):
        return tensor
    while tensor.ndim > 1 and len(tensor) > 1 and not tensor.stride(0):
        tensor = tensor[0]
    for axis in range(1, tensor.ndim):
        tensor = tensor if tensor.stride(axis) else tensor.narrow(axis, 0, 1)
    return tensor
