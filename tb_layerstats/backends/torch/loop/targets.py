"""Follows training's first calls into their loss, for the audit of the targets."""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.capture import Capture
from tb_layerstats.backends.torch.loop.events import BackwardPass, Listener, LossResult
from tb_layerstats.backends.torch.model.conventions import is_sequence_first
from tb_layerstats.backends.torch.model.language import LanguageModel, language_model
from tb_layerstats.backends.torch.model.replicas import this_thread
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe import heads, output_gradient
from tb_layerstats.backends.torch.probe.keeping import Keeper
from tb_layerstats.backends.torch.probe.scored_call import LossTargets, Output, ScoredCall
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import start_copy_to_host, wait_for
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.task.data import EXAMPLES
from tb_layerstats.task.study import TaskStudy
from tb_layerstats.task.targets.audit import (
    INPUT_BYTES,
    MOST_VALUES,
    PART,
    TargetBatch,
)
from tb_layerstats.task.targets.summary import FIRST_BATCHES

_MOST_BATCHES, _MOST_CALLS = 64, 512
_CALLS_A_PASS = 4
"""Of the calls before one backward pass, the latest so many are followed."""
_LABELS_A_CLASS = 8
"""With so many, the classes' shares are known well enough for a baseline."""
_FEWEST_ROWS = 128
_ON_THE_DEVICE = 1 << 20


class _Sent(NamedTuple):
    calls: list[ScoredCall]
    copies: list[torch.Tensor]
    """Those that were on a device."""
    transfer: Transfer


