"""Runs the probe's examples through a shadow of a model, and hands over every module's output."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch

from tb_layerstats.backends.torch.model import conventions
from tb_layerstats.backends.torch.model.shadow import Shadow, shadow_of
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.probe.attention_calls import AttentionCalls
from tb_layerstats.backends.torch.probe.backlog import Backlog
from tb_layerstats.backends.torch.probe.backward import FixedBackward
from tb_layerstats.backends.torch.probe.calls import MOST_CALLS, Arrange, ForwardPass
from tb_layerstats.backends.torch.probe.examples import (
    BATCH_SIZE,
    Call,
    CallExamples,
    OnCopy,
    batch_axis,
    precision_of,
    sampled,
)
from tb_layerstats.backends.torch.probe.first_nan import FirstNan
from tb_layerstats.backends.torch.probe.joining import joined, plan_joining
from tb_layerstats.backends.torch.probe.lines import PassLines
from tb_layerstats.backends.torch.probe.subject import ShadowSubject
from tb_layerstats.backends.torch.probe.trial import Trial, try_out
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST
from tb_layerstats.backends.torch.tensors.ops import to_numpy
from tb_layerstats.core.calls import Head, Output
from tb_layerstats.core.examples import default_size, most_bytes
from tb_layerstats.core.model import Key, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.probes import NO_ROOM
from tb_layerstats.core.protocols import CannotProbe, CannotProbeNow, Consumer
from tb_layerstats.memory import EXAMPLES, LEAST
from tb_layerstats.stats.slicing import power_of_two_within
from tb_layerstats.task.sources import Site
from tb_layerstats.task.study import Scored

_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 4 << 20, 128 << 20
"""The largest output of a chunk. An accelerator's operations are slow to start on small ones."""
_CHUNKS_ALIVE = 3
_MOST_SCORES = 1 << 21
"""At most this many scores are held back until the shadow is gone."""
_TINY = 4096
_NO_ROOM_FOR_THE_START = (
    "Activations are absent, as the device had no room for a copy of the starting weights."
)
_Fetch = Callable[[], Scored]
_Caller = Callable[[Shadow, Call], object]


