"""Decides what a step's loss is. docs/pytorch.md gives the definition."""

import functools
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from tb_layerstats.backends.torch.loop import notes
from tb_layerstats.backends.torch.loop.events import (
    MOST_PASSES,
    BackwardPass,
    Listener,
    Passes,
    Update,
)
from tb_layerstats.backends.torch.loop.optimizers import keys_of
from tb_layerstats.backends.torch.loop.trust import GradientTrust
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.tensors.scalars import Number
from tb_layerstats.core.training import TrainingRun


class StepLoss(Listener):
    """Finds the loss of the optimizer that makes the steps, and logs those of the others."""

    part = "finding the loss"

    def __init__(
        self,
        training: TrainingRun,
        tree: ModuleTree,
        trust: GradientTrust,
        said: notes.Notes,
        prefers_calls: bool,
    ) -> None:
        """With `prefers_calls`, the calls of the module in `loss=` go before the passes' roots."""
        self._training, self._tree, self._trust, self._notes = training, tree, trust, said
        self._prefers_calls, self._is_sharded = prefers_calls, tree.is_sharded()
        self._all: deque[BackwardPass] = deque(maxlen=MOST_PASSES)
        """Every pass since the last step."""
        self._own: Passes | None = None
        self._others: dict[str, Passes] = {}
        """The passes of the other optimizers, where they update before the step's own."""
        self._names: weakref.WeakKeyDictionary[Optimizer, tuple[str, bool]]
        self._names = weakref.WeakKeyDictionary()
        """Each other optimizer's name, and whether its updates come after the steps' own."""
        self._last: Passes = {}
        self._steps = 0

    def on_pass(self, backward: BackwardPass) -> None:
        # Shards get no gradient from a pass whose reduction is put off.
        if backward.reached or self._is_sharded:
            self._all.append(backward)

    def on_update(self, update: Update) -> None:
        if update.is_step:
            self._own = update.passes
        elif update.passes and not update.in_backward:
            if update.optimizer not in self._names:
                self._names[update.optimizer] = self._name_of(update.optimizer), self._steps > 0
            name, comes_after = self._names[update.optimizer]
            if not comes_after:
                self._others[name] = update.passes
            elif logs := self._logs_of({name: update.passes}):
                self._training.on_logs(logs, only_if_measured=True)

    on_skip = on_update

    def take(self) -> tuple[list[object], dict[str, object]]:
        """Ends a step. Returns its loss if that is known, and the other optimizers' by name."""
        own, self._own = self._own, None
        self._last = own if own and not self._is_sharded else dict.fromkeys(self._all)
        self._all.clear()
        self._steps += 1
        others, self._others = self._others, {}
        loss = self._loss_of(self._last)
        return [] if loss is None else [loss], self._logs_of(others) if others else {}

    def on_step_end(self, count: int, losses: Sequence[object]) -> None:
        self.on_late_loss(losses)
        if self._steps == 2 and not losses:  # The first may be logged after it ends.
            self._notes.add(notes.NO_LOSS)

    def on_late_loss(self, losses: Sequence[object]) -> None:
        if losses:
            self._notes.withdraw(notes.NO_LOSS)
            self.ignore(Listener.on_step_end, Listener.on_late_loss)

    def _logs_of(self, others: dict[str, Passes]) -> dict[str, object]:
        """An optimizer that shares the step's passes has no loss of its own."""
        own = {name: each for name, each in others.items() if each.keys() != self._last.keys()}
        losses = {f"loss/{name}": self._loss_of(each) for name, each in own.items()}
        return {name: loss for name, loss in losses.items() if loss is not None}

    def _loss_of(self, passes: Passes) -> Number | None:
        if not passes:
            return None
        calls = (len(each.results) == 1 and each.results[0].is_exact for each in passes)
        if self._prefers_calls and all(calls):
            return Number(_weighted_mean(passes))
        losses = [each.loss for each in passes if each.loss is not None]
        if self._trust.may_be_scaled or len(losses) < len(passes):
            return None
        return Number(_sum(losses, passes))

    def _name_of(self, optimizer: Optimizer) -> str:
        """The outermost module whose trainable parameters are all the optimizer's."""
        keys = keys_of(optimizer)
        for node in self._tree.nodes():
            own = {id(p) for p in node.module.parameters() if p.requires_grad}
            if own and own <= keys:
                return node.name
        return next(weight.layer for weight in self._tree.weights() if weight.key in keys)


def _weighted_mean(passes: Passes) -> torch.Tensor:
    results = [each.results[0] for each in passes]
    if len(results) == 1 and not results[0].value.ndim:
        return results[0].value.float()
    weights = [each.weights.float() for each in results if each.weights is not None]
    products = [(w * each.value).where(w != 0, 0) for w, each in zip(weights, results, strict=True)]
    return _sum([p.sum() for p in products], passes) / _sum([w.sum() for w in weights], passes)


def _sum(terms: Sequence[torch.Tensor], passes: Passes) -> torch.Tensor:
    if len(terms) == 1 and next(iter(passes.values())) is None:
        return terms[0]
    pairs = zip(terms, passes.values(), strict=True)
    kept = (term if flag is None else term.where(flag.to(term.device), 0) for term, flag in pairs)
    return functools.reduce(lambda one, other: one + other.to(one), kept)
