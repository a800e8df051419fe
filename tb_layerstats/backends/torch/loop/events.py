"""What happens in a PyTorch training loop, as events that any number of listeners may hear."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import cast

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import TypeVarTuple, Unpack

from tb_layerstats.backends.torch.model.walk import TorchNode, TorchWeight
from tb_layerstats.backends.torch.tensors.norms import Norms, norms_of
from tb_layerstats.core.tap import Mode
from tb_layerstats.faults import Faults

_Arguments = TypeVarTuple("_Arguments")
_Event = Callable[..., None]
"""A method of `Listener`."""


class GradientSet:
    """The gradients that one backward pass has left, or that the loop has assigned itself."""

    def __init__(self, grads: Mapping[int, torch.Tensor], scale: torch.Tensor | None) -> None:
        self.grads = grads
        """By the ids of their parameters. It is emptied after `on_gradients`."""
        self.size = len(grads)
        self.scale = scale
        """The loss scale, which is still in the gradients."""
        self.known_norms: list[Norms] | None = None

    @property
    def norms(self) -> list[Norms]:
        """They are computed once for all listeners, if one asks during `on_gradients`."""
        if self.known_norms is None:
            self.known_norms = norms_of(self.grads, self.scale)
        return self.known_norms


@dataclass(eq=False)
class LossResult:
    """What one call of the loss has returned."""

    value: torch.Tensor
    """A copy, without its graph."""
    is_exact: bool = True
    """Of a result that is too large to keep, each entry of `value` is the mean."""
    weights: torch.Tensor | None = None
    """The gradient that a backward pass has sent into it, once one has."""
    has_gradient: bool = False
    """It has been backpropagated, if only by `autograd.grad`, as for an adversarial input."""


@dataclass(eq=False)
class BackwardPass:
    """One outermost backward pass."""

    loss: torch.Tensor | None = None
    """The sum of its roots without the loss scale; None if they are unknown, or no scalars."""
    results: list[LossResult] = field(default_factory=list)
    """The calls of the loss that it has passed through."""
    is_one_call: bool = False
    """Its root is one of the `results`, up to a constant factor."""
    reached: set[int] = field(default_factory=set)
    """The ids of the model's parameters that it has given a gradient."""
    is_used: bool = False
    """An update has used it."""


Passes = dict[BackwardPass, torch.Tensor | None]
"""The passes that a gradient is the sum of. One with a flag counts only if that is true."""
MOST_PASSES = 4096
"""No more are kept, so that a loop which never uses its gradients does not fill the memory."""


@dataclass
class Update:
    """One call of an optimizer that holds some of the model's parameters."""

    optimizer: Optimizer
    parameters: list[torch.Tensor]
    """The model's parameters among the optimizer's."""
    has_closure: bool
    is_step: bool
    """Whether this optimizer's updates are the steps."""
    in_backward: bool = False
    """A hook makes it during the backward pass. All such updates count as one optimizer's."""
    is_past: bool = False
    """The weights have changed already, by the time of `before_update`."""
    is_missed: bool = False
    """The loop has changed the gradients before all were seen. It is known by `on_update`."""
    steps: int = 1
    """The steps that it ends. Updates by hand may be recognised only after a few."""
    used: dict[int, GradientSet] = field(default_factory=dict)
    """Where the gradient of each parameter came from. It is known by `on_update`."""
    passes: Passes = field(default_factory=dict)
    """What those gradients are the sum of. It is known by `on_update` and `on_skip`."""

    @property
    def author(self) -> int:
        return -1 if self.in_backward else id(self.optimizer)


