"""Brings a head's scores on the probe to the host, as far as they are of use."""

import math
from collections.abc import Callable

import numpy as np

from tb_layerstats.backends.keras.primitives import Tensor, primitives
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.heads import KerasHead
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.task.study import MOST_VALUES, Scored


class ProbeScores:
    """Serves one pass. Of scores too many to rank, it takes only those that the study reads."""

    def __init__(self, reducer: Reducer, examples: int, takes_all: bool) -> None:
        self.asked = 0
        """The scores that have been asked of an accelerator. The caller may reset it."""
        self._reducer, self._examples, self._takes_all = reducer, examples, takes_all
        self._wanted: dict[int, int] = {}

    def ask(
        self, head: KerasHead, chunk: Batch, scores: Tensor, mask: Tensor
    ) -> Callable[[], Scored]:
        """Only the function that it returns waits for the device."""
        parts = [head.targets(chunk.y), head.weights(chunk.sample_weight), scores, mask]
        in_all = math.prod(scores.shape) // chunk.size * self._examples
        is_partial = not (self._takes_all or head.is_ranked(in_all))
        if is_partial:
            if (wanted := self._wanted.get(head.index, MOST_VALUES)) <= 0:
                return lambda: Scored(np.empty(0), np.empty(0), None, is_partial=True)
            rows = math.ceil(wanted / max(math.prod(scores.shape[1:]), 1))
            if len(scores.shape) and rows < scores.shape[0]:
                parts = [None if part is None else part[:rows] for part in parts]
            self._wanted[head.index] = wanted - math.prod(parts[2].shape)
            parts = _some_positions(parts, head)
        reads = list(map(self._read, parts))
        return lambda: head.scored(*(read() for read in reads))._replace(is_partial=is_partial)

    def _read(self, part: Tensor) -> Callable[[], Tensor]:
        if not primitives().is_on_accelerator(part):
            return lambda: part
        self.asked += math.prod(part.shape)
        return self._reducer.read(part)


def _some_positions(parts: list[Tensor], head: KerasHead) -> list[Tensor]:
    """Of huge examples, takes evenly spaced positions. The parts are as `ask` lists them."""
    targets, _, scores, _ = parts
    shape = tuple(scores.shape)
    stride = math.prod(shape[1:]) // MOST_VALUES
    has_positions = len(shape) > 2 and head.class_axis % len(shape) > 1
    if stride < 2 or not has_positions or tuple(targets.shape[:2]) != shape[:2]:
        return parts
    return [
        part[:, :: stride | 1] if part is not None and tuple(part.shape[:2]) == shape[:2] else part
        for part in parts
    ]
