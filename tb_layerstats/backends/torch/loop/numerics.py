"""Finds where the first non-finite gradient arose, for `check_numerics`."""

import functools
import threading
from collections.abc import Mapping, Sequence

import torch

from tb_layerstats.backends.blame import MINUS_INF, SPOILT, first_fault
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.backward import BackwardPasses
from tb_layerstats.backends.torch.loop.events import GradientSet, Listener
from tb_layerstats.backends.torch.model.hooks import ModuleHook
from tb_layerstats.backends.torch.model.walk import TorchNode, TorchWeight
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.core.model import Key
from tb_layerstats.faults import Faults

INPUT: Key = ("", "")


class NumericsCheck(Listener):
    part = "check_numerics"

    def __init__(self, backward: BackwardPasses) -> None:
        self._backward = backward
        self._blamed: Key | None = None
        self._weights: Mapping[int, TorchWeight] = {}
        self._flags: dict[Key, torch.Tensor] = {}
        """The state of the input, and then of each output in forward order."""
        self._lock = threading.Lock()
        self._masks: set[Key] = set()
        self._hooks: list[ModuleHook] = []

    @property
    def blamed(self) -> Key | None:
        """Gradients that turn out to be scaled may overflow without any fault."""
        return None if self._backward.is_withheld else self._blamed

    def begin(self, nodes: Sequence[TorchNode], faults: Faults) -> None:
        nodes = [node for node in nodes if node.takes_lasting_hooks]
        roots = [node for node in nodes if node.parent is None]
        for node in nodes:
            hear = functools.partial(self._note_output, node.name)
            hook = ModuleHook(hear, faults, self.part)
            self._hooks.append(hook.after(node.entrance))
        if len(roots) == 1:  # With several models, one's input is often another's output.
            hook = ModuleHook(self._note_input, faults, self.part)
            self._hooks.append(hook.before(roots[0].entrance))

    def on_parameters(self, weights: Mapping[int, TorchWeight]) -> None:
        self._weights = weights

    def on_gradients(self, gradients: GradientSet) -> None:
        flags, self._flags, scale = self._flags, {}, gradients.scale
        if self._blamed:
            return
        are_bad = {key: _state(grad) for key, grad in gradients.grads.items()}
        device = next(iter(are_bad.values())).device
        found = torch.stack([x.to(device) for x in (*flags.values(), *are_bad.values())]).tolist()
        states = dict(zip(flags, found, strict=False))
        if not any(found[len(states) :]):
            self._masks.update(key for key, state in states.items() if state)
            return
        # Overflow is how a scaler finds its scale, unless scaling cannot be the cause.
        if scale is not None and scale > 1 and not (states and found[len(states) - 1] >= SPOILT):
            return
        called = {layer: place for place, (layer, _) in enumerate(flags)}

        def depth(weight: TorchWeight) -> int:
            layer = weight.layer
            while layer and layer not in called:
                layer = layer.rpartition("/")[0]
            return called.get(layer, -1)

        # A bad gradient reaches every layer before its source, so the deepest is nearest to it.
        bad = [self._weights[key] for key, flag in are_bad.items() if flag]
        deepest = sorted(bad, key=depth)[-1]
        self._blamed = first_fault(states, self._masks) or (deepest.layer, deepest.name)

    def on_close(self) -> None:
        self._flags = {}
        while self._hooks:
            self._hooks.pop().remove()

    def _note_input(self, args: tuple, kwargs: dict[str, object]) -> None:
        # Later arguments are often masks, which hold infinities by design.
        for tensor in nested.tensors((args, kwargs))[:1]:
            self._note(INPUT, tensor)

    def _note_output(self, layer: str, args: tuple, result: object) -> None:
        for name, tensor in nested.float_outputs(result):
            self._note((layer, name), tensor)

    def _note(self, key: Key, tensor: torch.Tensor) -> None:
        if torch.is_grad_enabled() and not (self._blamed or private.in_backward()):
            state = _state(tensor)
            with self._lock:  # The replicas of `DataParallel` run side by side.
                self._flags[key] = state.maximum(self._flags.get(key, state).to(state.device))


def _state(tensor: torch.Tensor) -> torch.Tensor:
    """Gives 0, `MINUS_INF` or `SPOILT`."""
    values = private.local_part(tensor)
    values = values.coalesce().values() if values.is_sparse else values
    is_masked = values == -torch.inf
    return torch.where((values.isfinite() | is_masked).all(), is_masked.any() * MINUS_INF, SPOILT)
