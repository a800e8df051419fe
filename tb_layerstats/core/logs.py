"""Holds the numbers that training logs, which may still be on a device, and writes them in bulk."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tb_layerstats.core.measurement import numbers_in
from tb_layerstats.core.protocols import Writer
from tb_layerstats.faults import Faults
from tb_layerstats.stats.catalog import LOGS
from tb_layerstats.storage import summaries
from tb_layerstats.storage.logged import POINT, LogBlock, Logged

_MOST_STEPS = 2048
"""The trace has the logs written sooner than this. The limit is for a run without a trace."""


class _StepLogs(NamedTuple):
    epoch: int
    values: dict[str, object]


class LogBuffer:
    def __init__(self, writer: Writer, faults: Faults) -> None:
        self._writer, self._faults = writer, faults
        self._waiting: dict[int, _StepLogs] = {}
        self._written: tuple[int, dict[str, float]] = -1, {}
        """The last step that was written, with its numbers. A block replaces whole steps."""
        self._replaces_from: int | None = None

    def begin(self, step: int, past: Logged) -> None:
        """Training starts after `step`. What has been logged so far belongs to that step."""
        self._waiting = {step: self._waiting.popitem()[1]} if self._waiting else {}
        known = {name: points["value"][points["step"] == step] for name, points in past.items()}
        self._written = step, {name: float(x[0]) for name, x in known.items() if len(x)}
        overlaps = any(points["step"][-1] > step for points in past.values())
        self._replaces_from = step + 1 if overlaps else None

    def add(self, step: int, epoch: int, logs: Mapping[str, object]) -> None:
        if step not in self._waiting:
            if len(self._waiting) >= _MOST_STEPS:
                self.flush()
            self._waiting[step] = _StepLogs(epoch, {})
        self._waiting[step].values.update(logs)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        with self._faults.guard("writing the logged numbers"), np.errstate(over="ignore"):
            if (first := self._replaces_from) is not None:
                self._replaces_from = None
                self._writer.write(first, [summaries.logs(LogBlock(first, {}))])
            if waiting:
                self._write(waiting)

    def _write(self, waiting: dict[int, _StepLogs]) -> None:
        points: dict[str, list[tuple[int, int, float]]] = {}
        events = []
        described: set[str] = set()
        for step, (epoch, values) in waiting.items():
            numbers = {LOGS + name: value for name, value in numbers_in(values).items()}
            scalars = [
                (summaries.further_scalar if name in described else summaries.scalar)(name, value)
                for name, value in numbers.items()
            ]
            events.append((step, scalars))
            described.update(numbers)
            if step == self._written[0]:
                numbers = self._written[1] | numbers
            self._written = step, numbers
            for name, value in numbers.items():
                points.setdefault(name, []).append((step, epoch, value))
        if points:
            block = LogBlock(min(waiting), {name: np.array(x, POINT) for name, x in points.items()})
            self._writer.write_steps([*events, (block.first, [summaries.logs(block)])])