class TargetListener(Listener):
    """A call counts only once it has been backpropagated into the model."""

    part = PART

    def __init__(self, study: TaskStudy, capture: Capture, keeper: Keeper) -> None:
        self.is_listening = True
        self._capture, self._keeper = capture, keeper
        study.target_batches = self._batches
        self._models: dict[str, LanguageModel] = {}
        self._batch_axis = 0
        self._senders: set[torch.device] = set()
        self._open: dict[str, ScoredCall] = {}
        self._recent: deque[ScoredCall] = deque(maxlen=_CALLS_A_PASS)
        self._first: ScoredCall | None = None
        """The pass's first call. Its inputs stand in for those that modules hand to each other."""
        self._losses: dict[LossResult, tuple[ScoredCall, LossTargets]] = {}
        self._done: list[ScoredCall] = []
        self._kept: list[weakref.ref[torch.Tensor]] = []
        self._sent: _Sent | None = None
        self._arrived: list[ScoredCall] | None = None
        self._is_in_pass = False
        self._step = self._calls = self._count = self._rows = self._labels = 0
        self._bytes = self._target_bytes = self._kept_bytes = 0

    def send(self, devices: set[torch.device]) -> None:
        """Starts to bring the calls so far to the host, for an audit that waits for nothing."""
        kept = (each() for each in self._kept if self._done)
        copies = [each for each in kept if each is not None and not each.is_cpu]
        # These arrive after the larger copies, which are on their way already.
        marks = [torch.empty(1, device=each) for each in devices if each.type != "meta"]
        self._sent = _Sent(list(self._done), copies, Transfer([*copies, *marks]))

    @contextlib.contextmanager
    def arriving(self) -> Iterator[bool]:
        """Tells once that what was sent is on the host. Inside, an audit gets only those calls."""
        if (sent := self._sent) and sent.transfer.is_done():
            self._sent, self._arrived = None, sent.calls
            for copy, values in zip(sent.copies, sent.transfer.result(), strict=False):
                copy.data = torch.from_numpy(values)
        try:
            yield self._arrived is not None
        finally:
            self._arrived = None

    def on_step_begin(self, steps_done: int) -> None:
        self._step = steps_done + 1

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS:  # An agent may act for long before its first update.
            self._done += [] if self._count else list(self._recent)[:1]
            self._stop()
        if this_thread.replica or not self.is_listening:
            return
        if node.name not in self._models:
            self._models[node.name] = language_model(node.module)
            self._batch_axis |= any(map(is_sequence_first, node.module.modules()))
        call = ScoredCall(self._models[node.name], self._step, self._copy, self._wait)
        call.take_inputs(args, kwargs, has_room=self._bytes < INPUT_BYTES)
        self._bytes += sum(each.nbytes for each in call.inputs or ())
        if (first := self._first) and not call.rows:
            call.inputs, call.rows, call.kept_rows = first.inputs, first.rows, first.kept_rows
        self._open[node.name], self._first = call, first or call
        self._recent.append(call)
        if copied := self._capture.open_call(node):
            copied.scored_by = call.whole_targets

    def on_result(self, node: TorchNode, result: object) -> None:
        if call := self._open.pop(node.name, None):
            number = self._count if self._count < FIRST_BATCHES else None
            for output, tensor in call.take_result(result, number):
                source, place = output_gradient.source_of(tensor)
                source.register_prehook(functools.partial(self._hear, call, output, place))

    def on_loss_call(
        self, loss: nn.Module, arguments: list[torch.Tensor], result: LossResult
    ) -> None:
        learning = [each.requires_grad for each in arguments[:2]]
        if sorted(learning) != [False, True] or this_thread.replica or not self._recent:
            return
        scores, targets = arguments[:2][:: 1 if learning[0] else -1]
        if not (heads.takes_targets(loss) and nested.is_plain(scores) and nested.is_plain(targets)):
            return
        tries = [(call, True) for call in reversed(self._recent)] + [(self._recent[-1], False)]
        for call, must_pair in tries:
            if found := call.of_loss(loss, scores, targets, must_pair):
                call.losses.append(found)
                self._losses[result] = call, found
                return

    def before_autograd(self, roots: object, weights: object) -> None:
        self._is_in_pass = True

    def on_pass(self, backward: BackwardPass) -> None:
        self._is_in_pass = False
        if not backward.reached:
            return
        for result, (call, found) in self._losses.items():
            if result not in backward.results and found in call.losses:
                call.losses.remove(found)
        calls = [call for call in self._recent if call.is_scored] or list(self._recent)[:1]
        self._forget()
        self._done += calls
        self._count += max(len(calls), 1)
        self._rows += sum(call.kept_rows for call in calls)
        self._labels += sum(call.size[0] for call in calls)
        classes = max((call.size[1] for call in calls), default=0)
        has_enough = self._rows >= _FEWEST_ROWS and self._count >= FIRST_BATCHES
        has_enough &= self._labels >= max(EXAMPLES, _LABELS_A_CLASS * classes)
        self._target_bytes += sum(call.nbytes for call in calls)
        is_full = self._labels >= MOST_VALUES or self._target_bytes >= 2 * INPUT_BYTES
        if has_enough or is_full or self._count >= _MOST_BATCHES:
            self._stop()

    def on_close(self) -> None:
        self._stop()

    def _hear(
        self, call: ScoredCall, output: Output, place: int, gradients: tuple[torch.Tensor, ...]
    ) -> None:
        """`autograd.grad` comes this way too, outside any pass."""
        if self._is_in_pass and call in self._recent and (gradient := gradients[place]) is not None:
            with self.events.faults.guard(self.part), private.without_function_modes():
                if nested.is_plain(gradient) and gradient.shape == output.shape:
                    call.take_gradient(output, gradient.detach())

    def _batches(self, *_: object) -> tuple[list[TargetBatch], bool]:
        calls = [each for each in self._done if self._arrived is None or each in self._arrived]
        self._done = self._done[len(calls) :]
        is_complete = not (self.is_listening or self._done)
        return [call.batch(self._batch_axis) for call in calls], is_complete

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Small copies may wait on their device, so that an ordinary step sends nothing."""
        if self._kept_bytes + tensor.nbytes <= _ON_THE_DEVICE:
            self._kept_bytes += tensor.nbytes
            self._kept.append(weakref.ref(copy := self._keeper.copy(tensor)))
            return copy
        self._senders.add(tensor.device)
        return start_copy_to_host(tensor)

    def _wait(self) -> None:
        if self._arrived is None:
            self._keeper.wait()
            wait_for(self._senders)
            self._senders.clear()

    def _forget(self) -> None:
        self._recent.clear()
        self._open, self._losses, self._first = {}, {}, None

    def _stop(self) -> None:
        self.is_listening = False
        self._forget()
        self.leave()
