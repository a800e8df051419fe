"""Runs the probe's examples through a model, and hands over every module's output."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from tb_layerstats.backends.torch.model import conventions
from tb_layerstats.backends.torch.model.isolation import isolated
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.probe.attention_calls import AttentionCalls
from tb_layerstats.backends.torch.probe.backlog import Backlog
from tb_layerstats.backends.torch.probe.backward import FixedBackward
from tb_layerstats.backends.torch.probe.calls import ForwardPass, Place
from tb_layerstats.backends.torch.probe.examples import (
    BATCH_SIZE,
    Call,
    CallExamples,
    batch_axis,
    sampled,
)
from tb_layerstats.backends.torch.probe.joining import can_join, joined
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST
from tb_layerstats.backends.torch.tensors.ops import to_numpy
from tb_layerstats.core.activations import CHUNK_BYTES
from tb_layerstats.core.calls import Head, Output
from tb_layerstats.core.examples import default_size
from tb_layerstats.core.model import Key, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.task.study import Scored

_DEVICE_CHUNK_BYTES = 128 << 20
"""On an accelerator, starting each operation costs more than its work, unless chunks are large."""
_MOST_SCORES = 1 << 24
"""At most this many scores are held back until the model has been restored."""
_TINY = 4096
_Shapes = dict[Place, tuple[int, ...]]


class HookProbe:
    """Implements `core.protocols.Probe`. Raises, when made, if the model cannot run."""

    def __init__(
        self, network: ModuleTree, root: TorchNode, examples: CallExamples, options: Options
    ) -> None:
        self.root, self.examples, self.network = root, examples, network
        self.outputs: list[Output] = []
        self.heads: list[heads.TorchHead] = []
        self.example_bytes: list[int] = []
        self.chunk_bytes = CHUNK_BYTES
        self._nodes = [node for node in network.nodes() if node.is_within(root)]
        self._sequence_first = any(conventions.is_sequence_first(n.module) for n in self._nodes)
        self._axis = 0
        """The axis of the examples in the model's first input."""
        self._output_axes: dict[Place, int | None] | None = None
        """Each output's axis of examples. It stays None if the model's calls cannot be divided."""
        self._largest = 1
        self._joins = False
        self._most, self._calls = examples.wanted, examples.calls
        examples.wait()
        with isolated(root.module, network.weights()):
            self._find_axes()
            self._describe(options)
            # A model that cannot take more examples than it trains on is given no more.
            with contextlib.suppress(Exception):
                self._joins = self._can_join()

    @property
    def size(self) -> int:
        return sum(size for _, size in self._shares())

    def chunks(self, most: int = 0) -> Iterator[Call]:
        """The examples in order, at most `most` at a time where calls can be divided.

        Without `most`, calls may be joined, which is right only in inference mode.
        """
        parts = self.parts(most)
        return joined(parts, self._chunk_size(), self._axis) if self._joins and not most else parts

    def parts(self, most: int = 0) -> Iterator[Call]:
        """As `chunks`, but none holds examples of several calls."""
        self.examples.wait()
        most = most or self._chunk_size()
        for call, size in self._shares():
            if self._output_axes is None or size == call.size(self._axis) <= most:
                yield call
            else:
                # Even parts leave no single example over, whose axis a `squeeze` would drop.
                for rows in np.array_split(np.arange(size), math.ceil(size / most)):
                    yield call.take(rows.tolist(), self._axis)

    def size_of(self, call: Call) -> int:
        return call.size(self._axis)

    def call(self, chunk: Call) -> object:
        """Call it only while the model is isolated."""
        device = self._device
        args, kwargs = chunk.arguments(device)
        with contextlib.ExitStack() as stack:
            # A cast that was cached here would have no gradient when training met it.
            for kind in {device.type, *chunk.autocast}:
                dtype = chunk.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            return self.root.module(*args, **kwargs)

    def run(self, consume: Consumer, values: WeightValues | None = None) -> Iterator[list[Scored]]:
        if obstacle := self.network.obstacle_to_probing():  # It may have been sharded since.
            raise RuntimeError(obstacle)
        chunks = self.chunks()
        while True:
            scores, held = [], 0
            with isolated(self.root.module, self.network.weights(), values):
                while held < _MOST_SCORES and (chunk := next(chunks, None)):
                    result = nested.tensors(self._run_chunk(chunk, consume))
                    scores.append(self._scored(chunk, result))
                    held += sum(result[head.index].numel() for head in self.heads)
                    del result
            # The model is its own again whenever the caller's code runs.
            yield from ([fetch() for fetch in each] for each in scores)
            if held < _MOST_SCORES:
                return

    def targets(self, head: Head | None) -> list[object]:
        index = head.target_index if isinstance(head, heads.TorchHead) else 0
        found: list[object] = []
        for chunk in self.chunks():
            if index >= len(chunk.targets):
                return []
            values = chunk.targets[index].values
            axis = batch_axis(values.shape, self.size_of(chunk), self._axis)
            found.append(None if axis is None else to_numpy(values.movedim(axis, 0)))
        return found

    def backward(self, batch_size: int) -> FixedBackward | None:
        if not any(parameter.requires_grad for parameter in self.root.module.parameters()):
            return None
        most = batch_size or self.examples.batch_size or BATCH_SIZE
        size = self.size_of(next(self.chunks(most)))

        def batches() -> Iterator[Call]:
            return (chunk for chunk in self.chunks(most) if self.size_of(chunk) == size)

        return FixedBackward(self.network, self.root.module, self.call, batches, size)

    @property
    def _device(self) -> torch.device:
        parameter = next(self.root.module.parameters(), None)
        return HOST if parameter is None else parameter.device

    def _chunk_size(self) -> int:
        if self._device == HOST:
            # A module may make tensors that are far larger than any output.
            most = 256 if self._largest > _TINY else 1024
            return min(max(self.chunk_bytes // self._largest, 1), most)
        first = self._calls[0]
        # Training has had room for a whole call, and for all of its outputs at once.
        least = 1 if first.devices is None else self.size_of(first)
        return max(_DEVICE_CHUNK_BYTES // self._largest, least)

    def _shares(self) -> Iterator[tuple[Call, int]]:
        """Each call, with how many of its examples are used."""
        left = self._most
        for call in self._calls:
            size = self.size_of(call)
            if left > 0:
                yield call, size if self._output_axes is None else min(size, left)
            left -= size

    def _can_join(self) -> bool:
        def first_example(chunk: Call) -> list[torch.Tensor]:
            found: list[torch.Tensor] = []
            self._pass(chunk, lambda _, tensor: found.append(tensor[0].detach().clone()))
            return found

        def results(chunk: Call) -> list[torch.Tensor]:
            return nested.tensors(self.call(chunk))

        # On a GPU, an index that a larger batch puts out of range would end training too.
        tensors = itertools.chain(self.root.module.parameters(), self.root.module.buffers())
        if self._output_axes is None or not all(tensor.is_cpu for tensor in tensors):
            return False
        most = self._chunk_size()
        return can_join(self.parts(), most, self._axis, results, first_example)

    def _run_chunk(self, chunk: Call, consume: Consumer) -> object:
        size, waiting = self.size_of(chunk), dict(self._wanted)
        backlog = Backlog(lambda output, tensor: consume(output, tensor, size))

        def hand_over(output: Output, tensor: torch.Tensor) -> None:
            if output.is_attention:
                consume(output, tensor, size)
            elif known := waiting.pop(output.key, None):
                backlog.add(known, tensor.detach())

        attention = AttentionCalls(lambda layer: self.network.selection.selects(layer, "output"))
        _, result = self._pass(chunk, hand_over, attention)
        backlog.finish()
        for skipped in waiting.values():  # This says that it has no value for these examples.
            consume(
                skipped, torch.empty((0,) * (len(skipped.shape) + 1), device=self._device), size
            )
        return result

    def scores_of(self, chunk: Call) -> list[Scored]:
        """Call it only while the model is isolated."""
        return [fetch() for fetch in self._scored(chunk, nested.tensors(self.call(chunk)))]

    def _scored(self, chunk: Call, results: list[torch.Tensor]) -> list[Callable[[], Scored]]:
        score, targets = functools.partial(heads.scored, self.network.reducer), chunk.targets
        return [
            score(results[head.index], targets[head.target_index].values, head.class_axis)
            for head in self.heads
        ]

    @functools.cached_property
    def _wanted(self) -> dict[Key, Output]:
        selects = self.network.selection.selects
        sources = {output.same_as for output in self.outputs if selects(*output.key)}
        return {output.key: output for output in self.outputs if output.key in sources}

    def _pass(
        self,
        chunk: Call,
        on_output: Callable[[Output, torch.Tensor], None],
        attention: AttentionCalls | None = None,
    ) -> tuple[ForwardPass, object]:
        size = self.size_of(chunk)

        def arrange(place: Place, tensor: torch.Tensor) -> torch.Tensor:
            if self._output_axes is not None:
                axis = self._output_axes.get(place)
            elif tensor.shape.count(size) == 1 or not self._sequence_first:
                axis = batch_axis(tensor.shape[: 1 + self._sequence_first], size, 0)
            else:
                axis = None
            if axis is None or axis >= tensor.ndim:
                return tensor if len(tensor) == 1 and tensor.ndim > 1 else tensor[None]
            return tensor.movedim(axis, 0)

        forward = ForwardPass(self._nodes, arrange, on_output, attention)
        with forward.listening():
            return forward, self.call(chunk)

    def _find_axes(self) -> None:
        """Runs two examples and then three, and sees which axis of each output follows."""
        first = self.examples.calls[0]
        if any(isinstance(leaf, PackedSequence) for leaf in nested.leaves(first.inputs)):
            return
        for axis in (0, 1) if self._sequence_first else (0,):
            # A model that cannot take another number of examples is run on whole calls.
            with contextlib.suppress(Exception):
                (two, batches), (three, other) = (self._survey(first, axis, n) for n in (2, 3))
                if not batches or batches != other:
                    self._axis = axis
                    self._output_axes = {p: _grown(two[p], three[p]) for p in two if p in three}
                    return

    def _survey(self, call: Call, axis: int, count: int) -> tuple[_Shapes, list[int]]:
        shapes: _Shapes = {}

        def note(place: Place, tensor: torch.Tensor) -> torch.Tensor:
            shapes[place] = tuple(tensor.shape)
            return tensor

        forward = ForwardPass(self._nodes, note, lambda *_: None)
        with forward.listening():
            self.call(call.take((row % call.size(axis) for row in range(count)), axis))
        return shapes, forward.sequence_batches

    def _describe(self, options: Options) -> None:
        sample = self.examples.calls[0]
        if self._output_axes is not None:
            rows = (row % self.size_of(sample) for row in range(3))
            sample = sample.take(rows, self._axis)
        sizes: dict[Key, int] = {}

        def note(output: Output, tensor: torch.Tensor) -> None:
            sizes[output.key] = 4 * tensor.numel() // self.size_of(sample)

        forward, result = self._pass(sample, note)
        self.outputs = forward.log.outputs
        self.example_bytes = [sizes[key] for key in self._wanted]
        self._largest = max([1, *sizes.values()])
        results = [(tensor, forward.output_of(tensor)) for tensor in nested.tensors(result)]
        targets = self._common_targets(sample)
        self.heads = heads.find(results, targets, self.network.scored_by, options.task)
        if options.probe_size is None:
            values = sum(sizes[o.key] // 4 for o in self.outputs if o.same_as == o.key)
            self._limit(values, heads.classes(self.heads, [each for each, _ in results], targets))
        # What a single layer returns to its parent is no output of the model.
        is_model = self.root.parent is None or len(self._nodes) > 1
        for output in [o for _, o in results if o and is_model] + [h.output for h in self.heads]:
            output.is_output = True

    def _limit(self, values: int, classes: int) -> None:
        first, examples = self._calls[0], self.examples
        batch_size = self.size_of(first) if examples.batch_size else 0
        self._most = min(self._most, default_size(values, batch_size, classes))
        if not examples.batch_size and self._output_axes is not None and len(self._calls) == 1:
            self._calls = [sampled(first, self._most, self._axis)]

    def _common_targets(self, sample: Call) -> list:
        """The sample's targets, provided that every call has targets of the same kind."""
        kinds = {tuple(target[1:] for target in call.targets) for call in self.examples.calls}
        return sample.targets if len(kinds) == 1 else []


def _grown(two: tuple[int, ...], three: tuple[int, ...]) -> int | None:
    """The axis that counts the examples, or else the first on which they lie among other things."""
    pairs = list(zip(two, three, strict=False))
    if (2, 3) in pairs:
        return pairs.index((2, 3))
    return 0 if pairs[0][0] != pairs[0][1] else None
