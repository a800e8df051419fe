"""The functions that a gradient window needs, for PyTorch's tensors."""

import torch
from torch import Tensor

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.window import Arithmetic


def _unscaled(gradients: list[Tensor], scale: Tensor, counts: Tensor | None) -> list[Tensor]:
    """A crowded device leaves the gradients to the host, so the scalars go where they are."""
    found = [each / scale.to(each.device) for each in gradients]
    return found if counts is None else [each.where(counts.to(each.device), 0) for each in found]


def _copied(tensors: list[Tensor]) -> list[Tensor]:
    return [each.to_dense() if each.is_sparse else each.clone() for each in tensors]


def _added(totals: list[Tensor], terms: list[Tensor]) -> list[Tensor]:
    private.add_each(totals, terms)
    return totals


def _chosen(flag: Tensor, new: list[Tensor], old: list[Tensor]) -> list[Tensor]:
    return [one.where(flag.to(one.device), other) for one, other in zip(new, old, strict=True)]


ARITHMETIC = Arithmetic(_unscaled, _copied, _added, _chosen, torch.unbind)
