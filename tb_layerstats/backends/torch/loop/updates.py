"""Hears the optimizers that update a model, and knows which of them makes the steps."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.adam import step_counts
from tb_layerstats.backends.torch.model.hooks import is_capturing
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.faults import Faults

_PART = "following the optimizer"
_PATIENCE = 1000
"""Updates by other optimizers in a row, after which the steps must have stopped."""


class Updates:
    """`before(optimizer, has_closure, is_new)` and `after(optimizer, is_step)` frame each one."""

    def __init__(
        self,
        network: TorchNetwork,
        optimizer: Optimizer | None,
        faults: Faults,
        before: Callable[[Optimizer, bool, bool], None],
        after: Callable[[Optimizer, bool], None],
    ) -> None:
        self._network, self._faults, self._before, self._after = network, faults, before, after
        self._is_chosen = optimizer is not None
        self._leader = None if optimizer is None else weakref.ref(innermost(optimizer))
        self._led = self._waited = 0
        self._known: weakref.WeakKeyDictionary[Optimizer, tuple[int, set[int]]]
        self._known = weakref.WeakKeyDictionary()
        self._active: tuple[weakref.ref[Optimizer], bool] | None = None
        """The optimizer whose update is under way, and whether it has a closure."""
        self._handles: list[RemovableHandle] = []
        self.on_other: Callable[[], None] = lambda: None
        """Called for each update of some other model."""

    @property
    def leader(self) -> Optimizer | None:
        return self._leader() if self._leader else None

    @property
    def is_under_way(self) -> bool:
        return self._active is not None

    @property
    def are_over(self) -> bool:
        """Whether every optimizer that updated the model has been dropped."""
        return self._led > 0 and not any(keys for _, keys in self._known.values())

    def begin(self) -> None:
        # They must run as they are, also where the optimizer's step is compiled.
        self._handles = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._enter)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._leave)),
        ]

    def note_backward(self) -> None:
        if self._active and not self._active[1]:  # An exception must have ended that update.
            self._active = None

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None:
        if is_capturing():
            return self._faults.warn("updates that a CUDA graph replays are not seen or counted.")
        with self._faults.guard(_PART):
            outer = self._active and self._active[0]()
            if outer is not None and outer is not optimizer:  # One optimizer wraps another.
                return
            count = sum(len(group["params"]) for group in optimizer.param_groups)
            is_new = self._known.get(optimizer, (None,))[0] != count
            if is_new:
                self._meet(optimizer, count)
            if self._known[optimizer][1]:
                has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
                self._active = weakref.ref(optimizer), has_closure
                self._before(optimizer, has_closure, is_new)
            else:
                self.on_other()

    def _leave(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None:
        if self._active is None or self._active[0]() is not optimizer:
            return
        self._active = None
        with self._faults.guard(_PART):
            is_step = innermost(optimizer) is self.leader
            self._led += is_step
            self._waited = 0 if is_step else self._waited + 1
            self._after(optimizer, is_step)
            if self._waited == _PATIENCE:
                self._faults.warn(
                    f"the optimizer whose updates are the steps has made none for {_PATIENCE:,} "
                    "of another's, so nothing is measured. Pass that one as optimizer=."
                )

    def _meet(self, optimizer: Optimizer, count: int) -> None:
        keys = keys_of(optimizer) & {weight.key for weight in self._network.weights()}
        leader, is_first_sight = self.leader, optimizer not in self._known
        self._known[optimizer] = count, keys
        # A later phase of training makes a new optimizer for the same parameters.
        succeeds = (
            leader is not None and is_first_sight and self._led > 1 and keys & keys_of(leader)
        )
        if keys and (leader is None or (succeeds and not self._is_chosen)):
            self._leader = weakref.ref(innermost(optimizer))


def keys_of(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def innermost(optimizer: Any) -> Optimizer:
    """Lightning, Accelerate and others wrap the optimizer that does the work."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def steps_of(optimizer: Optimizer | None) -> int:
    """The updates that its state remembers. Plain SGD keeps no count."""
    return int(max(step_counts(optimizer).values(), default=0)) if optimizer else 0


def find_helpers(keys: set[int]) -> tuple[bool, bool]:
    """Whether a `GradScaler` is in the middle of an update, and whether any of these parameters
    is under `DistributedDataParallel`.

    Nothing leads from a model or an optimizer to either, and gradients that are scaled or not
    averaged look like any others. So the garbage collector is asked, once for each optimizer.
    """
    kinds = (torch.amp.GradScaler, DistributedDataParallel)
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    wrappers = [each for each in found if isinstance(each, DistributedDataParallel)]
    is_scaled = any(private.scaler_round(each) for each in found if each not in wrappers)
    return is_scaled, any(id(p) in keys for each in wrappers for p in each.parameters())
