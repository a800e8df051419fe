"""Turns the calls of the models and of the loss into events."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.events import Events, Listener
from tb_layerstats.backends.torch.model.hooks import ModuleHook
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.tensors import nested


class ModelCalls(Listener):
    """Sends `on_call` and `on_result` for each model, from `begin` until `stop`."""

    part = "following the model's calls"

    def __init__(self, tree: ModuleTree, events: Events) -> None:
        self._tree, self._events = tree, events
        self._handles: dict[str, list[RemovableHandle]] = {}
        self._heard: set[str] = set()
        self._is_stopped = False

    @property
    def entrance(self) -> nn.Module | None:
        """The module through which the only model is called, if its calls could be heard."""
        roots = [node for node in self._tree.nodes() if node.parent is None]
        return roots[0].entrance if len(roots) == 1 and roots[0].name in self._heard else None

    def begin(self, with_children: bool) -> None:
        """`with_children` also follows a model's outermost modules until it is called itself."""
        for node in self._tree.nodes():
            is_wanted = node.parent is None or (with_children and _may_be_outermost(node))
            if is_wanted and node.takes_lasting_hooks:
                before, after = (
                    ModuleHook(functools.partial(hear, node), self._events.faults, self.part)
                    for hear in (self._before, self._after)
                )
                self._handles[node.name] = [
                    node.entrance.register_forward_pre_hook(before, with_kwargs=True),
                    node.entrance.register_forward_hook(after),
                ]

    def stop(self) -> None:
        """A hook that was never heard stays, as a compiled graph would notice its loss."""
        self._is_stopped = True
        self._remove(list(self._heard))

    def on_close(self) -> None:
        self._remove(list(self._handles))

    def _before(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        # A call during the backward pass is a recomputation.
        if self._is_stopped or not torch.is_grad_enabled() or private.in_backward():
            return
        if private.is_redirected(node.module):
            return
        if node.name not in self._heard and node.parent is None:
            self._remove([n.name for n in self._tree.nodes() if n.parent and n.is_within(node)])
        self._heard.add(node.name)
        self._events.send(Listener.on_call, node, args, kwargs)

    def _after(self, node: TorchNode, args: tuple, result: object) -> None:
        self._events.send(Listener.on_result, node, result)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            for handle in self._handles.pop(name, ()):
                handle.remove()


class LossCalls(Listener):
    """Sends the events of the loss, for the module given as `loss=` or for logged values."""

    part = "following the loss"

    def __init__(self, loss: nn.Module | None, events: Events) -> None:
        self._loss, self._events = loss, events
        self._handles: list[RemovableHandle] = []

    def begin(self) -> None:
        if self._loss is not None:
            self.follow(self._loss, self._hear)

    def follow(self, module: nn.Module, hear: Callable[..., None]) -> None:
        """Calls `hear(args, kwargs, result)` after each call of the module, until watching ends."""
        if not isinstance(module, torch.jit.ScriptModule):
            hook = ModuleHook(hear, self._events.faults, self.part)
            self._handles.append(module.register_forward_hook(hook, with_kwargs=True))

    def log(self, value: object) -> None:
        self._events.send(Listener.on_loss, value)
        self.show_graph(value)

    def show_graph(self, value: object) -> None:
        if self._loss is None and isinstance(value, torch.Tensor):
            self._events.send(Listener.on_loss_graph, value)

    def on_close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _hear(self, args: tuple, kwargs: dict[str, object], result: object) -> None:
        value = next(iter(nested.tensors(result)), None)
        if value is None or private.in_backward():
            return
        arguments = nested.tensors([*args, *kwargs.values()])
        if torch.is_grad_enabled():
            self._events.send(Listener.on_loss, value)
            self._events.send(Listener.on_loss_call, self._loss, arguments)
        else:
            self._events.send(Listener.on_validation_loss, self._loss, arguments, value)


def _may_be_outermost(node: TorchNode) -> bool:
    above = node.parent
    while above and above.parent:
        if private.has_forward(above.module):
            return False
        above = above.parent
    in_graph = above is not None and above.entrance is not above.module
    # A loss or a metric is no model, and has no parameters.
    has_parameters = next(node.module.parameters(), None) is not None
    return private.has_forward(node.module) and has_parameters and not in_graph
