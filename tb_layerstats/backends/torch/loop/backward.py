"""Turns backward passes into events, and knows which gradients each update has used.

By the time of an update a gradient may have been clipped, so listeners are shown it as the backward
pass leaves it. Which pass is a step's last cannot be known, so each one replaces the one before.
"""

import weakref
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.optim import LBFGS
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop.events import (
    MOST_PASSES,
    BackwardPass,
    Events,
    GradientSet,
    Listener,
    Passes,
    Update,
)
from tb_layerstats.backends.torch.loop.passes import BackwardRoots
from tb_layerstats.backends.torch.model.hooks import is_capturing
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode, TorchWeight
from tb_layerstats.backends.torch.tensors.norms import Norms, norms_of
from tb_layerstats.core.windows import PART


@dataclass(eq=False)
class _Unused:
    """Gradients that no update has used yet, and that are the sums of the same passes."""

    source: GradientSet
    passes: Passes
    grads: "dict[int, weakref.ref[torch.Tensor]]"
    versions: dict[int, int]


class BackwardPasses(Listener):
    """Sends `on_parameters`, `on_backward` and `on_gradients`, and fills in each `Update`."""

    part = PART

    def __init__(self, tree: ModuleTree, events: Events, roots: BackwardRoots) -> None:
        self.is_withheld = False
        """The gradients at hand are not the true ones, so no listener is shown any."""
        self._tree, self._events, self._roots = tree, events, roots
        self._weights: dict[int, TorchWeight] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self._reached: set[int] = set()
        """By a pass that did not come through our wrapper."""
        self._unused: dict[int, _Unused] = {}
        self._earlier: dict[int, Passes] = {}
        """The passes that each gradient still holds as another begins."""
        self._witness: Norms | None = None
        """As the latest pass left them. The last one shows whether the loop has cleared them."""
        self._updated: set[int] = set()
        """The parameters that a hook has updated during the pass under way."""
        self._layout: tuple[int, list[TorchNode]] = 0, []
        """How many parameters the latest pass has reached, and the model's layers then."""
        self._has_missed = False
        """The next update has a gradient that was not seen before the loop changed them."""
        self._keeps_first = False
        """LBFGS calls its closure at many weights, and only the first call is at the step's."""

    def find_parameters(self) -> None:
        """Modules may be lazy, or be given new parameters or another device."""
        self._weights = {w.key: w for w in self._tree.weights() if w.is_parameter}
        self._events.send(Listener.on_parameters, self._weights)
        self._hook()

    def note_missed_pass(self) -> None:
        """The gradients at hand were made before watching began, and may have been clipped."""
        self._has_missed = True

    def is_untouched(self, parameter: torch.Tensor) -> bool:
        """Whether its gradient is as the backward pass left it, and holds no loss scale."""
        unused, grad = self._unused.get(key := id(parameter)), parameter.grad
        if unused is None or unused.source.scale is not None or unused.grads[key]() is not grad:
            return False
        return private.version_of(grad) == unused.versions[key]

    def before_autograd(self, roots: object, weights: object) -> None:
        self._earlier, self._reached, self._updated = {}, set(), set()
        if self._unused:
            with torch.no_grad():
                self._find_earlier()

    def after_autograd(self, is_complete: bool) -> None:
        """It has to hear this before `BackwardRoots` does."""
        if is_complete and (backward := self._roots.only or self._roots.seen) and backward.reached:
            self._end(backward)

    def _find_earlier(self) -> None:
        changed = {}
        for key, unused in self._unused.items():
            if (grad := unused.grads[key]()) is not None and grad is self._weights[key].tensor.grad:
                self._earlier[key] = unused.passes
                if private.version_of(grad) != unused.versions[key]:
                    changed[key] = grad
        # Only the device knows whether a gradient was cleared, or merely clipped.
        if any(not each.is_used for key in changed for each in self._earlier[key]):
            self._flag(changed, norms_of(changed, None)[0].values.any())
        elif self._witness and (key := self._witness.keys[-1]) in self._earlier.keys() - changed:
            # Clearing through `.data` moves no version counter.
            now = norms_of({key: self._weights[key].tensor.grad}, None)[0].values[0]
            source = self._unused[key].source
            keys = [each for each in self._earlier if self._unused[each].source is source]
            self._flag(keys, now.logical_or(self._witness.values[-1] == 0))

    def _flag(self, keys: Collection[int], is_kept: torch.Tensor) -> None:
        distinct = {id(self._earlier[key]): self._earlier[key] for key in keys}
        flagged = {at: _flagged(passes, is_kept) for at, passes in distinct.items()}
        self._earlier |= {key: flagged[id(self._earlier[key])] for key in keys}

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._find_new_gradients():
            unused = (self._weights[key].tensor for key in self._unused)
            self._has_missed = not all(map(self.is_untouched, unused))

    def _find_new_gradients(self) -> set[int]:
        """Those of parameters that the model has gained, and that therefore had no hook."""
        known = set(self._weights)
        self.find_parameters()
        return {k for k, w in self._weights.items() if k not in known and w.tensor.grad is not None}

    def before_update(self, update: Update) -> None:
        self._keeps_first = update.has_closure and isinstance(update.optimizer, LBFGS)
        if self._keeps_first:
            self._unused = {}
        if update.has_closure or update.is_past:
            return
        assigned, known = {}, {} if update.in_backward else self._unused
        for parameter in update.parameters:
            key, grad = id(parameter), parameter.grad
            if grad is None:
                self._unused.pop(key, None)
            elif key not in known or known[key].grads[key]() is not grad:
                assigned[key] = grad  # The loop has set this `.grad`, or the pass is not over.
        if update.in_backward:
            self._updated |= assigned.keys()
            self._show(assigned, self._roots.scale, self._roots.reach(set(assigned)))
        elif assigned:
            self._show(assigned, getattr(update.optimizer, "grad_scale", None), None)

    def on_update(self, update: Update) -> None:
        self._keeps_first = False
        used = self._take(update)
        update.is_missed, self._has_missed = self._has_missed, False
        update.used = {} if self.is_withheld or update.is_missed else used

    def on_skip(self, update: Update) -> None:
        self._take(update)

    def _take(self, update: Update) -> dict[int, GradientSet]:
        used, last = {}, None
        for key in map(id, update.parameters):
            if unused := self._unused.pop(key, None):
                used[key] = unused.source
                if unused is not last:
                    update.passes |= (last := unused).passes
        for each in update.passes:
            each.is_used = True
        return used

    def on_close(self) -> None:
        self._weights, self._unused = {}, {}
        self._hook()

    def _hook(self) -> None:
        wanted = self._weights
        for key in self._handles.keys() - wanted.keys():
            self._handles.pop(key).remove()
            self._unused.pop(key, None)
        for key in wanted.keys() - self._handles.keys():
            parameter = wanted[key].tensor
            # A frozen parameter takes no hook, but keeps one for when it is unfrozen.
            learns = parameter.requires_grad
            try:
                parameter.requires_grad_(True)
                self._handles[key] = parameter.register_post_accumulate_grad_hook(self._reach)
            finally:
                parameter.requires_grad_(learns)

    def _reach(self, parameter: torch.Tensor) -> None:
        if backward := self._roots.only or self._roots.seen:
            return backward.reached.add(id(parameter))
        # A second visit shows that an exception has ended the earlier pass.
        if not self._reached or id(parameter) in self._reached:
            if is_capturing():
                return None
            with self._events.faults.guard(PART):
                private.after_backward(self._end_unseen)
        return self._reached.add(id(parameter))

    def _end_unseen(self) -> None:
        reached, self._reached = self._reached, set()
        if reached:
            with self._events.faults.guard(PART):
                self._end(self._roots.reach(reached))
            self._roots.end_if_unseen()

    def _end(self, backward: BackwardPass) -> None:
        scale, keys = self._roots.scale, backward.reached
        if len(keys) != self._layout[0]:  # A head may have been swapped.
            known, self._layout = self._layout[1], (len(keys), self._tree.nodes())
            if known and known is not self._layout[1] and not self._tree.is_sharded():
                keys = keys | self._find_new_gradients()
        self._events.send(Listener.on_backward)
        # Other ranks may have used a parameter that this one has not.
        if len(keys) < len(self._weights) and world_size() > 1:
            keys = set(self._weights)
        if self._updated or self._keeps_first:
            keys = keys.difference(self._updated, self._unused if self._keeps_first else ())
        grads = {
            key: grad
            for key, weight in self._weights.items()
            if key in keys and (grad := weight.tensor.grad) is not None
        }
        self._witness = None
        if shown := self._show(grads, scale, backward):
            self._witness = (shown.known_norms or _norm_of_one(grads))[-1]

    def _show(
        self,
        grads: dict[int, torch.Tensor],
        scale: torch.Tensor | None,
        backward: BackwardPass | None,
    ) -> GradientSet | None:
        """Without `backward`, the loop has made these gradients, perhaps from those of a pass."""
        if not grads:
            return None
        shown, tensors = GradientSet(grads, scale), grads.values()
        references = dict(zip(grads, map(weakref.ref, tensors), strict=True))
        versions = dict(zip(grads, private.versions_of(tensors), strict=True))
        for passes, keys in self._by_passes(grads, backward):
            self._unused |= dict.fromkeys(keys, _Unused(shown, passes, references, versions))
        if not self.is_withheld:
            had_graph = torch.is_grad_enabled()
            private.set_grad_enabled(False)
            try:
                self._events.send(Listener.on_gradients, shown)
            finally:
                private.set_grad_enabled(had_graph)
        shown.grads = {}  # Training has to be able to free them.
        return shown

    def _by_passes(
        self, keys: Collection[int], backward: BackwardPass | None
    ) -> list[tuple[Passes, Collection[int]]]:
        """Groups new gradients by the passes that they are the sum of. Most share theirs."""
        if backward and not self._earlier:
            return [({backward: None}, keys)]
        held = self._earlier if backward else {k: each.passes for k, each in self._unused.items()}
        groups: dict[int, tuple[Passes, list[int]]] = {}
        for key in keys:
            if id(earlier := held.get(key)) not in groups:
                passes = earlier or {}
                if backward:
                    recent = list(passes.items())[-MOST_PASSES:]
                    passes = {p: flag for p, flag in recent if not p.is_used} | {backward: None}
                groups[id(earlier)] = passes, []
            groups[id(earlier)][1].append(key)
        return list(groups.values())


def _norm_of_one(grads: dict[int, torch.Tensor]) -> list[Norms]:
    """A small gradient near the loss, where it is least likely to be zero."""
    key = min(list(grads)[-2:], key=lambda each: grads[each].numel())
    return norms_of({key: grads[key].detach()}, None)


def _flagged(passes: Passes, is_kept: torch.Tensor) -> Passes:
    return {
        each: is_kept if flag is None else flag.to(is_kept) & is_kept
        for each, flag in passes.items()
    }
