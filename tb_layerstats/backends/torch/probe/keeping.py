"""Keeps small copies of training's tensors until the next measurement."""

import weakref

import torch
from torch import nn

from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.probe.graph import LossCall, last_activation, last_weight
from tb_layerstats.backends.torch.tensors.memory import HOST, start_copy_to_host, wait_for
from tb_layerstats.backends.torch.tensors.nested import is_plain
from tb_layerstats.memory import LEAST, Memory
from tb_layerstats.task.study import MOST_VALUES

_VALUES_A_CALL = MOST_VALUES // 4
_VALUES_SENT = MOST_VALUES // 32
"""Of a call whose copy has to go to the host. The steps of a window still fill the sample."""


class Keeper:
    """A copy stays on its device if that has the budget, and otherwise goes to the host."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._has_budget = {HOST: True}
        self._senders: set[torch.device] = set()
        self._on_devices = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._is_parked = False

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Nothing waits for it, so call `wait` before reading it."""
        if tensor.is_cpu:
            return tensor.detach().clone()
        if self._may_stay(tensor.device) and not self._is_parked:
            copy = tensor.detach().clone()
            self._on_devices[id(copy)] = copy
            return copy
        self._senders.add(tensor.device)
        return start_copy_to_host(tensor)

    def park(self) -> None:
        """All copies go to the host, and so do new ones until `reconsider`."""
        self._is_parked = True
        while self._on_devices:
            copy = self._on_devices.popitem()[1]
            copy.data = self.copy(copy)

    def reconsider(self) -> None:
        """The budgets may have changed."""
        self._is_parked, self._has_budget = False, {HOST: True}

    def wait(self) -> None:
        wait_for(self._senders)
        self._senders.clear()

    def loss_call(self, loss: nn.Module, arguments: list[torch.Tensor]) -> LossCall | None:
        """The first outputs and their targets, for a call that has one tensor of each."""
        learning = [each.requires_grad for each in arguments]
        if learning not in ([True, False], [False, True]) or not heads.takes_targets(loss):
            return None
        outputs, targets = arguments[:: 1 if learning[0] else -1]
        if not all(is_plain(t) and t.ndim for t in arguments) or len(outputs) != len(targets):
            return None
        activation, pair = last_activation(outputs.grad_fn), (outputs.detach(), targets)
        is_sent = self._memory.has_updated and not self._may_stay(outputs.device)
        most = _VALUES_SENT if is_sent else _VALUES_A_CALL
        if (width := max(outputs.shape[1:].numel(), targets.shape[1:].numel(), 1)) > 4 * most:
            if not (thinned := _thinned(loss, pair[0][:1], pair[1][:1], activation, most)):
                return None
            pair = thinned
        elif len(outputs) > (rows := max(most // width, 1)):
            pair = pair[0][:rows], pair[1][:rows]
        weight = last_weight(outputs.grad_fn)
        return LossCall(
            loss, self.copy(pair[0]), self.copy(pair[1]), activation, learning[1], weight
        )

    def _may_stay(self, device: torch.device) -> bool:
        if device not in self._has_budget and self._memory.has_updated:
            self._has_budget[device] = self._memory.budget(device) >= LEAST
        return self._has_budget.get(device, False)


def has_classes_first(loss: nn.Module, outputs: torch.Tensor, targets: torch.Tensor) -> bool:
    is_image = outputs.ndim > 2 and targets.shape == outputs.shape[:1] + outputs.shape[2:]
    return outputs.ndim > 1 and (isinstance(loss, heads.CATEGORICAL) or is_image)


def _thinned(
    loss: nn.Module, outputs: torch.Tensor, targets: torch.Tensor, activation: str, most: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Evenly spaced positions of one large example, or None if no axis is known to hold them."""
    offset = 0
    if has_classes_first(loss, outputs, targets):
        axes, offset = range(2, outputs.ndim), outputs.ndim - targets.ndim
    else:  # Either the second axis or the last may hold classes.
        is_sequence = outputs.ndim == 3 and (targets.ndim == 2 or "softmax" not in activation)
        axes = range(1 if is_sequence else 2, outputs.ndim - 1)
    if any(targets.shape[axis - offset :][:1] != outputs.shape[axis:][:1] for axis in axes):
        return None
    while max(outputs.numel(), targets.numel()) > most:
        longest = max(axes, key=lambda axis: outputs.shape[axis], default=None)
        if longest is None or outputs.shape[longest] < 4:
            break
        outputs = outputs[(*[slice(None)] * longest, slice(None, None, 3))]
        targets = targets[(*[slice(None)] * (longest - offset), slice(None, None, 3))]
    return (outputs, targets) if max(outputs.numel(), targets.numel()) <= MOST_VALUES else None
