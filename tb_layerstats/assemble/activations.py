"""Each layer's activation and information statistics, and precision-recall, on one probe."""

import functools
import threading
from typing import Any

import numpy as np

from tb_layerstats.assemble.curves import Curves
from tb_layerstats.assemble.information import Estimate, estimate, estimator_name
from tb_layerstats.assemble.jobs import Jobs
from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.capture.calls import Key, Output
from tb_layerstats.capture.probe import CHUNK_BYTES, CHUNKS_ALIVE, Probe
from tb_layerstats.capture.stateless import WeightValues
from tb_layerstats.capture.variables import size_of
from tb_layerstats.capture.walk import Subject
from tb_layerstats.estimators import Adaptive, Kernel
from tb_layerstats.measure.activations import NARROW, RANGES, ActivationReducer
from tb_layerstats.measure.information import entropy
from tb_layerstats.measure.labels import single_labels
from tb_layerstats.options import Options
from tb_layerstats.record.model import RUN

MEMORY = 190_000_000
"""For all that one pass over the probe keeps. Layers that do not fit wait for another pass."""
PART = "probing activations"


class ProbeMeasurer:
    def __init__(self, probe: Probe, subject: Subject, options: Options) -> None:
        self.probe = probe
        self.size = probe.size
        self.labels = self._find_labels(options.task)
        self._subject, self._options = subject, options
        # Distances survive a sketch; bins and the user's functions need the values themselves.
        self._reads_sketch = isinstance(options.estimator, Adaptive | Kernel)
        self._wants_whole = bool(options.statistics) or not isinstance(options.estimator, Adaptive)
        widths = [size // 4 for size in probe.example_bytes]
        kept = sum(ActivationReducer.memory(self.keeps_whole(w), w, self.size) for w in widths)
        # The last gradients are held meanwhile.
        kept += sum(4 * size_of(weight.variable) for weight in subject.weights())
        if kept + CHUNKS_ALIVE * CHUNK_BYTES <= MEMORY:
            probe.chunk_bytes = 2 * CHUNK_BYTES  # fewer calls, where there is room

    def measure(
        self, out: Measurement, jobs: Jobs, values: WeightValues | None, is_first: bool
    ) -> None:
        """The first probe of a run also describes the run."""
        curves = Curves()
        done: set[Key] = set()
        while True:
            this_pass = _Pass(self, done)
            for batches in self.probe.run(this_pass.consume, values):
                if not done:
                    with out.faults.guard("precision-recall"):
                        pairs = zip(self.probe.heads, batches, strict=True)
                        curves.add({h: b for h, b in pairs if self._subject.selects(*h.output.key)})
            done |= this_pass.reducers.keys()
            self._add_all(out, jobs, this_pass.reducers)
            if not this_pass.waiting:
                break
        about = {"probe_size": float(self.size)}
        if self.labels is not None:
            about["label_entropy"] = entropy(self.labels)
        measured = [o.describe() for o in self._selected() if o.same_as in done]
        for tensor in [RUN] if is_first else measured:
            out.add(tensor, about)
        with out.faults.guard("precision-recall"):
            out.summaries += curves.finish(out, "average_precision", "Probe")

    def keeps_whole(self, width: int) -> bool:
        fits = ActivationReducer.memory(True, width, self.size) <= MEMORY // 2
        return fits and (width <= NARROW or self._wants_whole)

    def _selected(self) -> list[Output]:
        return [output for output in self.probe.outputs if self._subject.selects(*output.key)]

    def _add_all(
        self, out: Measurement, jobs: Jobs, reducers: dict[Key, ActivationReducer]
    ) -> None:
        """Empties `reducers` as it goes, to free their memory."""
        sharing: dict[Key, list[Output]] = {}
        for output in self._selected():
            if output.same_as in reducers:
                sharing.setdefault(output.same_as, []).append(output)
        held: np.ndarray | None = None
        alike: list[Output] = []
        for key, outputs in sharing.items():
            reducer = reducers.pop(key)
            self._add(out, jobs, outputs, reducer)
            matrix = reducer.matrix() if reducer.whole or self._reads_sketch else None
            if matrix is None:
                continue
            # A reshaping layer repeats the values before it, and so their estimate.
            if held is not None and not _are_equal(held, matrix):
                self._add_information(out, jobs, alike, held)
                alike = []
            held, alike = matrix, alike + outputs
        if held is not None:
            self._add_information(out, jobs, alike, held)

    def _add(
        self, out: Measurement, jobs: Jobs, outputs: list[Output], reducer: ActivationReducer
    ) -> None:
        def take(buckets: np.ndarray | None) -> None:
            for output in outputs:
                tensor, statistics = output.describe(), reducer.statistics()
                if not output.layer.activation:  # it only passes a bounded tensor on
                    statistics.pop("saturated_fraction", None)
                out.add(tensor, statistics)
                out.add_histogram("activation", tensor, buckets)
                if reducer.whole:
                    out.add_custom(tensor, "activation", reducer.value())

        size = reducer.value().nbytes if reducer.whole else 0
        jobs.start(PART, reducer.histogram if out.wants_summaries else lambda: None, take, size)
        if not reducer.whole and (self._options.statistics or not self._reads_sketch):
            message = (
                f"Outputs of over {MEMORY // 2_000_000} MB on the probe are not shown to Binning "
                "or to your own estimator and statistics. Lower probe_size to include them."
            )
            out.note(message)
            out.faults.warn(message)

    def _add_information(
        self, out: Measurement, jobs: Jobs, outputs: list[Output], matrix: np.ndarray
    ) -> None:
        def take(result: Estimate) -> None:
            if result.note:
                out.note(result.note)
            for output in outputs:
                out.add(output.describe(), result.statistics)

        estimator = self._options.estimator
        part = f"the estimator {estimator_name(estimator)}"
        compute = functools.partial(estimate, estimator, matrix, self.labels)
        if type(estimator) in (Adaptive, Kernel):
            jobs.start(part, compute, take, matrix.nbytes)
        else:  # the user's code stays on this thread, whose random streams are private
            with out.faults.guard(part):
                take(compute())

    def _find_labels(self, task: str | None) -> np.ndarray | None:
        """From the first head that has one label an example; a classifying one if there is."""
        chunks = list(self.probe.chunks())
        heads = sorted(self.probe.heads, key=lambda head: head.task == "regression")
        choices: list[tuple[list[Any], str | None]] = [
            ([head.targets(chunk.y) for chunk in chunks], head.task) for head in heads
        ]
        for parts, own_task in choices or [([chunk.y for chunk in chunks], task)]:
            arrays = all(isinstance(part, np.ndarray) for part in parts)
            if arrays and len({part.shape[1:] for part in parts}) == 1:
                labels = single_labels(np.concatenate(parts), own_task)
                if labels is not None:
                    return labels
        return None


class _Pass:
    """Gives a reducer to each output as it first comes, while memory lasts."""

    def __init__(self, measurer: ProbeMeasurer, done: set[Key]) -> None:
        self.reducers: dict[Key, ActivationReducer] = {}
        self.waiting: set[Key] = set()
        self._measurer, self._done = measurer, done
        self._memory = 0
        self._lock = threading.Lock()

    def consume(self, output: Output, value: np.ndarray, examples: int) -> None:
        key = output.same_as
        with self._lock:
            if key in self._done or key in self.waiting:
                return
            if key not in self.reducers:
                width = value.nbytes // 4 // examples
                whole = self._measurer.keeps_whole(width)
                memory = ActivationReducer.memory(whole, width, self._measurer.size)
                if self.reducers and self._memory + memory > MEMORY:
                    self.waiting.add(key)
                    return
                self._memory += memory
                self.reducers[key] = ActivationReducer(whole, RANGES.get(output.activation))
        self.reducers[key].add(value, examples)


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one[-1], other[-1]) and np.array_equal(one, other)
