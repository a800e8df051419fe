"""Copies the probe's examples from the first calls that training makes."""

import torch
from torch import nn

from tb_layerstats.backends.torch.loop import notes
from tb_layerstats.backends.torch.loop.events import Listener, LossResult
from tb_layerstats.backends.torch.model.replicas import this_thread
from tb_layerstats.backends.torch.model.shadow import check_for_shadow
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.probe.examples import Call, CallExamples, Target, precision_of
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST, start_copy_to_host
from tb_layerstats.core.probes import ProbeSet
from tb_layerstats.core.protocols import CannotProbe
from tb_layerstats.faults import cause_of


class Capture(Listener):
    """Pairs each copied call with the targets of the loss that scores it."""

    part = "copying the probe's examples"

    def __init__(self, tree: ModuleTree, probes: ProbeSet, wanted: int, said: notes.Notes) -> None:
        """With `wanted` at 0 it copies nothing."""
        self.one_loss_a_call = True
        self._tree, self._probes, self._wanted = tree, probes, wanted
        self._notes = said
        probes.awaits_examples = tree.is_late and wanted > 0
        self._has_stepped = self._is_stopped = False
        self._examples: dict[str, CallExamples] = {}
        self._nodes: dict[str, TorchNode] = {}
        self._open: dict[str, Call] = {}
        self._finished: list[tuple[Call, list[heads.StorageView | None]]] = []
        """The copied calls of this forward pass, with their results."""

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if not self._wanted or self._is_stopped or self._probes.reason_to_listen:
            return
        if node.name not in self._examples:
            self._begin_examples(node)
        examples = self._examples[node.name]
        if not examples.is_full:
            count = len(examples.calls)
            try:
                if not count:  # What can be known now leaves time to listen to the first step.
                    check_for_shadow(node.module)
                if not examples.has_room_for((call := Call.of(args, kwargs)).nbytes):
                    if count:
                        return
                    raise CannotProbe("there is no room in memory to copy a batch of its inputs")
                call = call.copied()
                examples.senders.update(call.devices or ())
                call.home = next((each.device for each in node.module.parameters()), HOST)
                # `DataParallel` takes its inputs from any device.
                if (wrapper := this_thread.wrapper) is not None:
                    call.devices, call.division = None, (len(wrapper.device_ids), wrapper.dim)
                examples.add(call)
            except CannotProbe as error:
                self._probes.stop_probing(str(error))
            except Exception as error:
                self._probes.stop_probing(f"copying its inputs failed ({cause_of(error)})")
            # The targets of a whole batch would not fit one replica's share of it.
            if len(examples.calls) > count and not this_thread.replica:
                self._open[node.name] = examples.calls[-1]

    def on_result(self, node: TorchNode, result: object) -> None:
        if call := self._open.pop(node.name, None):
            self._finished.append((call, list(map(heads.view_of, nested.tensors(result)))))

    def open_call(self, node: TorchNode) -> Call | None:
        """The copy of the module's call under way, if one was made."""
        return self._open.get(node.name)

    @property
    def wants_targets(self) -> bool:
        return bool(self._wanted) and not (self._is_stopped or self._probes.reason_to_listen)

    def on_loss_call(
        self, loss: nn.Module, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        if self._finished and len(arguments) > 1 and heads.takes_targets(loss):
            self._pair(loss, *arguments[:2])

    def on_backward(self) -> None:
        self._finished = []

    def on_step_end(self, count: int, losses: object) -> None:
        self._probes.awaits_examples &= not self._has_stepped
        self._has_stepped, self._finished = True, []
        self._stop_if_full()

    def on_step_begin(self, steps_done: int) -> None:
        self._stop_if_full()  # A measurement closes the probe, whatever it holds.

    def stop(self) -> None:
        """The probe gets no more examples. Before the first step has ended, this does nothing."""
        is_early = self._probes.awaits_examples and not self._examples
        if self._is_stopped or is_early or not self._has_stepped:
            return
        self._is_stopped, self._finished = True, []
        self.leave()
        self._probes.close()
        is_empty = not any(examples.size for examples in self._examples.values())
        if self._wanted and is_empty and not self._probes.reason_to_listen:
            if self._examples:
                self._probes.stop_probing("its inputs hold no tensor of examples")
            else:
                self._notes.add(notes.NO_CALLS)

    def take_targets_from(self, batch: object) -> None:
        """For a batch (x, y) whose x has just gone, as it is, into the only model called."""
        if self._is_stopped:
            return
        parts = nested.tensors(batch) if isinstance(batch, list | tuple) else []
        calls = [call for examples in self._examples.values() for call in examples.calls[-1:]]
        if len(parts) == 2 and len(calls) == 1 and not calls[0].targets:
            x, y = (part.detach().to(HOST, copy=True) for part in parts)
            for examples in self._examples.values():
                examples.wait()
            if torch.equal(x.flatten(), nested.tensors(calls[0].inputs)[0].flatten()):
                calls[0].targets.append(Target(y))

    def _stop_if_full(self) -> None:
        if not self._is_stopped and self._probes.has_all_examples:
            self.stop()

    def _begin_examples(self, node: TorchNode) -> None:
        """A module's own examples replace those of the modules in it that were called first."""
        for name, inner in list(self._nodes.items()):
            if inner.is_within(node):
                del self._nodes[name], self._examples[name], self._probes.examples[name]
                self._tree.called.discard(name)
        self._nodes[node.name] = node
        examples = CallExamples(self._wanted, self._probes.memory)
        self._examples[node.name] = self._probes.examples[node.name] = examples
        examples.precisions[node.name] = precision_of(node.module)
        self._tree.called.add(node.name)

    def _pair(self, loss: nn.Module, scores: torch.Tensor, targets: torch.Tensor) -> None:
        """Takes the targets of a call of the loss, for the call of the model that it scores."""
        found = ((c, heads.paired(scores, targets, results, loss)) for c, results in self._finished)
        call, target = next((pair for pair in found if pair[1]), (None, None))
        if call is None or target is None:
            if len(self._finished) != 1 or targets.requires_grad or len(self._examples) != 1:
                return
            call, target = self._finished[0][0], Target(targets, only_labels=True)
        self.one_loss_a_call &= not call.targets
        self._tree.scored_by = self._tree.scored_by or loss
        if any(other.place == target.place for other in call.targets):
            # Scored against two targets, as under mixup, an example has no one label.
            call.targets.clear()
            self._finished = [pair for pair in self._finished if pair[0] is not call]
        elif all(each.admit_targets(targets.nbytes) for each in self._examples.values()):
            call.targets.append(target._replace(values=start_copy_to_host(target.values)))
            for examples in self._examples.values():
                examples.senders.add(targets.device)
