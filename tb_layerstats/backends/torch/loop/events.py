"""What happens in a PyTorch training loop, as events that any number of listeners may hear."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec

import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.backends.torch.model.walk import TorchNode, TorchWeight
from tb_layerstats.backends.torch.tensors.norms import Norms, norms_of
from tb_layerstats.faults import Faults

_P = ParamSpec("_P")


class GradientSet:
    """The gradients that one backward pass has left, or that the loop has assigned itself."""

    def __init__(self, grads: Mapping[int, torch.Tensor], scale: torch.Tensor | None) -> None:
        self.grads = grads
        """By the ids of their parameters. It is emptied after `on_gradients`."""
        self.scale = scale
        """The loss scale, which is still in the gradients."""

    @functools.cached_property
    def norms(self) -> list[Norms]:
        """They are computed once for all listeners, if one asks during `on_gradients`."""
        return norms_of(self.grads, self.scale)


@dataclass
class Update:
    """One call of an optimizer that holds some of the model's parameters."""

    optimizer: Optimizer
    parameters: list[torch.Tensor]
    """The model's parameters among the optimizer's."""
    has_closure: bool
    is_step: bool
    """Whether this optimizer's updates are the steps."""
    used: dict[int, GradientSet] = field(default_factory=dict)
    """Where the gradient of each parameter came from. It is known by `on_update`."""


class Listener:
    """The events, in the order of a step. A subclass overrides those that it needs."""

    part: str
    """What a warning calls the listener's work if it fails."""

    def on_parameters(self, weights: Mapping[int, TorchWeight]) -> None:
        """The model's parameters have been found anew. They come by their ids."""

    def on_step_begin(self, steps_done: int) -> None:
        """Training has begun, or a step has ended and been measured if that was due."""

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        """Training calls a model. Calls are heard only until the probe has its examples."""

    def on_result(self, node: TorchNode, result: object) -> None:
        """A model has returned."""

    def on_loss_call(self, loss: nn.Module, arguments: list[torch.Tensor]) -> None:
        """Training has called the module given as `loss=`."""

    def on_loss_graph(self, value: torch.Tensor) -> None:
        """There is no such module, but a loss has been seen whose graph may be intact."""

    def on_loss(self, value: object) -> None:
        """This number or tensor counts towards the loss of the step under way."""

    def on_backward(self) -> None:
        """A backward pass that reached the model has ended."""

    def on_gradients(self, gradients: GradientSet) -> None:
        """These gradients replace the parameters' earlier ones. An update may yet use them."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer that is new, or has new parameters, is about to update the model."""

    def before_update(self, update: Update) -> None:
        """The weights are still as they were. With a closure, the backward pass is yet to come."""

    def on_update(self, update: Update) -> None:
        """The optimizer has returned."""

    def on_other_update(self) -> None:
        """An optimizer has updated some other model."""

    def on_step_end(self, count: int, losses: Sequence[object]) -> None:
        """`count` steps are over, updated or skipped by a scaler, and not yet measured."""

    def on_validation_loss(
        self, loss: nn.Module, arguments: list[torch.Tensor], value: torch.Tensor
    ) -> None:
        """The module given as `loss=` has been called without gradients."""

    def on_validation_end(self) -> None:
        """The calls of `on_validation_loss` since the last step were one pass, which is over."""

    def on_close(self) -> None:
        """Watching ends, and every hook has to go."""


class Events:
    """Tells the listeners in order. A fault in one is a warning, and the others still hear."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self._hearers: dict[str, list[tuple[Callable[..., None], str]]] = {}

    def add(self, *listeners: Listener) -> None:
        for listener in listeners:
            for name, event in vars(Listener).items():
                if callable(event) and getattr(type(listener), name) is not event:
                    hearer = getattr(listener, name), listener.part
                    self._hearers.setdefault(name, []).append(hearer)

    def send(
        self, event: Callable[Concatenate[Listener, _P], None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """`event` is a method of `Listener`."""
        for hear, part in self._hearers.get(event.__name__, ()):
            try:
                hear(*args, **kwargs)
            except Exception as error:
                self.faults.report(part, error)

    def close(self) -> None:
        """Sends `on_close`. No event is heard after it, not even the rest of one under way."""
        self.send(Listener.on_close)
        for hearers in self._hearers.values():
            hearers.clear()
