"""Takes the scores and targets of the validation pass, for precision-recall."""

import math
from collections.abc import Callable

import numpy as np

from tb_layerstats.backends.keras.model.intercept import Call, model_calls
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import Nest, Tensor, primitives
from tb_layerstats.backends.keras.probe import heads
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.faults import Faults

PART = "precision-recall on the validation data"
_NAMES = ("targets", "weights", "scores", "mask")

Tensors = tuple[dict[str, Tensor], ...]
"""Each head's tensors, under the names in `_NAMES`."""


class ScoreWatcher:
    def __init__(self, network: ModelTree, task: str | None, faults: Faults) -> None:
        self.faults = faults
        self.curves: CurveCollector | None = None
        """Scores are collected while this is set."""
        self._network, self._task = network, task
        self._heads: list[heads.KerasHead] = []
        self._leaves_out = False

    def watch(self, step: Callable[[], Nest], data: Nest) -> tuple[Nest, Tensors]:
        """Runs or traces a test step on `data`. Returns its result, and what `add` takes."""
        model = self._network.models[""]
        log = LayerCalls(self._network.nodes())
        results = []

        def listener(call: Call) -> Nest:
            result = call.proceed()
            with self.faults.guard(PART):
                log.visit(call.owner, result)
                if call.owner is model and log.is_at_top():
                    results.append(result)
            return result

        with model_calls(listener):
            logs = step()
        # After several calls, nobody knows which one the targets belong to.
        if len(results) == 1 and isinstance(data, tuple | list) and data[1:]:
            with self.faults.guard(PART), primitives().own_ops():
                found = heads.find(model, data[1], results[0], log, self._task)
                selects = self._network.selection.selects
                found = [h for h in found if h.task != "regression" and selects(*h.output.key)]
                # The number of examples is not known here, but a few sequences are too many.
                self._heads = [h for h in found if h.is_ranked(math.inf) or not h.has_positions]
                self._leaves_out = len(self._heads) < len(found)
                weights = data[2] if data[2:] else None
                return logs, tuple(_tensors(h, data[1], weights, results[0]) for h in self._heads)
        return logs, ()

    def add(self, tensors: Tensors) -> None:
        if self.curves and self._leaves_out:
            self.curves.leave_out()
        if tensors and self.curves:
            with self.faults.guard(PART), np.errstate(all="ignore"):
                pairs = zip(self._heads, tensors, strict=True)
                wanted = [(head, parts) for head, parts in pairs if self.curves.wants(head)]
                self.curves.add((h, h.scored(*map(parts.get, _NAMES))) for h, parts in wanted)


def _tensors(
    head: heads.KerasHead, y: Nest, sample_weight: Nest, result: Nest
) -> dict[str, Tensor]:
    parts = zip(
        _NAMES, (head.targets(y), head.weights(sample_weight), *head.tensors(result)), strict=True
    )
    return {
        name: part
        for name, part in parts
        if isinstance(part, np.ndarray) or primitives().is_dense(part)
    }