class Listener:
    """The events. A subclass overrides those that it needs.

    A quick step feels every call, so a listener ignores an event while it has no use for it.
    """

    part: str
    """What a warning calls the listener's work if it fails."""
    ignored: frozenset[_Event] = frozenset()
    events: "Events"
    """Those to which it has been added."""

    def ignore(self, *events: _Event, when: bool = True) -> None:
        """Stops hearing these events, or hears them again if `when` is false."""
        ignored = self.ignored.union(events) if when else self.ignored.difference(events)
        if changed := ignored ^ self.ignored:
            self.ignored = ignored
            self.events.find_hearers(changed)

    def leave(self) -> None:
        """It has nothing left to do, but perhaps `on_close`."""
        self.ignore(*(event for event in _EVENTS if event is not Listener.on_close))

    # These come from `wrappers.py`, for whatever model the program is training.

    def on_data_parallel(self, wrapper: nn.parallel.DistributedDataParallel) -> None:
        """The wrapper is being called."""

    def before_replicas(self, wrapper: nn.DataParallel, args: tuple, kwargs: dict) -> None:
        """The wrapper is being called, and will divide the arguments among several devices."""

    def after_replicas(self, wrapper: nn.DataParallel, args: tuple, result: object) -> None:
        """It has gathered their results."""

    def on_loss_function(self, name: str, arguments: tuple, value: torch.Tensor) -> None:
        """One of `loss_functions.OPERATORS` has returned a value that can be backpropagated."""

    def on_bare_loss(self, name: str, arguments: tuple, value: torch.Tensor) -> None:
        """One of them has returned a value without a graph."""

    def on_scale(self, scaler: torch.amp.GradScaler, scaled: object) -> None:
        """A scaler has multiplied a loss."""

    def before_autograd(self, roots: object, weights: object) -> None:
        """A backward pass begins, with the first two arguments of `torch.autograd.backward`."""

    def after_autograd(self, is_complete: bool) -> None:
        """That pass has returned, or raised."""

    def before_unscale(self, optimizer: Optimizer) -> None:
        """A scaler is about to take the loss scale out of the optimizer's gradients."""

    def before_scaler_step(self, optimizer: Optimizer) -> None:
        """A scaler is about to call the optimizer, unless a gradient has overflowed."""

    def after_scaler_step(self, optimizer: Optimizer) -> None:
        """The scaler has returned."""

    # These are about the watched model, and stand in the order of a step.

    def on_parameters(self, weights: Mapping[int, TorchWeight]) -> None:
        """The model's parameters have been found anew. They come by their ids."""

    def on_step_begin(self, steps_done: int) -> None:
        """Training has begun, or a step has ended and been measured if that was due."""

    def on_mode(self, mode: Mode) -> None:
        """The core has set what the gradient window keeps of the steps from here."""

    def before_call(self) -> None:
        """A model is about to be called, to train or to evaluate."""

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        """Training calls a model."""

    def on_result(self, node: TorchNode, result: object) -> None:
        """That call has returned."""

    def on_loss_call(
        self, loss: nn.Module, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        """A loss has been called with gradients. It may never be backpropagated into the model."""

    def on_backward(self) -> None:
        """A backward pass that reached the model has ended, or a pass within one has."""

    def on_gradients(self, gradients: GradientSet) -> None:
        """These gradients replace the parameters' earlier ones. An update may yet use them."""

    def on_pass(self, backward: BackwardPass) -> None:
        """An outermost backward pass is over, whether it has reached the model or not."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer that is new, or has new parameters, is about to update the model."""

    def before_update(self, update: Update) -> None:
        """The weights are still as they were. With a closure, the backward pass is yet to come."""

    def on_update(self, update: Update) -> None:
        """The optimizer has returned."""

    def on_skip(self, update: Update) -> None:
        """A scaler has left this update out."""

    def on_other_update(self, optimizer: Optimizer) -> None:
        """An optimizer is updating some other model."""

    def on_step_end(self, count: int, losses: Sequence[object]) -> None:
        """`count` steps are over and not yet measured. The last one's loss is the mean of these."""

    def on_late_loss(self, losses: Sequence[object]) -> None:
        """The loop has logged the loss of the step just ended, which replaces what was known."""

    def on_evaluation(self, inputs: torch.Tensor | None) -> None:
        """The model is called, and not to train it. `inputs` is the first tensor that it gets."""

    def on_evaluation_call(self, args: tuple, kwargs: dict[str, object]) -> None:
        """The same call, with all its arguments."""

    def after_evaluation(self, results: list[torch.Tensor]) -> None:
        """That call has returned."""

    def on_evaluation_loss(
        self, loss: nn.Module | None, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        """An evaluation has computed training's loss: with `loss`, or in the model itself."""

    def on_close(self) -> None:
        """Watching ends, and every hook has to go."""


_EVENTS = [
    event for name, event in vars(Listener).items() if name.startswith(("on_", "before_", "after_"))
]


class Events:
    """Tells the listeners in order. A fault in one is a warning, and the others still hear."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.hearers: dict[_Event, list[MethodType]] = {}
        """For each event, the methods that hear it at present."""
        self._listeners: list[Listener] = []
        self._is_muted = False
        self.find_hearers(_EVENTS)

    def add(self, *listeners: Listener) -> None:
        for listener in listeners:
            listener.events = self
        self._listeners += listeners
        self.find_hearers(_EVENTS)

    def find_hearers(self, events: Iterable[_Event]) -> None:
        """An event that is under way goes on to those who were to hear it."""
        for event in events:
            self.hearers[event] = [
                getattr(each, event.__name__)
                for each in self._listeners
                if getattr(type(each), event.__name__) is not event and event not in each.ignored
            ]

    def send(
        self, event: Callable[[Listener, Unpack[_Arguments]], None], *args: Unpack[_Arguments]
    ) -> None:
        for hear in self.hearers[event]:
            if self._is_muted:
                return
            try:
                hear(*args)
            except Exception as error:
                self.faults.report(cast(Listener, hear.__self__).part, error)

    def mute(self) -> None:
        """No event is heard from here on, not even the rest of one under way."""
        self._is_muted = True

    def close(self) -> None:
        """Sends `on_close`, which is the last event, and lets go of the listeners."""
        self.send(Listener.on_close)
        self.mute()
        self._listeners = []
        self.find_hearers(_EVENTS)
