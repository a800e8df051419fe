"""Each layer's activation and information statistics, and precision-recall, on one probe."""

import math
import threading
from typing import Any

import numpy as np

from tb_layerstats.assemble.curves import Curves
from tb_layerstats.assemble.measurement import Measurement
from tb_layerstats.capture.calls import Key, Output
from tb_layerstats.capture.probe import Probe
from tb_layerstats.capture.stateless import WeightValues
from tb_layerstats.capture.walk import Subject
from tb_layerstats.estimators import Adaptive, Kernel
from tb_layerstats.measure.activations import NARROW, RANGES, ActivationReducer
from tb_layerstats.measure.information import entropy
from tb_layerstats.measure.labels import single_labels
from tb_layerstats.options import Options
from tb_layerstats.record.model import RUN

MEMORY = 190_000_000
"""For all that one pass over the probe keeps. Layers that do not fit wait for another pass."""
EXAMPLES_PER_CLASS = 10
AT_CEILING = 0.99


class ProbeMeasurer:
    def __init__(self, probe: Probe, subject: Subject, options: Options) -> None:
        self.probe = probe
        self.size = probe.size
        self.labels = self._find_labels(options.task)
        self._subject, self._options = subject, options
        # Distances survive a sketch; bins and the user's functions need the values themselves.
        self._reads_sketch = isinstance(options.estimator, Adaptive | Kernel)
        self._wants_whole = bool(options.statistics) or not isinstance(options.estimator, Adaptive)

    def measure(self, out: Measurement, values: WeightValues | None, is_first: bool) -> None:
        """The first probe of a run also describes the run."""
        about = {"probe_size": float(self.size)}
        if self.labels is not None:
            about["label_entropy"] = entropy(self.labels)
        out.add(RUN, about if is_first else {})
        curves = Curves()
        done: set[Key] = set()
        while True:
            this_pass = _Pass(self, done)
            for batches in self.probe.run(this_pass.consume, values):
                if not done:
                    with out.faults.guard("precision-recall"):
                        pairs = zip(self.probe.heads, batches, strict=True)
                        curves.add({h: b for h, b in pairs if self._subject.selects(*h.output.key)})
            sharing: dict[Key, list[Output]] = {}
            for output in self.probe.outputs:
                if output.same_as in this_pass.reducers and self._subject.selects(*output.key):
                    sharing.setdefault(output.same_as, []).append(output)
            for key, outputs in sharing.items():
                self._add(out, outputs, this_pass.reducers.pop(key), {} if is_first else about)
                done.add(key)
            if not this_pass.waiting:
                break
        with out.faults.guard("precision-recall"):
            out.summaries += curves.finish(out, "average_precision", "Probe")

    def keeps_whole(self, width: int) -> bool:
        fits = ActivationReducer.memory(True, width, self.size) <= MEMORY // 2
        return fits and (width <= NARROW or self._wants_whole)

    def _add(
        self, out: Measurement, outputs: list[Output], reducer: ActivationReducer, about: dict
    ) -> None:
        statistics = reducer.statistics() | about
        with out.faults.guard(f"the estimator {estimator_name(self._options.estimator)}"):
            statistics |= self._information(out, reducer)
        buckets = reducer.histogram() if out.wants_summaries else None
        for output in outputs:
            tensor = output.describe()
            own = dict(statistics)
            if not output.layer.activation:  # it only passes a bounded tensor on
                own.pop("saturated_fraction", None)
            out.add(tensor, own)
            if buckets is not None:
                out.add_histogram("activation", tensor, buckets)
            if reducer.whole:
                out.add_custom(tensor, "activation", reducer.value())
        unread = self._options.statistics or not self._reads_sketch
        if unread and not reducer.whole:
            message = (
                f"Outputs of over {MEMORY // 2_000_000} MB on the probe are not shown to Binning "
                "or to your own estimator and statistics. Lower probe_size to include them."
            )
            out.note(message)
            out.faults.warn(message)

    def _information(self, out: Measurement, reducer: ActivationReducer) -> dict[str, float]:
        matrix = reducer.matrix() if reducer.whole or self._reads_sketch else None
        if matrix is None:
            return {}
        labels = self.labels
        finite = np.isfinite(matrix).all(axis=1)
        if not finite.all():
            matrix, labels = matrix[finite], None if labels is None else labels[finite]
        if len(matrix) < max(self.size / 2, 2):
            return {}
        estimator = self._options.estimator
        if labels is not None and isinstance(estimator, Adaptive):
            needed = EXAMPLES_PER_CLASS * len(np.unique(labels))
            if len(labels) < needed:
                out.note(
                    f"I(T;Y) is absent: it needs {EXAMPLES_PER_CLASS} probe examples a class. "
                    f"Set probe_size={needed} or more, and pass that many in data=."
                )
                labels = None
        matrix = matrix.view()
        matrix.flags.writeable = False
        info_xt, info_ty = estimator(
            matrix, np.zeros(len(matrix), np.intp) if labels is None else labels.copy()
        )
        statistics = _with_ceiling("info_xt", info_xt, math.log2(len(matrix)))
        return statistics | (
            {} if labels is None else _with_ceiling("info_ty", info_ty, entropy(labels))
        )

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


def estimator_name(estimator: Any) -> str:
    if type(estimator).__repr__ is object.__repr__:
        return type(estimator).__name__
    return str(getattr(estimator, "__name__", None) or repr(estimator))[:200]


def _with_ceiling(name: str, value: float | None, ceiling: float) -> dict[str, float]:
    if value is None or not math.isfinite(value):
        return {}
    return {name: float(value), f"{name}_at_ceiling": float(value >= AT_CEILING * ceiling > 0)}
