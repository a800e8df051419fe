"""Turns the optimizers' updates into events, and knows whose updates are the steps."""

import weakref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.adam import step_counts
from tb_layerstats.backends.torch.loop.events import Events, Listener, Update
from tb_layerstats.backends.torch.model.hooks import is_capturing
from tb_layerstats.backends.torch.model.tree import ModuleTree

_PATIENCE = 1000
"""Updates by other optimizers in a row, after which the steps must have stopped."""
_Facts = tuple[list[torch.Tensor], bool, bool, bool]
"""The fields of an `Update` after its optimizer, which an exception must not leave us holding."""


class OptimizerUpdates(Listener):
    """Sends `on_optimizer`, `before_update`, `on_update`, `on_skip` and `on_other_update`."""

    part = "following the optimizer"

    def __init__(self, tree: ModuleTree, events: Events, chosen: Optimizer | None) -> None:
        self._tree, self._events, self._faults = tree, events, events.faults
        self._is_chosen = chosen is not None
        self._leader = None if chosen is None else weakref.ref(innermost(chosen))
        self._led = self._waited = 0
        """The leader's updates, and the other optimizers' since its last."""
        self._known: weakref.WeakKeyDictionary[Optimizer, tuple[int, set[int]]]
        self._known = weakref.WeakKeyDictionary()
        """For each, how many parameters it holds, and the ids of those that are the model's."""
        self._active: tuple[weakref.ref[Optimizer], _Facts] | None = None
        """The optimizer whose update is under way."""
        self._handles: list[RemovableHandle] = []
        self._calls = self._calls_before_scaler = 0

    @property
    def leader(self) -> Optimizer | None:
        """The optimizer whose updates are the steps."""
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
            register_optimizer_step_pre_hook(torch.compiler.disable(self.enter)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._leave)),
        ]

    def on_backward(self) -> None:
        if self._active and not self._active[1][1]:  # An exception must have ended that update.
            self._active = None

    def before_scaler_step(self, optimizer: Optimizer) -> None:
        self._calls_before_scaler = self._calls

    def after_scaler_step(self, optimizer: Optimizer) -> None:
        if self._calls == self._calls_before_scaler and (facts := self._facts(optimizer, False)):
            self._calls += 1  # One scaler may wrap another.
            self._events.send(Listener.on_skip, Update(optimizer, *facts))

    def on_close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def enter(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None:
        if is_capturing():
            return self._faults.warn("updates that a CUDA graph replays are not seen or counted.")
        outer = self._active and self._active[0]()
        if outer is not None and outer is not optimizer:  # One optimizer wraps another.
            return None
        self._calls += 1
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        try:
            facts = self._facts(optimizer, has_closure)
        except Exception as error:
            return self._faults.report(self.part, error)
        if facts is None:
            return self._events.send(Listener.on_other_update, optimizer)
        self._active = weakref.ref(optimizer), facts
        return self._events.send(Listener.before_update, Update(optimizer, *facts))

    def _leave(self, optimizer: Optimizer, args: tuple, kwargs: dict[str, object]) -> None:
        if self._active is None or self._active[0]() is not optimizer:
            return
        update, self._active = Update(optimizer, *self._active[1]), None
        self._led += update.is_step
        self._waited = 0 if update.is_step or update.in_backward else self._waited + 1
        self._events.send(Listener.on_update, update)
        if self._waited == _PATIENCE:
            self._faults.warn(
                f"the optimizer whose updates are the steps has made none for {_PATIENCE:,} "
                "of another's, so nothing is measured. Pass that one as optimizer=."
            )

    def _facts(self, optimizer: Optimizer, has_closure: bool) -> _Facts | None:
        """None if it holds none of the model's parameters."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        count, ours = self._known.get(optimizer) or (None, set())
        if count != len(parameters):
            self._meet(optimizer, len(parameters))
            if ours := self._known[optimizer][1]:
                self._events.send(Listener.on_optimizer, optimizer)
        if not ours:
            return None
        if not ours.issuperset(map(id, parameters)):
            parameters = [each for each in parameters if id(each) in ours]
        return parameters, has_closure, innermost(optimizer) is self.leader, private.in_backward()

    def _meet(self, optimizer: Optimizer, count: int) -> None:
        # A lazy parameter is no weight yet, but stays the same object when it becomes one.
        lazy = {id(p) for model in self._tree.models.values() for p in model.parameters()}
        keys = keys_of(optimizer) & (lazy | {w.key for w in self._tree.weights() if w.is_parameter})
        leader, is_first_sight = self.leader, optimizer not in self._known
        self._known[optimizer] = count, keys
        # A later phase of training makes a new optimizer for the same parameters.
        succeeds = (
            leader is not None and is_first_sight and self._led > 1 and keys & keys_of(leader)
        )
        if (
            keys
            and not private.in_backward()
            and (leader is None or (succeeds and not self._is_chosen))
        ):
            self._leader = weakref.ref(innermost(optimizer))


def keys_of(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def innermost(optimizer: Optimizer) -> Optimizer:
    """Lightning, Accelerate and others wrap the optimizer that does the work."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    return optimizer


def steps_of(optimizer: Optimizer | None) -> int:
    """The updates that its state remembers. Plain SGD keeps no count."""
    return int(max(step_counts(optimizer).values(), default=0)) if optimizer else 0
