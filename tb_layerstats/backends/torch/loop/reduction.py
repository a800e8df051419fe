"""Reduces an evaluation's call of the loss as training's calls are reduced."""

import functools
import math
from typing import TypeAlias

import torch
from torch import nn

from tb_layerstats.backends.torch.loop.events import MOST_PASSES, BackwardPass, LossResult

_Count: TypeAlias = torch.Tensor | int


class Reduction:
    """A loop may sum its loss and divide that itself. The first step shows by what."""

    def __init__(self) -> None:
        self._kind = ""
        self._passes: list[BackwardPass] = []
        """The first step's passes."""
        self._latest: tuple[LossResult, _Count, int] | None = None
        """A call that has summed, with the numbers of its terms and of its examples."""
        self._its_pass: BackwardPass | None = None

    def note_call(
        self, loss: nn.Module, arguments: list[torch.Tensor], result: LossResult, is_first: bool
    ) -> None:
        self._kind = getattr(loss, "reduction", "")
        if is_first and self._kind == "sum" and len(arguments) > 1 and arguments[0].ndim:
            self._latest = result, _terms(loss, *arguments[:2]), len(arguments[0])

    def note_first_pass(self, backward: BackwardPass) -> None:
        if len(self._passes) < MOST_PASSES:
            self._passes.append(backward)
        if self._latest and self._latest[0] in backward.results:
            self._its_pass = backward

    def reduce(
        self, loss: nn.Module | None, arguments: list[torch.Tensor], value: torch.Tensor, size: int
    ) -> tuple[torch.Tensor, _Count] | None:
        """Returns what a batch adds to the pass's total and to its count; None if in doubt."""
        kind = getattr(loss, "reduction", "")
        if loss is not None and self._kind == "mean" and self._has_factor:
            return None
        if loss is None or kind not in ("sum", "none") or kind == self._kind == "none":
            return size * value.mean(), size
        if len(arguments) < 2 or (kind == "none" and not hasattr(loss, "ignore_index")):
            return (value, 1) if kind == "sum" else (size * value.mean(), size)
        divided_by = self._divided_by if kind == self._kind else "terms"
        if divided_by == "nothing":
            return value, 1
        divisor = _terms(loss, *arguments[:2]) if divided_by == "terms" else size
        return (value.sum(), divisor) if divided_by else None

    @functools.cached_property
    def _has_factor(self) -> bool:
        """Whether training scales its loss, as by a half. An evaluation may or may not."""
        pairs = [(p.loss, p.results[0].value) for p in self._passes if p.is_one_call and p.results]
        total = sum(float(root / value.mean()) for root, value in pairs if root is not None)
        # Accumulation's factors add up to 1, or are 1 each.
        is_plain = any(math.isclose(total, count, rel_tol=0.01) for count in (1, len(pairs)))
        return math.isfinite(total) and not is_plain

    @functools.cached_property
    def _divided_by(self) -> str | None:
        backward = self._its_pass
        if not (self._latest and backward and backward.is_one_call and backward.loss is not None):
            return "nothing"
        result, terms, examples = self._latest
        if result not in backward.results:
            return None
        total, root = float(result.value), float(backward.loss)
        for passes in len(self._passes), 1:  # Accumulation may divide by the number of passes too.
            for name, count in ("terms", terms), ("examples", examples), ("nothing", 1):
                if math.isclose(total, root * float(count) * passes, rel_tol=0.01):
                    return name
        return None


def _terms(loss: nn.Module, scores: torch.Tensor, targets: torch.Tensor) -> _Count:
    """What the loss would have divided its sum by, had it taken the mean."""
    if not hasattr(loss, "ignore_index"):
        return scores.numel()
    if targets.is_floating_point():
        return scores.numel() // scores.shape[min(scores.ndim - 1, 1)]
    counts = targets != loss.ignore_index
    weight = getattr(loss, "weight", None)
    return (counts if weight is None else weight[targets * counts] * counts).sum()
