"""Copies the probe's examples from the first calls that training makes."""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model.hooks import Listener
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.network import TorchNetwork
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.probe.examples import Call, CallExamples, Target, autocast_state
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST, on_its_way
from tb_layerstats.core.probes import ProbeSet
from tb_layerstats.faults import Faults, cause_of

_PART = "copying the probe's examples"


class Capture:
    """Listens to each model and, until a model has been called, to the outermost modules in it.

    With `wanted` at 0 it only notes how the first call is made.
    """

    def __init__(
        self,
        network: TorchNetwork,
        probes: ProbeSet,
        wanted: int,
        faults: Faults,
        on_call: Callable[[], None],
        on_result: Callable[[], None],
    ) -> None:
        self._on_call, self._on_result = on_call, on_result
        self.on_inputs: Callable[[tuple, dict[str, object]], None] = lambda *_: None
        self.uses_float16 = False
        self.sizes: list[int] = []
        """The examples in each call of a whole model, until `stop`."""
        self.one_loss_a_call = True
        self.failure = ""
        self._is_stopped = False
        self._network, self._probes, self._wanted, self._faults = network, probes, wanted, faults
        self._handles: dict[str, list[RemovableHandle]] = {}
        self._heard: set[str] = set()
        self._examples: dict[str, CallExamples] = {}
        self._open: dict[str, Call] = {}
        self._finished: list[tuple[Call, list[heads.Site | None]]] = []
        """The copied calls of this forward pass, with their results."""

    @property
    def is_full(self) -> bool:
        """Also true while no call has been seen."""
        return all(examples.is_full for examples in self._examples.values())

    @property
    def has_examples(self) -> bool:
        return any(examples.size for examples in self._examples.values())

    @property
    def entrance(self) -> nn.Module | None:
        """That of the only model, if its calls could be heard."""
        roots = [node for node in self._network.nodes() if node.parent is None]
        return roots[0].entrance if len(roots) == 1 and roots[0].name in self._heard else None

    def begin(self) -> None:
        for node in self._network.nodes():
            if not node.takes_lasting_hooks:
                continue
            if node.parent is None or (self._wanted and self._may_be_outermost(node)):
                before, after = (
                    Listener(functools.partial(hear, node), self._faults, _PART)
                    for hear in (self._before, self._after)
                )
                self._handles[node.name] = [
                    node.entrance.register_forward_pre_hook(before, with_kwargs=True),
                    node.entrance.register_forward_hook(after),
                ]

    def pair(self, loss: nn.Module, scores: torch.Tensor, targets: torch.Tensor) -> None:
        """Takes the targets of a call of the loss, for the call of the model that it scores."""
        found = ((c, heads.paired(scores, targets, results, loss)) for c, results in self._finished)
        call, target = next((pair for pair in found if pair[1]), (None, None))
        if call is None or target is None:
            if len(self._finished) != 1 or targets.requires_grad or len(self._examples) != 1:
                return
            call, target = self._finished[0][0], Target(targets, only_labels=True)
        self.one_loss_a_call &= not call.targets
        if any(other.place == target.place for other in call.targets):
            # Scored against two targets, as under mixup, an example has no one label.
            call.targets.clear()
            self._finished = [pair for pair in self._finished if pair[0] is not call]
        else:
            call.targets.append(target._replace(values=on_its_way(target.values)))
            for examples in self._examples.values():
                examples.senders.add(targets.device)

    def take_targets_from(self, batch: object) -> None:
        """For a batch (x, y) whose x has just gone, as it is, into the only model called."""
        parts = nested.tensors(batch) if isinstance(batch, list | tuple) else []
        calls = [call for examples in self._examples.values() for call in examples.calls[-1:]]
        if len(parts) == 2 and len(calls) == 1 and not calls[0].targets:
            x, y = (part.detach().to(HOST, copy=True) for part in parts)
            for examples in self._examples.values():
                examples.wait()
            if torch.equal(x.flatten(), nested.tensors(calls[0].inputs)[0].flatten()):
                calls[0].targets.append(Target(y))

    def end_pass(self) -> None:
        self._finished = []

    def stop(self) -> None:
        """A hook that was never heard may be in a compiled graph, which would notice its loss."""
        self._wanted, self._is_stopped = 0, True
        self.end_pass()
        self._remove(list(self._heard))

    def end(self) -> None:
        self.stop()
        self._remove(list(self._handles))

    def _remove(self, names: list[str]) -> None:
        for name in names:
            for handle in self._handles.pop(name, ()):
                handle.remove()

    def _may_be_outermost(self, node: TorchNode) -> bool:
        above = node.parent
        while above and above.parent:
            if private.has_forward(above.module):
                return False
            above = above.parent
        in_graph = above is not None and above.entrance is not above.module
        # A loss or a metric is no model, and has no parameters.
        has_parameters = next(node.module.parameters(), None) is not None
        return private.has_forward(node.module) and has_parameters and not in_graph

    def _before(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        # A call during the backward pass is a recomputation.
        if self._is_stopped or not torch.is_grad_enabled() or private.in_backward():
            return
        if private.is_redirected(node.module):
            return
        if node.name not in self._heard:
            self._heard.add(node.name)
            if node.parent is None:
                self._forget_children(node)
        self._on_call()
        tensors = nested.tensors((args, kwargs))
        self.uses_float16 |= torch.float16 in autocast_state(t.device for t in tensors).values()
        if node.parent is None:
            self.on_inputs(args, kwargs)
            self.sizes.append(Call((args, kwargs)).size())
        if self._wanted:
            self._copy(node, args, kwargs)

    def _copy(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if node.name not in self._examples:
            self._examples[node.name] = self._probes.examples[node.name] = CallExamples(
                self._wanted
            )
            self._network.called.add(node.name)
        examples = self._examples[node.name]
        if not examples.is_full:
            try:
                count = len(examples.calls)
                call = Call.copied(args, kwargs)
                examples.senders.update(call.devices or ())
                # `DataParallel` takes its inputs from any device.
                call.devices = None if isinstance(node.entrance, nn.DataParallel) else call.devices
                examples.add(call)
            except Exception as error:
                self.failure = cause_of(error)
                examples.close()
            if len(examples.calls) > count:
                self._open[node.name] = examples.calls[-1]

    def _after(self, node: TorchNode, args: tuple, result: object) -> None:
        if call := self._open.pop(node.name, None):
            self._finished.append((call, list(map(heads.site_of, nested.tensors(result)))))
        self._on_result()

    def _forget_children(self, root: TorchNode) -> None:
        inner = [n.name for n in self._network.nodes() if n.parent and n.is_within(root)]
        self._remove(inner)
        for name in inner:
            if self._examples.pop(name, None):
                del self._probes.examples[name]
                self._network.called.discard(name)
