"""Checkpoints: the one that training starts from, which may be loaded until the first update, and
those that it saves."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch.loop.backward import BackwardPasses
from tb_layerstats.backends.torch.loop.events import BackwardPass, Events, Listener, Update
from tb_layerstats.backends.torch.loop.optimizers import OptimizerUpdates, innermost, steps_of
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.core.variables import fingerprint

_trained: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
"""The models that this process has trained while they were watched, by their ids."""


class Start(Listener):
    """Tells the core that training begins, and again whenever the model turns out to be another."""

    part = "finding the first step"

    def __init__(
        self,
        training: TrainingRun,
        state: TrainingState,
        network: TorchNetwork,
        events: Events,
        backward: BackwardPasses,
        updates: OptimizerUpdates,
        on_sharded_later: Callable[[], None],
    ) -> None:
        self._training, self._network, self._events = training, network, events
        self._backward, self._updates, self._on_sharded_later = backward, updates, on_sharded_later
        is_known = all(id(model) in _trained for model in network.models.values())
        self._state = dataclasses.replace(
            state, fingerprint=fingerprint(network), has_trained_here=is_known
        )
        self._is_built, self._is_sharded = network.is_built(), network.is_sharded()
        self._has_called = self._is_settled = self._has_stepped = False
        self.has_trained = False

    def begin(self) -> None:
        counted = steps_of(self._updates.leader)
        self._training.on_train_begin(dataclasses.replace(self._state, optimizer_steps=counted))
        self._events.send(Listener.on_step_begin, self._training.progress.step)

    def is_untouched(self) -> bool:
        """Whether the weights are still those of the start. It may wait for a device."""
        return not self._has_stepped and self._state.fingerprint == fingerprint(self._network)

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if self._has_called:
            return
        self._has_called = True
        if self._network.is_sharded() != self._is_sharded:
            return self._on_sharded_later()
        self._backward.find_parameters()
        # Looking at a GPU's weights makes the host wait, and only earlier records call for that.
        are_near = not any(weight.tensor.is_cuda for weight in self._network.weights())
        present = fingerprint(self._network) if are_near or self._training.is_waiting else None
        if present != self._state.fingerprint:
            self._state = dataclasses.replace(self._state, fingerprint=present)
            self.begin()
        self._network.has_run = True

    def on_result(self, node: TorchNode, result: object) -> None:
        if (
            not self._is_built and not self._has_stepped
        ):  # A lazy module makes its parameters in its first call.
            self._is_built = self._network.is_built()
            self._backward.find_parameters()

    def before_update(self, update: Update) -> None:
        if not self._is_settled:
            self._is_settled = True
            self._network.has_run |= not update.has_closure
            if self._state.step is None and steps_of(self._updates.leader):
                self.begin()
            if not (update.has_closure or update.is_past):
                self._training.on_first_batch()

    def on_backward(self) -> None:
        self.has_trained = True
        _trained.update({id(model): model for model in self._network.models.values()})
        self.ignore(Listener.on_backward)

    def on_step_end(self, count: int, losses: object) -> None:
        self._has_called = self._is_settled = self._has_stepped = True
        self.ignore(
            Listener.on_call, Listener.on_result, Listener.before_update, Listener.on_step_end
        )


class FirstPass(Listener):
    """A loop without an optimizer gives no later sign before its first update.

    It hears after the study of the task, which takes the first call of the loss from this pass.
    """

    part = "measuring the start"

    def __init__(self, training: TrainingRun, network: TorchNetwork) -> None:
        self._training, self._network = training, network
        self._fingerprint: int | None = None

    def before_autograd(self, roots: object, weights: object) -> None:
        if self._training.awaits_first_batch and not self._network.is_sharded():
            self._fingerprint = fingerprint(self._network)

    def on_pass(self, backward: BackwardPass) -> None:
        if backward.reached:
            self.leave()
            # Hooks may have updated the weights by hand, during the pass.
            is_in_doubt = self._training.awaits_first_batch and self._fingerprint is not None
            if is_in_doubt and self._fingerprint != fingerprint(self._network):
                self._training.forget_the_start()
            self._training.on_first_batch()


class FirstSign(Listener):
    """Calls back once the model has a backward pass or an update."""

    part = Start.part

    def __init__(self, on_training: Callable[[], object]) -> None:
        self._on_training = on_training

    def on_backward(self) -> None:
        self.leave()
        self._on_training()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self.on_backward()


class Checkpoints(Listener):
    """Tells the core when an optimizer's state is taken, which is nearly always to be saved."""

    part = "following the checkpoints"

    def __init__(self, training: TrainingRun) -> None:
        self._training = training
        self._handles: weakref.WeakKeyDictionary[Optimizer, RemovableHandle]
        self._handles = weakref.WeakKeyDictionary()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        # A wrapper need not have called the constructor that hooks rely on.
        inner = innermost(optimizer)
        if inner not in self._handles:
            with contextlib.suppress(AttributeError):
                self._handles[inner] = inner.register_state_dict_pre_hook(self._hear)

    def on_close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _hear(self, optimizer: Optimizer) -> None:
        with self._training.faults.guard(self.part):
            self._training.on_checkpoint()
