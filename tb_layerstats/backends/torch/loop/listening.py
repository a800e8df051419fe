"""Takes activations from training's own forward pass, once no shadow can give them."""

import functools

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.calls import ModelCalls
from tb_layerstats.backends.torch.loop.events import Listener
from tb_layerstats.backends.torch.model.conventions import is_sequence_first
from tb_layerstats.backends.torch.model.hooks import ModuleHook
from tb_layerstats.backends.torch.model.replicas import Replica, this_thread
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.axes import Axes
from tb_layerstats.backends.torch.probe.calls import ForwardPass, Place
from tb_layerstats.backends.torch.probe.examples import Call
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.core.calls import Output
from tb_layerstats.core.heard import HeardPass
from tb_layerstats.core.probes import ProbeSet
from tb_layerstats.core.tap import Mode, Tap
from tb_layerstats.faults import Faults


class Listening(Listener):
    """The layers have its hooks only during the first step, and those that will be measured.

    It hears the first call with gradients of each outermost module.
    """

    part = "listening to activations"

    def __init__(
        self, tree: ModuleTree, probes: ProbeSet, tap: Tap, calls: ModelCalls, faults: Faults
    ) -> None:
        self._calls = calls
        self._tree, self._probes, self._tap, self._faults = tree, probes, tap, faults
        self._steps: list[int] = []
        """The measurements that the step under way serves."""
        self._has_stepped = False
        self._hooks: dict[str, list[ModuleHook]] = {}
        self._heard: HeardPass | None = None
        self._forward: ForwardPass | None = None
        self._outermost: str | None = None
        self._size, self._axes = 0, Axes()
        self._replica: Replica | None = None
        """The one in which the outermost module runs. Only the first replica is heard."""
        self._is_time_first = False
        self._called: set[str] = set()
        self._done: set[str] = set()

    def on_step_begin(self, steps_done: int) -> None:
        # The first step's pass is also that of the starting weights.
        self._steps = [steps_done] * (not self._has_stepped)
        self._steps += [steps_done + 1] * (self._tap.mode == Mode.LAST)
        self._heard = None
        self._begin()
        # No step is listened to until the window is set for its last one.
        is_idle = not self._steps
        self.ignore(Listener.on_step_begin, Listener.on_call, Listener.on_step_end, when=is_idle)

    def on_mode(self, mode: Mode) -> None:
        if mode == Mode.LAST:
            self.ignore(Listener.on_step_begin, when=False)

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        """This very call may have shown that there can be no shadow."""
        if self._begin():
            self._before(node, args, kwargs)

    def on_step_end(self, count: int, losses: object) -> None:
        """A hook that was never called stays, as a compiled graph would notice its loss."""
        self._has_stepped, self._steps = True, []
        self._heard = self._forward = self._outermost = None
        self._remove(self._called)

    def on_close(self) -> None:
        self._remove(set(self._hooks))

    def _begin(self) -> bool:
        if self._heard or not (self._steps and self._probes.reason_to_listen):
            return False
        self._heard, nodes = HeardPass(self._tree.reducer, self._tree.selection), self._tree.nodes()
        self._probes.heard = {
            s: h for s, h in self._probes.heard.items() if s >= self._steps[0] - 1
        }
        self._probes.heard |= dict.fromkeys(self._steps, self._heard)
        self._forward, self._done = ForwardPass(nodes, self._arranged, self._add), set()
        self._is_time_first = any(is_sequence_first(node.module) for node in nodes)
        for node in nodes:
            if node.name not in self._hooks and _can_be_heard(node):
                before, after = (
                    ModuleHook(functools.partial(hear, node), self._faults, self.part)
                    for hear in (self._before, self._after)
                )
                self._hooks[node.name] = [before.before(node.entrance), after.after(node.entrance)]
        return True

    def _before(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        self._called.add(node.name)
        if (replica := this_thread.replica) and replica.place:
            return
        # A module that begins while it is the outermost has been left by an exception.
        if self._forward and self._outermost in (None, node.name):
            trains = torch.is_grad_enabled() and not private.in_backward()
            self._outermost = node.name if trains and not self._calls.is_evaluating else None
            self._size, self._replica = Call((args, kwargs)).size(), replica

    def _after(self, node: TorchNode, args: tuple, result: object) -> None:
        forward, outermost = self._forward, self._outermost
        if (
            forward is None
            or outermost is None
            or ((replica := this_thread.replica) and replica.place)
        ):
            return
        if node.name == outermost:
            self._outermost = None
        tensors = nested.tensors(result)
        if outermost not in self._done and all(map(_is_plain, tensors)):
            with torch.no_grad():
                forward.hear(node, result)
        if node.name == outermost:
            self._done.add(node.name)
            is_model = node.parent is None or next(node.module.children(), None) is not None
            for output in filter(None, map(forward.output_of, tensors if is_model else ())):
                output.is_output = True

    def _arranged(self, place: Place, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_time_first:  # Nothing shows which axis holds the examples.
            return tensor
        return self._axes.arranged(place, tensor, self._examples_in(tensor))

    def _add(self, output: Output, tensor: torch.Tensor) -> None:
        if self._heard:
            examples = 0 if self._is_time_first else self._examples_in(tensor)
            self._heard.add(output, tensor.detach(), examples)

    def _examples_in(self, tensor: torch.Tensor) -> int:
        """`DataParallel` inside the outermost module has left this replica only a share."""
        return int((self._replica == this_thread.replica and self._size) or len(tensor))

    def _remove(self, names: set[str]) -> None:
        while names:
            for hook in self._hooks.pop(names.pop(), ()):
                hook.remove()


def _can_be_heard(node: TorchNode) -> bool:
    """A hook must not end up in a compiled graph."""
    above = node.parent
    while above and above.entrance is above.module:
        if private.is_compiled_in_place(above.module):
            return False
        above = above.parent
    is_compiled = above is not None or private.is_compiled_in_place(node.module)
    return node.takes_lasting_hooks and private.has_forward(node.module) and not is_compiled


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and private.has_storage(tensor)
