"""Each layer's activation and information statistics, and precision-recall, on one probe."""

import collections
import functools
import math
import threading
from collections.abc import Callable, Hashable

import numpy as np

from tb_layerstats.core.calls import Output
from tb_layerstats.core.information import InformationJobs
from tb_layerstats.core.jobs import Jobs
from tb_layerstats.core.measurement import Measurement
from tb_layerstats.core.model import Key, WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Network, Probe
from tb_layerstats.estimators import Adaptive, Kernel
from tb_layerstats.memory import HOST
from tb_layerstats.stats import Array, catalog, sketch
from tb_layerstats.stats.activations import NARROW, RANGES, ReducedActivation
from tb_layerstats.stats.attention import ReducedAttention
from tb_layerstats.stats.information import entropy
from tb_layerstats.stats.labels import UNKNOWN, single_labels
from tb_layerstats.storage.record import LEFT_OUT, RUN, Tensor
from tb_layerstats.task.study import MOST_VALUES, Scored
from tb_layerstats.words import listed

CHUNK_BYTES = 8 << 20
"""The size of the largest output for one chunk of examples."""
MEMORY = 200_000_000
"""The most that one pass over the probe keeps. Layers that do not fit wait for another."""
PART = "probing activations"


class ProbeStatistics:
    def __init__(self, probe: Probe, network: Network, options: Options) -> None:
        self.probe = probe
        self.size = probe.size
        self.labels = self._find_labels(options.task)
        self.network, self._options = network, options
        self.estimates_information = True
        """An estimate depends on the number of examples, so it waits until that is settled."""
        self.extreme: set[Key] = set()
        """The outputs that have been huge, tiny or not finite, for which a device must allow."""
        # A sketch keeps distances, but Binning and the user's functions need the exact values.
        self._reads_sketch = isinstance(options.estimator, Adaptive | Kernel)
        self._wants_whole = bool(options.statistics) or not isinstance(options.estimator, Adaptive)

    def measure(
        self, out: Measurement, jobs: Jobs, values: WeightValues | None, is_first: bool
    ) -> None:
        """The run's first probe also gives the whole model's row and the scores for the task."""
        curves = CurveCollector(self.network.reducer.memory, self.probe.targets)
        selects = self.network.selection.selects
        done: set[Key] = set()
        left_out: set[Key] = set()
        is_repeat = False
        while True:
            this_pass = _Pass(self, done | left_out)
            for batches in self.probe.run(this_pass.consume, values):
                if not is_repeat and is_first:
                    _keep_scores(out, batches)
                if not is_repeat:
                    with out.faults.guard("precision-recall"):
                        pairs = zip(self.probe.heads, batches, strict=True)
                        curves.add((h, b) for h, b in pairs if selects(*h.output.key))
            if not is_repeat:
                self._add_attention(out, this_pass)
            this_pass.finish()
            done |= this_pass.reducers.keys()
            left_out |= this_pass.left_out
            self._add_all(out, jobs, this_pass.reducers)
            if not (is_repeat := bool(this_pass.waiting)):
                break
        note_lack_of_room(out, [o.layer.label for o in self._selected() if o.same_as in left_out])
        about = {"probe_size": float(self.size)}
        if self.labels is not None:
            about["label_entropy"] = entropy(self.labels[self.labels != UNKNOWN])
        measured = (o.describe() for o in self._selected() if o.same_as in done)
        for tensor in [RUN] if is_first else measured:
            out.add(tensor, about)
        with out.faults.guard("precision-recall"):
            out.summaries += curves.finish(out, "average_precision", "Probe")

    def keeps_whole(self, width: int) -> bool:
        fits = ReducedActivation.memory(True, width, self.size) <= MEMORY // 2
        return fits and (width <= NARROW or self._wants_whole)

    def room(self, device: Hashable) -> int:
        """What one pass may keep there. The rest is for the model's own arrays, and for pieces."""
        memory = self.network.reducer.memory
        if device is not HOST:
            return memory.room(device) // 8
        if self._wants_whole or self._options.sizes_the_probe:
            return MEMORY
        return min(max(memory.room(HOST) // 2, memory.budget(HOST, 0.5)), MEMORY)

    def _selected(self) -> list[Output]:
        return [each for each in self.probe.outputs if self.network.selection.selects(*each.key)]

    def _add_attention(self, out: Measurement, this_pass: "_Pass") -> None:
        # An attention module whose result is its last layer's is not among the outputs.
        known = {output.key: output for output in self.probe.outputs}
        for key, sums in this_pass.attention.items():
            if self.network.selection.selects(*key):
                reduced = ReducedAttention()
                for fetch in sums:
                    reduced.add(fetch())
                tensor = known[key].describe() if key in known else Tensor(*key, "activation")
                out.add(tensor, catalog.evaluate(reduced, "attention"))
        if fault := this_pass.attention_fault:
            out.faults.warn(f"measuring attention failed ({fault}). It is left out.", "attention")

    def _add_all(
        self, out: Measurement, jobs: Jobs, reducers: dict[Key, ReducedActivation]
    ) -> None:
        """Empties `reducers` as it goes, to free their memory."""
        sharing: dict[Key, list[Output]] = {}
        for output in self._selected():
            if output.same_as in reducers:
                sharing.setdefault(output.same_as, []).append(output)
        information = InformationJobs(out, jobs, self._options.estimator, self.labels)
        for key, outputs in sharing.items():
            reducer = reducers.pop(key)
            self._add(out, jobs, outputs, reducer)
            matrix = reducer.matrix() if reducer.whole or self._reads_sketch else None
            if matrix is not None and self.estimates_information:
                information.add(outputs, matrix)
        information.finish()

    def _add(
        self, out: Measurement, jobs: Jobs, outputs: list[Output], reducer: ReducedActivation
    ) -> None:
        def take(buckets: np.ndarray | None) -> None:
            for output in outputs:
                out.add(tensor := output.describe(), statistics_of(output, reducer))
                out.add_histogram("activation", tensor, buckets)
                if reducer.whole:
                    out.own.ask(out.faults, tensor, "activation", reducer.value())

        size = reducer.value().nbytes if reducer.whole else 0
        jobs.start(PART, reducer.histogram if out.wants_summaries else lambda: None, take, size)
        if not reducer.whole and (self._options.statistics or not self._reads_sketch):
            message = (
                f"Outputs of over {MEMORY // 2_000_000} MB on the probe are not shown to Binning "
                "or to your own estimator and statistics. Lower probe_size to include them."
            )
            out.note(message)
            out.faults.warn(message)

    def _find_labels(self, task: str | None) -> np.ndarray | None:
        """Takes them from the first head with one label an example, preferring a classifier."""
        heads = sorted(self.probe.heads, key=lambda head: head.task == "regression")
        for head in heads or (None,):
            parts = [part for part in self.probe.targets(head) if isinstance(part, np.ndarray)]
            if len({part.shape[1:] for part in parts}) == 1 and parts[0].ndim:
                labels = single_labels(np.concatenate(parts), head.task if head else task)
                if labels is not None and len(labels) == self.size:
                    return labels
        return None


class _Pass:
    """One run over the probe. An output for which memory is too short waits for the next."""

    def __init__(self, owner: ProbeStatistics, done: set[Key]) -> None:
        self.reducers: dict[Key, ReducedActivation] = {}
        self.waiting: set[Key] = set()
        self.left_out: set[Key] = set()
        """These have no room even by themselves."""
        self.attention: dict[Key, list[Callable[[], np.ndarray]]] = {}
        self.attention_fault = ""
        self._owner, self._done = owner, done
        self._reducer = owner.network.reducer
        self._room = functools.cache(owner.room)
        self._held: collections.Counter[Hashable] = collections.Counter()
        self._unfetched = 0
        """The bytes that wait on a device for the transfer."""
        self._examples: collections.Counter[Key] = collections.Counter()
        self._lock = threading.Lock()

    def consume(self, output: Output, value: Array, examples: int) -> None:
        key = output.same_as
        with self._lock:
            if output.is_attention:
                return self._add_attention(output, value)
            if key in self._done or key in self.waiting or key in self.left_out:
                return
            if key not in self.reducers and not self._begin(output, value, examples):
                return
            self._examples[key] += examples
        (reducer := self.reducers[key]).add(value, examples)
        if self._examples[key] >= self._owner.size:
            reducer.end_of_examples()
        if (device := self._reducer.device_of(value)) is not HOST:
            values = math.prod(value.shape) if reducer.whole else examples * sketch.COLUMNS
            self._unfetched += 4 * values
            if self._unfetched > self._room(device):
                self._reducer.queue.fetch()
                self._unfetched = 0

    def _begin(self, output: Output, value: Array, examples: int) -> bool:
        """Makes the output's reducer, or returns False if that has no room in this pass."""
        owner, key = self._owner, output.same_as
        words = max(self._reducer.itemsize(value) // 4, 1)  # A float64 counts twice.
        width = math.prod(value.shape) * words // examples
        whole = owner.keeps_whole(width)
        needs: dict[Hashable, int] = {HOST: ReducedActivation.memory(whole, width, owner.size)}
        if examples < owner.size:
            at = self._reducer.device_of(value)
            needs[at] = needs.get(at, 0) + ReducedActivation.memory_between_batches(width)
        if self.reducers and any(self._held[at] + needs[at] > self._room(at) for at in needs):
            self.waiting.add(key)
            return False
        self._held.update(needs)
        settings = RANGES.get(output.activation), output.unit_axis, key in owner.extreme
        try:
            self.reducers[key] = self._reducer.activation(value, whole, *settings)
        except MemoryError:
            self.left_out.add(key)
        return key in self.reducers

    def finish(self) -> None:
        for key in [key for key, reducer in self.reducers.items() if not reducer.finish()]:
            del self.reducers[key]
            self.waiting.add(key)
            self._owner.extreme.add(key)

    def _add_attention(self, output: Output, sums: Array) -> None:
        self.attention_fault = self.attention_fault or output.fault
        fetch = self._reducer.read(np.full(3, np.nan) if output.fault else sums)
        self.attention.setdefault(output.key, []).append(fetch)


def statistics_of(output: Output, reducer: ReducedActivation) -> dict[str, float]:
    statistics = catalog.evaluate(reducer, "activation")
    if not output.layer.activation:  # It only passes on another layer's bounded values.
        statistics.pop("saturated_fraction", None)
    return statistics


def note_lack_of_room(out: Measurement, layers: list[str]) -> None:
    if layers:
        out.note(f"{LEFT_OUT}{listed(layers)}.")


def _keep_scores(out: Measurement, batches: list[Scored]) -> None:
    out.scored = out.scored or [[] for _ in batches]
    for kept, batch in zip(out.scored, batches, strict=False):
        if batch.scores.size and sum(each.scores.size for each in kept) < MOST_VALUES:
            kept.append(batch)
