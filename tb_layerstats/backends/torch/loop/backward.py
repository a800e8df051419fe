"""Turns backward passes into events, and knows which gradients each update has used.

By the time of an update a gradient may have been clipped, so listeners are shown it as the backward
pass leaves it. Which pass is a step's last cannot be known, so each one replaces the one before.
"""

import weakref
from collections.abc import Collection
from typing import NamedTuple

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
from tb_layerstats.backends.torch.model.walk import TorchWeight
from tb_layerstats.backends.torch.tensors.norms import norms_of
from tb_layerstats.core.windows import PART

_SMALL = 1 << 16


class _Unused(NamedTuple):
    """A gradient that no update has used yet."""

    source: GradientSet
    grad: "weakref.ref[torch.Tensor]"
    version: int
    passes: Passes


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
        self._unused: dict[int, _Unused] = {}
        self._earlier: dict[int, Passes] = {}
        """The passes that each gradient still holds as another begins."""
        self._witness: tuple[int, torch.Tensor] | None = None
        """One parameter of the latest pass, and whether that left it a gradient other than zero."""
        self._updated: set[int] = set()
        """The parameters that a hook has updated during the pass under way."""
        self._keeps_first = False
        """LBFGS calls its closure at many weights, and only the first call is at the step's."""

    def find_parameters(self) -> None:
        """Modules may be lazy, or be given new parameters or another device."""
        self._weights = {w.key: w for w in self._tree.weights() if w.is_parameter}
        self._events.send(Listener.on_parameters, self._weights)
        self._hook()

    def is_untouched(self, parameter: torch.Tensor) -> bool:
        """Whether its gradient is as the backward pass left it, and holds no loss scale."""
        unused = self._unused.get(id(parameter))
        if unused is None or unused.source.scale is not None or unused.grad() is not parameter.grad:
            return False
        return private.version_of(parameter.grad) == unused.version

    def before_autograd(self, roots: object, weights: object) -> None:
        self._earlier, self._reached, self._updated = {}, set(), set()
        changed = {}
        for key, unused in self._unused.items():
            if (grad := unused.grad()) is not None and grad is self._weights[key].tensor.grad:
                self._earlier[key] = unused.passes
                if private.version_of(grad) != unused.version:
                    changed[key] = grad
        # Only the device knows whether a gradient was cleared, or merely clipped.
        with torch.no_grad():
            if any(not each.is_used for key in changed for each in self._earlier[key]):
                self._flag(changed, norms_of(changed, None)[0].values.any())
            elif self._witness and (key := self._witness[0]) in self._earlier.keys() - changed:
                # Clearing through `.data` moves no version counter.
                source, now = self._unused[key].source, _is_nonzero(self._weights[key].tensor.grad)
                keys = [each for each in self._earlier if self._unused[each].source is source]
                self._flag(keys, now | ~self._witness[1])

    def _flag(self, keys: Collection[int], is_kept: torch.Tensor) -> None:
        distinct = {id(self._earlier[key]): self._earlier[key] for key in keys}
        flagged = {at: _flagged(passes, is_kept) for at, passes in distinct.items()}
        self._earlier |= {key: flagged[id(self._earlier[key])] for key in keys}

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.find_parameters()

    def before_update(self, update: Update) -> None:
        self._keeps_first = update.has_closure and isinstance(update.optimizer, LBFGS)
        if self._keeps_first:
            self._unused = {}
        if update.has_closure or update.is_past:
            return
        assigned = {}
        for parameter in update.parameters:
            unused, grad = self._unused.get(key := id(parameter)), parameter.grad
            if grad is None:
                self._unused.pop(key, None)
            elif update.in_backward or not unused or unused.grad() is not grad:
                assigned[key] = grad  # The loop has set this `.grad`, or the pass is not over.
        if update.in_backward:
            self._updated |= assigned.keys()
            self._show(assigned, self._roots.scale, self._roots.reach(set(assigned)))
        else:
            self._show(assigned, getattr(update.optimizer, "grad_scale", None), None)

    def on_update(self, update: Update) -> None:
        self._keeps_first = False
        used = self._take(update)
        update.used = {} if self.is_withheld else used

    def on_skip(self, update: Update) -> None:
        self._take(update)

    def _take(self, update: Update) -> dict[int, GradientSet]:
        keys = map(id, update.parameters)
        taken = {key: unused for key in keys if (unused := self._unused.pop(key, None))}
        for passes in {id(each.passes): each.passes for each in taken.values()}.values():
            update.passes |= passes
        for each in update.passes:
            each.is_used = True
        return {key: unused.source for key, unused in taken.items()}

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
        # A second visit shows that an exception has ended the earlier pass.
        if not self._reached or id(parameter) in self._reached:
            if is_capturing():
                return
            with self._events.faults.guard(PART):
                private.after_backward(self._end_pass)
        self._reached.add(id(parameter))

    def _end_pass(self) -> None:
        reached, self._reached = self._reached, set()
        if not reached:
            return
        with self._events.faults.guard(PART), torch.no_grad():
            backward, scale = self._roots.reach(reached), self._roots.scale
            self._events.send(Listener.on_backward)
            # Other ranks may have used a parameter that this one has not.
            keys = self._weights.keys() if world_size() > 1 else reached
            grads = {
                key: grad
                for key, weight in self._weights.items()
                if key in keys
                and key not in self._updated
                and (grad := weight.tensor.grad) is not None
                and not (self._keeps_first and key in self._unused)
            }
            self._show(grads, scale, backward)
            last = next((key for key in reversed(grads) if not grads[key].is_sparse), None)
            self._witness = None if last is None else (last, _is_nonzero(grads[last]))
        self._roots.end_if_unseen()

    def _show(
        self,
        grads: dict[int, torch.Tensor],
        scale: torch.Tensor | None,
        backward: BackwardPass | None,
    ) -> None:
        """Without `backward`, the loop has made these gradients, perhaps from those of a pass."""
        if not grads:
            return
        shown = GradientSet(grads, scale)
        alone: Passes = {backward: None} if backward else {}
        sums: dict[int, Passes] = {}
        for key, grad in grads.items():
            passes = alone
            if backward is None and key in self._unused:
                passes = self._unused[key].passes
            elif backward and (earlier := self._earlier.get(key)):
                if id(earlier) not in sums:  # Most parameters share theirs.
                    recent = list(earlier.items())[-MOST_PASSES:]
                    sums[id(earlier)] = {p: flag for p, flag in recent if not p.is_used} | alone
                passes = sums[id(earlier)]
            self._unused[key] = _Unused(shown, weakref.ref(grad), private.version_of(grad), passes)
        if not self.is_withheld:
            with torch.no_grad():
                self._events.send(Listener.on_gradients, shown)
        shown.grads = {}  # Training has to be able to free them.


def _is_nonzero(grad: torch.Tensor) -> torch.Tensor:
    """Judges a large gradient by its first row."""
    local = private.local_part(grad)
    return (local[0] if local.numel() > _SMALL else local).any()


def _flagged(passes: Passes, is_kept: torch.Tensor) -> Passes:
    return {
        each: is_kept if flag is None else flag.to(is_kept) & is_kept
        for each, flag in passes.items()
    }