class ShadowProbe:
    """Implements `core.protocols.Probe`. Raises, when made, if a shadow cannot run the examples.

    A batch always runs whole. If it has more examples than are wanted, its outputs are cut.
    """

    def __init__(
        self, network: ModuleTree, root: TorchNode, examples: CallExamples, options: Options
    ) -> None:
        self.root, self.examples, self.network = root, examples, network
        self._nodes = [node for node in network.nodes() if node.is_within(root)]
        self._most = examples.wanted
        self._calls = [share for call in examples.calls for share in call.shares()]
        self._is_exempt = options.sizes_the_probe
        self._joined: list[int] = []
        """How many calls each chunk has, if any are joined."""
        self._round: int | None = None
        self._subject: ShadowSubject | None = None
        """Of the round of experiments that follows this measurement, if it shares a pass."""
        examples.wait()
        layers = tuple((node.name, id(node.module)) for node in self._nodes)
        if layers not in examples.trials:
            examples.trials[layers] = self._try_out()
        trial, self._is_set = examples.trials[layers]
        self.outputs: list[Output] = trial.outputs
        self._axes, self._largest = trial.axes, trial.largest
        self._describe(trial, options)
        # A model that cannot take more examples than it trains on is given no more.
        with contextlib.suppress(Exception):
            self._joined = self._plan_joining()

    @property
    def size(self) -> int:
        return min(sum(map(self.size_of, self._calls)), self._most)

    @property
    def wants_more(self) -> bool:
        return self.size < self._most

    def shadow(
        self, values: WeightValues | None = None, training: bool = False
    ) -> AbstractContextManager[Shadow]:
        weights = self.network.weights() if values else ()
        return shadow_of(self.root.module, weights, values, training)

    def chunks(self) -> Iterator[tuple[Call, int]]:
        """The calls in order, each with how many of its examples count.

        They may be joined, which is right only in inference mode.
        """
        parts, left = self.parts(), self._most
        axis = self._axes.of_inputs
        for chunk in joined(parts, self._joined, axis) if self._joined else parts:
            yield chunk, min(self.size_of(chunk), left)
            left -= self.size_of(chunk)

    def parts(self, most: int = 0) -> Iterator[Call]:
        """The batches as they were given. A set is divided into parts of `most` examples."""
        self.examples.wait()
        most, left = most or (self._chunk_size() if self._is_set else 0), self._most
        for call in self._calls:
            size = self.size_of(call)
            if self._is_set and size > most:
                # Even parts leave no single example over, whose axis a `squeeze` would drop.
                for rows in np.array_split(np.arange(size), math.ceil(size / most)):
                    yield call.take(rows.tolist())
            elif left > 0:
                yield call
            left -= size

    def size_of(self, call: Call) -> int:
        return call.size(self._axes.of_inputs)

    def call(self, shadow: Shadow, chunk: Call, on_copy: OnCopy | None = None) -> object:
        device = self._device
        present = precision_of(shadow.copy(self.root.module))
        first = self.examples.precisions.setdefault(self.root.name, present)
        args, kwargs = chunk.arguments(device, {first: present}, on_copy)
        with contextlib.ExitStack() as stack:
            # A cast that was cached here would have no gradient when training met it.
            for kind in {device.type, *chunk.autocast}:
                dtype = chunk.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            return shadow.call(self.root.module, args, kwargs)

    def run(self, consume: Consumer, values: WeightValues | None = None) -> Iterator[list[Scored]]:
        self._check_before_running(values)
        chunks, is_over, call = self.chunks(), False, self._call_for(values)
        while not is_over:
            scores: list[list[_Fetch]] = []
            held = 0
            with self.shadow(values) as shadow:
                while held < _MOST_SCORES and (pair := next(chunks, None)):
                    result = nested.tensors(self._run_chunk(shadow, *pair, consume, call))
                    pieces = self._scored(*pair, result)
                    held += sum(result[head.index].numel() for head in self.heads)
                    held += _MOST_SCORES * (len(pieces) > 1)  # Pieces keep the result alive.
                    scores += pieces
                    del result, pieces
            is_over = (pair := next(chunks, None)) is None
            chunks = itertools.chain([pair] if pair else [], chunks)
            # The shadow is gone whenever the caller's code runs.
            while scores:
                yield [fetch() for fetch in scores.pop(0)]

    def first_scores(self, values: WeightValues) -> list[Scored]:
        self._check_before_running(values)
        return []

    def targets(self, head: Head | None) -> list[object]:
        index = head.target_index if isinstance(head, heads.TorchHead) else 0
        found: list[object] = []
        for chunk, count in self.chunks():
            if index >= len(chunk.targets):
                return []
            values = chunk.targets[index].values
            axis = batch_axis(values.shape, self.size_of(chunk), self._axes.of_inputs)
            found.append(None if axis is None else to_numpy(values.movedim(axis, 0)[:count]))
        return found

    def backward(self, batch_size: int) -> FixedBackward | None:
        if not any(parameter.requires_grad for parameter in self.root.module.parameters()):
            return None
        most = batch_size or self.examples.batch_size or BATCH_SIZE
        size = self.size_of(next(self.parts(most)))

        def batches() -> Iterator[Call]:
            return (part for part in self.parts(most) if self.size_of(part) == size)

        return FixedBackward(self.root.module, self.call, batches, size)

    def trace_nan(self, values: WeightValues | None) -> None:
        """Notes the line that makes the first NaN which reaches the model's result."""
        for part in self.parts():
            with self.shadow(values) as shadow:
                with FirstNan() as mode:
                    results = nested.tensors(self.call(shadow, part))
                if lines := [mode.origins[each] for each in results if each in mode.origins]:
                    return self.network.sources.note(Site.NAN, lines[0])
        return None

    def expect_round(self, number: int | None) -> None:
        self._round, self._subject = number, None

    def subject(self, number: int, values: WeightValues | None) -> ShadowSubject:
        if subject := self._subject:
            self._subject = None
            return subject
        most = min(self._chunk_size(), BATCH_SIZE) if self._is_set else 0
        parts = list(itertools.islice(self.parts(most), number + 1))
        # The last batch of an epoch may have too few examples.
        call = max(reversed(parts), key=self.size_of)
        axis, loss = self._axes.of_inputs, self.network.scored_by
        return ShadowSubject(self, self._nodes, self._calls, call, axis, loss, values)

    def scores_of(self, shadow: Shadow, chunk: Call) -> Iterator[list[Scored]]:
        results = nested.tensors(self.call(shadow, chunk))
        for fetches in self._scored(chunk, self.size_of(chunk), results):
            yield [fetch() for fetch in fetches]

    @property
    def _device(self) -> torch.device:
        parameter = next(self.root.module.parameters(), None)
        return HOST if parameter is None else parameter.device

    @property
    def _place(self) -> Hashable:
        """What the memory budget calls the device."""
        return self.network.reducer.device_of(next(self.root.module.parameters(), np.empty(0)))

    def _call_for(self, values: WeightValues | None) -> _Caller:
        """Where the probe is one batch, its pass is much of a measurement, and is shared."""
        number, self._round = self._round, None
        if number is not None and len(list(itertools.islice(self.parts(), 2))) == 1:
            # The round itself will meet the same fault, and report it.
            with contextlib.suppress(Exception):
                self._subject = self.subject(number, values)
                return self._subject.overhear
        return self.call

    def _room(self) -> int:
        return self.network.reducer.memory.room(self._place)

    def _check_before_running(self, values: WeightValues | None) -> None:
        if obstacle := self.network.obstacle_to_probing():  # It may have been sharded since.
            raise CannotProbe(obstacle)
        self._check_room()
        if values and self._place:
            self._check_room_for(values)

    def _check_room(self) -> None:
        """Memory that the host's allocator has kept does not show as room, but is used again."""
        memory, place = self.network.reducer.memory, self._place
        is_known = memory.has_updated or self._calls[0].devices is not None
        if is_known and not self._is_exempt and (place or memory.budget(place) < LEAST):
            examples = 1 if self._is_set else max(map(self.size_of, self.parts()))
            if examples * self._largest > self._room():
                raise CannotProbe(NO_ROOM)

    def _check_room_for(self, values: WeightValues) -> None:
        """The weights of the start have waited on the host, and a shadow needs them on its device.

        The examples stay on the host, so their share of the device's budget is free.
        """
        room = self._room() + self.network.reducer.memory.budget(self._place, EXAMPLES)
        if sum(each.nbytes for each in values.values() if each.is_cpu) > room:
            raise CannotProbeNow(_NO_ROOM_FOR_THE_START)

    def _chunk_size(self, largest: int = 0) -> int:
        """For examples that take that many bytes in their largest output."""
        largest, room = largest or self._largest, self._room()
        if self._device != HOST:
            return max(min(power_of_two_within(room / 8), _DEVICE_CHUNK_BYTES) // largest, 1)
        size = min(power_of_two_within(room / _CHUNKS_ALIVE), _CHUNK_BYTES) // largest
        # A module may make tensors that are far larger than any output.
        return min(max(size, 1), 256 if largest > _TINY else 1024)

    def _plan_joining(self) -> list[int]:
        def look(chunk: Call, rows: list[int]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
            found: list[torch.Tensor] = []

            def keep(_: Output, tensor: torch.Tensor) -> None:
                found.extend(tensor[row].detach().clone() for row in rows)

            return nested.tensors(self._pass(shadow, chunk, keep)[1]), found

        def results(chunk: Call) -> list[torch.Tensor]:
            return nested.tensors(self.call(shadow, chunk))

        # On a GPU, an index that a larger batch puts out of range would end training too.
        tensors = itertools.chain(self.root.module.parameters(), self.root.module.buffers())
        if self._is_set or not all(tensor.is_cpu for tensor in tensors):
            return []
        if len(parts := list(self.parts())) < 2:
            return []
        most, axis = self._chunk_size(), self._axes.of_inputs
        with self.shadow() as shadow:
            return plan_joining(parts, most, axis, results, look)

    def _run_chunk(
        self, shadow: Shadow, chunk: Call, count: int, consume: Consumer, call: _Caller
    ) -> object:
        size, waiting = self.size_of(chunk), dict(self._wanted)

        def hand_over(output: Output, tensor: torch.Tensor) -> None:
            if output.is_attention:
                consume(output, tensor, count)
            elif known := waiting.pop(output.key, None):
                if count < size and len(tensor) % size == 0:
                    tensor = tensor[: len(tensor) // size * count]
                backlog.add(known, tensor.detach())

        room, selects = self._room(), self.network.selection.selects
        backlog = Backlog(lambda output, tensor: consume(output, tensor, count), room)
        attention = AttentionCalls(lambda layer: selects(layer, "output"), room)
        _, result = self._pass(shadow, chunk, hand_over, attention, call)
        backlog.finish()
        for skipped in waiting.values():  # This says that it has no value for these examples.
            empty = torch.empty((0,) * (len(skipped.shape) + 1), device=self._device)
            consume(skipped, empty, count)
        return result

    def _scored(self, chunk: Call, count: int, results: list[torch.Tensor]) -> list[list[_Fetch]]:
        """Each entry has a piece of each head's scores, which is empty where a head has fewer."""

        def cut(tensor: torch.Tensor, class_axis: int | None) -> torch.Tensor:
            shape = [0 if at == class_axis else n for at, n in enumerate(tensor.shape)]
            axis = batch_axis(tuple(shape), self.size_of(chunk), self._axes.of_inputs)
            return tensor if axis is None else tensor.narrow(axis, 0, count)

        found = []
        for head in self.heads:
            scores, targets = results[head.index], chunk.targets[head.target_index].values
            targets = cut(targets, head.class_axis if targets.ndim == scores.ndim else None)
            scores = cut(scores, head.class_axis)
            found.append(heads.scored(self.network.reducer, scores, targets, head.class_axis))
        nothing = functools.partial(Scored, np.empty(0), np.empty(0), None)
        return [list(each) for each in itertools.zip_longest(*found, fillvalue=nothing)]

    @functools.cached_property
    def _wanted(self) -> dict[Key, Output]:
        selects = self.network.selection.selects
        sources = {output.same_as for output in self.outputs if selects(*output.key)}
        return {output.key: output for output in self.outputs if output.key in sources}

    def _pass(
        self,
        shadow: Shadow,
        chunk: Call,
        on_output: Callable[[Output, torch.Tensor], None],
        attention: AttentionCalls | None = None,
        call: _Caller | None = None,
    ) -> tuple[ForwardPass, object]:
        arrange = functools.partial(self._axes.arranged, size=self.size_of(chunk))
        forward = ForwardPass(self._nodes, arrange, on_output, attention)
        with forward.following(shadow):
            return forward, (call or self.call)(shadow, chunk)

    def _try_out(self) -> tuple[Trial, bool]:
        """Also returns whether the examples can be divided as a set."""

        def run(
            call: Call, arrange: Arrange, on_output: Callable[[Output, torch.Tensor], None]
        ) -> tuple[ForwardPass, object]:
            # Further runs only look for the axes, with other sizes.
            is_first, lines = not runs, PassLines(self.network.sources, call.size(), MOST_CALLS)
            forward = ForwardPass(
                self._nodes, arrange, on_output, lines=lines if is_first else None
            )
            with self.shadow() as shadow, forward.following(shadow):
                result = self.call(shadow, call)
            runs.append(call)
            return forward, result

        runs: list[Call] = []
        whole, is_set, count = self._calls[0], self.examples.is_set, BATCH_SIZE
        if is_set and whole.size() > 2:
            with contextlib.suppress(Exception):  # The model may take no other number of examples.
                two = try_out(whole.take(range(2)), run, False)
                if (count := min(self._chunk_size(two.largest), BATCH_SIZE)) <= 2:
                    return two, True
        if is_set and whole.size() > count:
            with contextlib.suppress(Exception):
                return try_out(whole.take(range(count)), run, False), True
            is_set = False
        is_time_first = any(conventions.is_sequence_first(node.module) for node in self._nodes)
        return try_out(whole, run, is_time_first and not is_set), is_set

    def _describe(self, trial: Trial, options: Options) -> None:
        results, sample = trial.results, trial.call
        targets = self._common_targets(sample)
        self.heads = heads.find(results, targets, self.network.scored_by, options.task)
        if options.probe_size is None:
            classes = heads.classes(self.heads, [each for each, _ in results], targets)
            self._limit(trial.widths, classes)
        # What a single layer returns to its parent is no output of the model.
        is_model = self.root.parent is None or len(self._nodes) > 1
        for output in [o for _, o in results if o and is_model] + [h.output for h in self.heads]:
            output.is_output = True

    def _limit(self, widths: list[int], classes: int) -> None:
        first, examples = self._calls[0], self.examples
        batch_size = self.size_of(first) if examples.batch_size else 0
        self._most = min(self._most, default_size(widths, batch_size, classes))
        if self._is_set:
            self._calls = [sampled(first, self._most, examples.memory)]
            if len(self.network.probe_roots()) == 1 and first.nbytes > most_bytes(examples.memory):
                examples.calls = self._calls

    def _common_targets(self, sample: Call) -> list:
        """The sample's targets, provided that every call has targets of the same kind."""
        kinds = {tuple(target[1:] for target in call.targets) for call in self.examples.calls}
        return sample.targets if len(kinds) == 1 else []
