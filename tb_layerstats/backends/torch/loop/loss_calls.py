"""Turns the calls of the loss into events, be it a module, a function, or a part of the model."""

from collections.abc import Callable

import torch
from torch import nn

from tb_layerstats.backends.torch.loop.calls import ModelCalls
from tb_layerstats.backends.torch.loop.events import BackwardPass, Events, Listener, LossResult
from tb_layerstats.backends.torch.loop.loss_functions import OPERATORS, as_module_call
from tb_layerstats.backends.torch.loop.passes import BackwardRoots
from tb_layerstats.backends.torch.model.hooks import ModuleHook, on_gradient
from tb_layerstats.backends.torch.model.replicas import this_thread
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.graph import sources_of
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.task.study import MOST_VALUES

_LEARNING_PASSES = 8
"""The first passes show which loss training uses, and so which calls are validation's."""
_CROSS_ENTROPIES = "cross_entropy_loss", "nll_loss_nd"
"""Where training's loss is written out by hand, as for soft labels, these still mean validation's.
Any other function may be a mere metric."""


class LossCalls(Listener):
    """Sends `on_loss_call` and `on_evaluation_loss`."""

    part = "following the loss"

    def __init__(
        self,
        module: nn.Module | None,
        events: Events,
        calls: ModelCalls,
        roots: BackwardRoots,
        are_wanted: Callable[[], bool],
    ) -> None:
        """Training's calls of a loss function are heard only while they `are_wanted`."""
        self._module, self._events, self._calls, self._roots = module, events, calls, roots
        self._are_wanted = are_wanted
        self._hooks: list[ModuleHook] = []
        self._is_in_module = self._was_evaluating = False
        self._passes, self._is_listening = 0, True
        self._made: list[str | int] = []
        """What has made the root of the pass under way: a function, or a place in a result."""
        self._maker: str | int | None = None
        """The same for the model's latest pass, if it was nothing else."""
        self._is_by_hand = False
        """That pass went through none of PyTorch's losses, and the model returned no loss."""

    def begin(self) -> None:
        if (module := self._module) is not None and not isinstance(module, torch.jit.ScriptModule):
            enter, leave = (
                ModuleHook(hear, self._events.faults, self.part)
                for hear in (self._enter_module, self._leave_module)
            )
            self._hooks = [enter.before(module), leave.after(module, with_kwargs=True)]

    def on_loss_function(self, name: str, arguments: tuple, value: torch.Tensor) -> None:
        if self._is_in_module or not self._calls.are_heard():
            return
        if self._is_evaluation(value):
            if this_thread.replica:  # It is the loss of a part of the batch.
                return
            stands_in = self._is_by_hand and name in _CROSS_ENTROPIES
            if name == self._maker or stands_in or type(self._module) is OPERATORS[name][0]:
                self._send(*as_module_call(name, arguments), value)
        elif self._module is None and self._is_listening:
            self._mark(value, name)
            self._send(*as_module_call(name, arguments), value)

    on_bare_loss = on_loss_function

    def on_result(self, node: TorchNode, result: object) -> None:
        if self._module is None and node.name == self._calls.first:
            for place, each in enumerate(nested.tensors(result)):
                if not each.ndim:
                    self._mark(each, place)

    def on_evaluation(self, inputs: torch.Tensor | None) -> None:
        if self._calls.has_left_training:  # Its loss will have a graph.
            self.ignore(Listener.on_loss_function, Listener.on_step_begin, when=False)

    def after_evaluation(self, results: list[torch.Tensor]) -> None:
        # Without targets the model returns no loss, and something else may stand there.
        place = self._maker if isinstance(self._maker, int) else len(results)
        if place < len(results) and not results[place].ndim:
            self._send(None, [], results[place])

    def on_step_begin(self, steps_done: int) -> None:
        if not (self._is_listening and self._are_wanted()):
            self._decide()

    def on_mode(self, mode: object) -> None:
        self._decide()

    def before_autograd(self, roots: object, weights: object) -> None:
        self._is_in_module, self._made = False, []
        self._was_evaluating = self._calls.has_left_training
        if self._is_listening and len(tensors := nested.tensors(roots)) == 1:
            nodes = sources_of(tensors[0])
            self._made = [each for node in nodes for each in node.metadata.get(id(self), ())]

    def on_pass(self, backward: BackwardPass) -> None:
        # A call that passed for an evaluation has no mark, and shows nothing.
        if backward.reached and not self._was_evaluating:
            self._passes += 1
            backward.is_one_call = any(isinstance(each, str) for each in self._made)
            # A model that returns its loss may compute other losses on the way.
            self._maker = min(self._made, key=lambda each: isinstance(each, str), default=None)
            self._is_by_hand = self._module is None and not (self._made or backward.results)

    def on_close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _is_evaluation(self, value: torch.Tensor) -> bool:
        return self._calls.has_left_training or not value.requires_grad

    def _decide(self) -> None:
        self._is_listening = self._passes < _LEARNING_PASSES or self._are_wanted()
        is_idle = not self._is_listening
        self.ignore(Listener.on_result, Listener.on_pass, when=is_idle)
        self.ignore(Listener.before_autograd, when=is_idle and self._module is None)
        is_idle &= not self._calls.has_left_training
        self.ignore(Listener.on_loss_function, Listener.on_step_begin, when=is_idle)

    def _mark(self, value: torch.Tensor, maker: str | int) -> None:
        if value.grad_fn is not None:
            value.grad_fn.metadata.setdefault(id(self), []).append(maker)

    def _enter_module(self, args: tuple, kwargs: dict[str, object]) -> None:
        self._is_in_module |= self._calls.are_heard()

    def _leave_module(self, args: tuple, kwargs: dict[str, object], result: object) -> None:
        self._is_in_module = False
        is_whole = self._calls.are_heard() and not this_thread.replica
        if is_whole and (values := nested.tensors(result)):
            self._send(self._module, nested.tensors([*args, *kwargs.values()]), values[0])

    def _send(
        self, loss: nn.Module | None, arguments: list[torch.Tensor], value: torch.Tensor
    ) -> None:
        if value.numel() <= MOST_VALUES:
            result = LossResult(value.detach().clone())
        else:
            mean = value.detach().mean(dtype=torch.float32)
            result = LossResult(mean.expand(value.shape), is_exact=False)
        if value.requires_grad:
            on_gradient(value, self._roots.pass_through, result)
        if loss is None or self._is_evaluation(value):
            self._events.send(Listener.on_evaluation_loss, loss, arguments, result)
        else:
            self._events.send(Listener.on_loss_call, loss, arguments, result)
