"""Notices gradients that are added to from one update to the next, and never cleared."""

import torch
from torch.optim import LBFGS
from torch.utils.hooks import unserializable_hook

from tb_layerstats.backends.torch.loop.events import Listener, Update
from tb_layerstats.backends.torch.model.own_calls import is_isolated
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.tensors.transfer import Transfer, numbers

_UPDATES, _MOST_PASSES = 8, 512
"""A gradient is watched for so many of its optimizer's updates."""
_MOST_LAYERS, _MOST_OPTIMIZERS = 12, 8
_PATIENCE = 64
"""Updates, within which each optimizer is expected to make its first."""


class _Watched:
    """Looks at one parameter's gradient before each backward pass adds to it."""

    def __init__(self, layer: str, parameter: torch.Tensor) -> None:
        self.layer, self.key, self.updates = layer, id(parameter), 0
        self.leftovers: list[torch.Tensor | float] = []
        """For each backward pass, whether it met a gradient that was not zero."""
        self.is_done = False
        self._transfer: Transfer | None = None

        def look(_: torch.Tensor) -> None:
            if not (self.is_done or is_isolated()):
                grad = parameter.grad
                self.leftovers.append(grad is not None and grad.detach().any())
                self.is_done = grad is None or len(self.leftovers) > _MOST_PASSES

        self.handle = parameter.register_hook(unserializable_hook(look))

    def has_arrived(self) -> bool:
        """Whether `leftovers` can be read without waiting. It has them sent if they cannot."""
        if tensors := [each for each in self.leftovers if isinstance(each, torch.Tensor)]:
            self._transfer = self._transfer or Transfer(tensors)
            if not self._transfer.is_done():
                return False
            values = iter(self._transfer.result())
            self.leftovers = [
                float(next(values)) if isinstance(each, torch.Tensor) else each
                for each in self.leftovers
            ]
        return True


class GradientClearing(Listener):
    part = "checking that gradients are cleared"

    def __init__(self, tree: ModuleTree) -> None:
        self._tree = tree
        self._all: dict[int, _Watched] = {}
        self._active: list[_Watched] = []
        self._authors: set[int] = set()
        self._updates = 0

    def on_update(self, update: Update) -> None:
        self._updates += 1
        keys = set(map(id, update.parameters)) if self._active else ()
        for each in self._active:
            # An update counts only if a pass has added to the gradient since the one before.
            each.updates += each.key in keys and len(each.leftovers) > each.updates
            each.is_done |= each.updates == _UPDATES or self._updates > _PATIENCE * _UPDATES
            if each.is_done:
                each.handle.remove()
        self._active = [each for each in self._active if not each.is_done]
        if update.author not in self._authors and len(self._authors) < _MOST_OPTIMIZERS:
            self._authors.add(update.author)
            if not (isinstance(update.optimizer, LBFGS) or self._tree.is_sharded()):
                self._watch(update.parameters)
        self.ignore(Listener.on_update, when=not self._active)

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.ignore(
            Listener.on_update, when=len(self._authors) >= _MOST_OPTIMIZERS and not self._active
        )

    def on_close(self) -> None:
        while self._active:
            self._active.pop().handle.remove()

    @property
    def is_settled(self) -> bool:
        """Whether more updates would tell no more, and `describe` would wait for no device."""
        watched = self._all.values()
        is_over = self._updates > 0 and all(each.is_done for each in watched)
        arrivals = [each.has_arrived() for each in watched if is_over]  # Each starts its transfer.
        return is_over and all(arrivals)

    def describe(self) -> tuple[int, tuple[str, ...]]:
        """The updates that used stale gradients, and their layers if others were cleared."""
        seen = [each for each in self._all.values() if each.leftovers]
        values = iter(numbers([value for each in seen for value in each.leftovers]))
        for each in seen:
            each.leftovers = [next(values) for _ in each.leftovers]
        stale = [each for each in seen if all(each.leftovers)]
        layers = tuple(each.layer for each in stale) if len(stale) < len(seen) else ()
        return max((each.updates for each in stale), default=0), layers

    def _watch(self, parameters: list[torch.Tensor]) -> None:
        """Takes the smallest parameter of each of a few layers, from the first to the last."""
        dense = (p for p in parameters if p.requires_grad and type(p.grad) is torch.Tensor)
        keys = {id(p) for p in dense if not p.grad.is_sparse} - self._all.keys()
        layers: dict[str, list[torch.Tensor]] = {}
        for weight in self._tree.weights():
            if weight.key in keys:
                layers.setdefault(weight.layer, []).append(weight.tensor)
        names, last = list(layers), _MOST_LAYERS - 1
        spread = (names[place * (len(names) - 1) // last] for place in range(last + 1) if names)
        for layer in dict.fromkeys(spread):
            self._active.append(watched := _Watched(layer, min(layers[layer], key=torch.numel)))
            self._all[watched.key] = watched
