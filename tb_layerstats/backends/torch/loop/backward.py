"""Turns backward passes into events, and knows which gradients each update has used.

By the time of an update a gradient may have been clipped, so listeners are shown it as the backward
pass leaves it. Which pass is a step's last cannot be known, so each one replaces the one before.
"""

import weakref
from typing import NamedTuple

import torch
from torch.optim import LBFGS
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop.events import Events, GradientSet, Listener, Update
from tb_layerstats.backends.torch.model.hooks import is_capturing
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchWeight
from tb_layerstats.core.windows import PART


class _Unused(NamedTuple):
    """A gradient that no update has used yet."""

    source: GradientSet
    grad: "weakref.ref[torch.Tensor]"
    version: int


class BackwardPasses(Listener):
    """Sends `on_parameters`, `on_backward` and `on_gradients`, and fills in `Update.used`."""

    part = PART

    def __init__(
        self, tree: ModuleTree, events: Events, scaler: torch.amp.GradScaler | None
    ) -> None:
        self.is_withheld = False
        """The gradients at hand are not the true ones, so no listener is shown any."""
        self._tree, self._events, self._scaler = tree, events, scaler
        self._weights: dict[int, TorchWeight] = {}
        self._handles: dict[int, RemovableHandle] = {}
        self._needed_by: set[object] = {self}
        """Who needs the hooks on the parameters. This object does until the first step ends."""
        self._reached: set[int] = set()
        self._unused: dict[int, _Unused] = {}
        self._keeps_first = False
        """LBFGS calls its closure at many weights, and only the first call is at the step's."""
        self._may_have_missed = False
        """The hooks came in the middle of a step, whose backward pass may be over."""

    def find_parameters(self) -> None:
        """Modules may be lazy, or be given new parameters or another device."""
        self._weights = {w.key: w for w in self._tree.weights() if w.is_parameter}
        self._events.send(Listener.on_parameters, self._weights)
        self._hook()

    def need(self, listener: object, is_needed: bool = True) -> None:
        """The hooks cost time at every step, so they are there only while someone needs them."""
        if is_needed:
            self._may_have_missed |= not self._handles
            self._needed_by.add(listener)
        else:  # A step may be under way, so they go when the next one begins.
            self._needed_by.discard(listener)

    def is_untouched(self, parameter: torch.Tensor) -> bool:
        """Whether its gradient is as the backward pass left it, and holds no loss scale."""
        unused = self._unused.get(id(parameter))
        if unused is None or unused.source.scale is not None or unused.grad() is not parameter.grad:
            return False
        return private.version_of(parameter.grad) == unused.version

    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.find_parameters()

    def before_update(self, update: Update) -> None:
        self._keeps_first = update.has_closure and isinstance(update.optimizer, LBFGS)
        if self._keeps_first:
            self._unused = {}
        if update.has_closure or not self._handles:
            return
        assigned = {}
        for parameter in update.parameters:
            unused, grad = self._unused.get(key := id(parameter)), parameter.grad
            if grad is None:
                self._unused.pop(key, None)
            elif unused.grad() is not grad if unused else not self._may_have_missed:
                assigned[key] = grad  # The loop has set this `.grad` itself.
        self._show(assigned, getattr(update.optimizer, "grad_scale", None))

    def on_update(self, update: Update) -> None:
        self._keeps_first = self._may_have_missed = False
        for key in map(id, update.parameters):
            if (unused := self._unused.pop(key, None)) and not self.is_withheld:
                update.used[key] = unused.source

    def on_step_end(self, count: int, losses: object) -> None:
        self._needed_by.discard(self)

    def on_step_begin(self, steps_done: int) -> None:
        self._may_have_missed = False
        if self._handles and not self._needed_by:
            self._hook()

    def on_close(self) -> None:
        self._weights, self._unused = {}, {}
        self._hook()

    def _hook(self) -> None:
        wanted = self._weights if self._needed_by else {}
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
            self._events.send(Listener.on_backward)
            # Other ranks may have used a parameter that this one has not.
            keys = self._weights.keys() if world_size() > 1 else reached
            grads = {
                key: grad
                for key, weight in self._weights.items()
                if key in keys
                and (grad := weight.tensor.grad) is not None
                and not (self._keeps_first and key in self._unused)
            }
            self._show(grads, self._scaler and private.loss_scale(self._scaler))

    def _show(self, grads: dict[int, torch.Tensor], scale: torch.Tensor | None) -> None:
        if not grads or self.is_withheld:
            return
        shown = GradientSet(grads, scale)
        for key, grad in grads.items():
            self._unused[key] = _Unused(shown, weakref.ref(grad), private.version_of(grad))
        with torch.no_grad():
            self._events.send(Listener.on_gradients, shown)
        shown.grads = {}  # Training has to be able to free them.
