"""Notes each step's loss, gradient norms and rate where they arise, and fetches them in blocks."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from tb_layerstats.backends.torch.tensors.norms import Norms, norms_of
from tb_layerstats.backends.torch.tensors.scalars import Number
from tb_layerstats.backends.torch.tensors.transfer import Parcel
from tb_layerstats.core.measurement import Mean
from tb_layerstats.core.tracing import Steps

_UNSEEN = None, None
_MOST_UPDATES = 256
"""In one step. Others may go on updating after the optimizer that makes the steps has stopped."""


class _Update(NamedTuple):
    optimizer: int
    rates: list[Any]
    passes: list[tuple[Norms, list[int]]]
    """With each, the keys for which the update has used it."""
    skipped: Any
    """A fused optimizer is called even for a step that the scaler skips."""


@dataclass
class _Step:
    losses: list[Any] = field(default_factory=list)
    updates: list[_Update] = field(default_factory=list)
    has_other: bool = False


class TorchSteps:
    """Implements `core.protocols.StepSource` for one process."""

    def __init__(self) -> None:
        self.keys: tuple[int, ...] = ()
        """Those of all parameters, in the model's order."""
        self._latest: dict[int, tuple[Norms, int]] = {}
        """Each gradient that no update has used yet: its pass, and the id of that `.grad`."""
        self._first_only = self._has_other = False
        self._updates: deque[_Update] = deque(maxlen=_MOST_UPDATES)
        self._ended: list[_Step] = []
        self._travelling: deque[tuple[list[_Step], Parcel]] = deque()

    def note_gradients(self, grads: Mapping[int, torch.Tensor], found: list[Norms]) -> None:
        for norms in found:
            for key in norms.keys:
                if not (self._first_only and key in self._latest):
                    self._latest[key] = norms, id(grads[key])

    def begin_update(
        self, optimizer: Optimizer, parameters: list[torch.Tensor], has_closure: bool, first: bool
    ) -> None:
        """With `first`, only the first of the closure's backward passes counts."""
        self._first_only, assigned = first, {}
        for parameter in parameters:
            key, grad = id(parameter), parameter.grad
            if first or (grad is None and not has_closure):
                self._latest.pop(key, None)
            elif not has_closure and self._latest.get(key, _UNSEEN)[1] != id(grad):
                assigned[key] = grad  # The loop has set this `.grad` itself.
        if assigned:
            self.note_gradients(
                assigned, norms_of(assigned, getattr(optimizer, "grad_scale", None))
            )

    def end_update(
        self, optimizer: Optimizer, parameters: list[torch.Tensor], withheld: bool
    ) -> None:
        self._first_only = False
        passes: dict[int, tuple[Norms, list[int]]] = {}
        for key in map(id, parameters):
            if (found := self._latest.pop(key, None)) and not withheld:
                passes.setdefault(id(found[0]), (found[0], []))[1].append(key)
        groups = (group for group in optimizer.param_groups if group["params"])
        rates = [_copied(group["lr"]) for group in groups if group.get("lr") is not None]
        skipped = _copied(getattr(optimizer, "found_inf", 0))
        self._updates.append(_Update(id(optimizer), rates, list(passes.values()), skipped))

    def note_other_update(self) -> None:
        """A model that is not watched may be this one's adversary."""
        self._has_other = True

    def end_steps(self, count: int, loss: object) -> None:
        """Lightning counts each optimizer's update as a step, and tells of them together."""
        updates = list(self._updates)
        self._updates.clear()
        steps = [_Step(has_other=self._has_other) for _ in range(count)]
        self._has_other = False
        if len(updates) == count > 1:
            for step, update in zip(steps, updates, strict=True):
                step.updates = [update, *(u._replace(rates=[], passes=[]) for u in updates)]
        else:
            steps[-1].updates = updates
        if isinstance(loss, Mean):
            steps[-1].losses = [v.tensor if isinstance(v, Number) else v for v in loss.values]
        self._ended += steps

    def fetch(self, wait: bool, is_last: bool) -> list[Steps]:
        if self._ended:
            steps, self._ended = self._ended, []
            self._travelling.append((steps, Parcel(_tensors_in(steps))))
        arrived = []
        while self._travelling and (wait or self._travelling[0][1].has_arrived()):
            with np.errstate(all="ignore"):
                arrived.append(self._unpack(*self._travelling.popleft()))
        return arrived

    def agree(self, step: int, has_leapt: bool) -> bool:
        return has_leapt

    def _unpack(self, steps: list[_Step], parcel: Parcel) -> Steps:
        out = Steps.blank(len(steps), self.keys)
        arrived = dict(zip(map(id, _tensors_in(steps)), parcel.open(), strict=True))

        def number(held: Any) -> float:
            value = np.asarray(arrived.get(id(held), held))
            return float(value.item() if value.size == 1 else value.mean(dtype=np.float64))

        alike: dict[tuple, list[tuple[int, np.ndarray, float]]] = {}
        for i, step in enumerate(steps):
            if step.losses:
                out.losses[i] = sum(map(number, step.losses)) / len(step.losses)
                out.has_loss[i] = True
            if rates := [number(rate) for update in step.updates for rate in update.rates]:
                out.rates[i] = min(rates), max(rates)
            out.optimizers[i] = len({u.optimizer for u in step.updates}) + step.has_other
            for update in step.updates:
                for norms, used in () if number(update.skipped) else update.passes:
                    scale = 1.0 if norms.scale is None else number(norms.scale)
                    row = i, arrived[id(norms.values)], scale
                    alike.setdefault((norms.keys, tuple(used)), []).append(row)
        column = {key: i for i, key in enumerate(self.keys)}
        for (keys, updated), rows in alike.items():
            index = {key: at for at, key in enumerate(keys)}
            pairs = [(index[key], column[key]) for key in updated if key in column]
            sources, targets = np.array(pairs, np.intp).reshape(-1, 2).T
            places, values, scales = map(np.array, zip(*rows, strict=True))
            out.squares[places[:, None], targets] = (values[:, sources] / scales[:, None]) ** 2
        return out


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _tensors_in(steps: list[_Step]) -> list[torch.Tensor]:
    held: list[Any] = []
    for step in steps:
        held += step.losses
        for update in step.updates:
            held += [*update.rates, update.skipped]
            held += [part for made, _ in update.passes for part in (made.values, made.scale)]
    return [each for each in held if isinstance(each, torch.Tensor)]
