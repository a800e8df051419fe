"""Sums training's gradients over a window of steps."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.tensors.memory import as_float, widest
from tb_layerstats.backends.torch.tensors.norms import Norms
from tb_layerstats.backends.torch.tensors.transfer import Parcel
from tb_layerstats.stats.gradients import GradientSums

COPIES = 4
"""Of each parameter: the sum, the last gradient, the one under way, and the weight before it."""
Homes = Mapping[int, torch.device]
"""Where each parameter's copies are kept. One that is left out has none."""


class Squares:
    """‖g‖² of some gradients, without the loss scale."""

    def __init__(self, norms: Norms) -> None:
        self.keys, device = norms.keys, norms.values.device
        values, scale = norms.values.to(widest(device)), norms.scale
        if scale is not None:
            values = values / scale.to(device, non_blocking=scale.is_cpu).reshape(())
        self.values = values.square()


class Gradient(NamedTuple):
    """One parameter's gradient, without the loss scale."""

    values: torch.Tensor | None
    """None for a parameter that is left out, which only counts in the global norm."""
    squares: Squares


def copied(grads: Mapping[int, torch.Tensor], norms: Norms, homes: Homes) -> dict[int, Gradient]:
    """Those of `grads` that `norms` describes. They too are indexed by their parameters' ids."""
    scale, device = norms.scale, norms.values.device
    if scale is not None:
        scale = scale.to(device, non_blocking=scale.is_cpu).reshape(())
    copies: dict[int, torch.Tensor] = {}
    sources, targets = [], []
    for key in filter(homes.__contains__, norms.keys):
        grad = private.local_part(grads[key])
        if grad.is_sparse or homes[key] != device:
            values = grad.to(as_float(grad), copy=homes[key] == device)
            values = values if scale is None else values / scale
            copies[key] = (values.coalesce() if values.is_sparse else values).to(homes[key])
        else:
            copies[key] = torch.empty_like(grad, dtype=as_float(grad))
            sources.append(grad)
            targets.append(copies[key])
    private.copy_each(targets, sources, scale)
    squares = Squares(norms)
    return {key: Gradient(copies.get(key), squares) for key in norms.keys}


@dataclass
class _Slot:
    parameter: torch.Tensor
    total: torch.Tensor | None
    last: Gradient
    count: int = 0
    before: torch.Tensor | None = None
    version: int = 0
    """The parameter's after the last update."""


class GradientWindow:
    def __init__(self) -> None:
        self._slots: dict[int, _Slot] = {}
        self._squares: dict[tuple[tuple[int, ...], tuple[int, ...]], torch.Tensor] = {}
        """Sums of `Squares.values`, by their keys and by those of them that were updated."""
        self._fetched: dict[int, tuple[float, float]] = {}

    def weights_before(
        self, parameters: Sequence[torch.Tensor], homes: Homes, is_certain: bool
    ) -> dict[int, torch.Tensor]:
        """Copies for `add`. If the update `is_certain`, those of the last one are overwritten."""
        sources, copies = [private.local_part(each) for each in parameters], {}
        for key, source in zip(map(id, parameters), sources, strict=True):
            spare = None
            if is_certain and (slot := self._slots.get(key)):
                spare, slot.before = slot.before, None
            fits = spare is not None and (spare.shape, spare.dtype) == (source.shape, source.dtype)
            copies[key] = spare if fits else torch.empty_like(source, device=homes[key])
        private.copy_each(list(copies.values()), sources)
        return copies

    def add(
        self,
        gradients: Sequence[tuple[torch.Tensor, Gradient]],
        before: Mapping[int, torch.Tensor],
    ) -> None:
        """Takes each with its parameter, after the update that was made from them."""
        totals, terms = [], []
        used: dict[Squares, list[int]] = {}
        for parameter, gradient in gradients:
            key, values = id(parameter), gradient.values
            if (slot := self._slots.get(key)) is None:
                total = values
                if values is not None:
                    total = values.to_dense() if values.is_sparse else values.clone()
                slot = self._slots[key] = _Slot(parameter, total, gradient)
            elif slot.total is not None and values is not None:
                totals.append(slot.total)
                terms.append(values)
            slot.count += 1
            slot.last, slot.before = gradient, before.get(key)
            slot.version = private.version_of(parameter)
            used.setdefault(gradient.squares, []).append(key)
        private.add_each(totals, terms)
        for squares, keys in used.items():
            earlier = self._squares.get(kind := (squares.keys, tuple(keys)))
            self._squares[kind] = squares.values if earlier is None else earlier + squares.values
        self._fetched = {}

    def collect(self) -> dict[int, Callable[[], GradientSums]]:
        """Nothing is fetched until one of them is called."""
        return {key: functools.partial(self._sums, key) for key in self._slots}

    def _sums(self, key: int) -> GradientSums:
        self._fetched = self._fetched or self._fetch()
        slot, (squares, last_squares) = self._slots[key], self._fetched[key]
        last = slot.last.values
        # Weights that were loaded or swapped since would pass for a huge update.
        is_current = private.version_of(slot.parameter) == slot.version
        return GradientSums(
            slot.count,
            np.empty(0) if slot.total is None else slot.total,
            squares,
            math.sqrt(last_squares),
            None if last is None else last.to_dense(),
            slot.before if is_current else None,
        )

    def _fetch(self) -> dict[int, tuple[float, float]]:
        """Each parameter's Σ ‖g‖², and the last term of that."""
        latest = list(dict.fromkeys(slot.last.squares for slot in self._slots.values()))
        arrived = iter(Parcel([*self._squares.values(), *(each.values for each in latest)]).open())
        sums = dict.fromkeys(self._slots, 0.0)
        for keys, used in self._squares:
            values = dict(zip(keys, next(arrived).tolist(), strict=True))
            for key in used:
                sums[key] += values[key]
        lasts = {each: dict(zip(each.keys, next(arrived).tolist(), strict=True)) for each in latest}
        return {
            key: (sums[key], lasts[slot.last.squares][key]) for key, slot in self._slots.items()
        }
