"""Holds an input that is an object of any class, such as a batch of graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import nn

from tb_layerstats.backends.torch.model.copying import Copier
from tb_layerstats.core.protocols import CannotProbe


class Template:
    """A copy of an object, with an empty tensor in the place of each of its own."""

    def __init__(self, value: object, blanks: list[torch.Tensor]) -> None:
        self.value, self._places = value, {id(blank): at for at, blank in enumerate(blanks)}

    def filled(self, tensors: list[torch.Tensor]) -> object:
        return _ObjectCopier(lambda blank: tensors[self._places[id(blank)]]).copy(self.value)


@dataclass
class HeldObject:
    """As a dataclass it is a container, so its tensors are found like any others."""

    tensors: list[torch.Tensor]
    template: Template


def held(value: object) -> object:
    """A tensor or an unchanging value is returned as it is. The tensors are not yet copied."""
    if isinstance(value, torch.Tensor):
        return value
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        pairs.append((tensor, torch.empty(0, device="cpu")))
        return pairs[-1][1]

    copier = _ObjectCopier(blank)
    if (twin := copier.copy(value)) is value:
        return value
    if copier.shared_arrays:
        raise CannotProbe("its inputs hold a large NumPy array")
    # The first tensor counts the examples. Features do that better than a list of edges.
    pairs.sort(key=lambda pair: not pair[0].is_floating_point())
    return HeldObject([each for each, _ in pairs], Template(twin, [each for _, each in pairs]))


def restored(value: object) -> object:
    return value.template.filled(value.tensors) if isinstance(value, HeldObject) else value


class _ObjectCopier(Copier):
    def __init__(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._replace(tensor)

    def _module(self, module: nn.Module) -> NoReturn:
        self._left_out(module)

    def _left_out(self, value: object) -> NoReturn:
        raise CannotProbe(f"its inputs hold a {type(value).__name__}, which cannot be copied")
