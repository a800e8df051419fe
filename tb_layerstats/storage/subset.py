"""The runs, layers and statistics that `read` or `export` is asked for."""

import dataclasses
import fnmatch
import os
from collections.abc import Callable, Iterator

import numpy as np

from tb_layerstats.selection import Patterns, as_patterns, matches
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import Progress, load_runs
from tb_layerstats.storage.logged import Logged
from tb_layerstats.storage.record import Column, Layout, Record
from tb_layerstats.storage.trace import STATISTICS, Trace
from tb_layerstats.words import listed


class Subset:
    def __init__(
        self,
        runs: Patterns = None,
        layers: Patterns = None,
        statistics: Patterns = None,
        trace: bool = False,
        spelling: str = "{}=",
        earlier: bool = False,
    ) -> None:
        """`spelling` formats an argument's name as the user writes it, for error messages.

        Runs that a newer one has displaced are included with `earlier`, or if `runs` names them.
        """
        self._runs = _Names(spelling.format("runs"), runs, "sweep/*", _is_within)
        self._layers = _Names(spelling.format("layers"), layers, "block1", _is_layer)
        self._statistics = _Names(spelling.format("statistics"), statistics, "grad_*", _is_named)
        self.trace = trace
        self._earlier = earlier or any("earlier-" in pattern for pattern in self._runs.patterns)
        self._rows: dict[tuple[Layout, bytes], Column] = {}

    def load(
        self, logdir: str | os.PathLike[str], progress: Progress | None = None
    ) -> Iterator[History]:
        """Yields one run at a time, without all that was not asked for.

        At the end it raises `ValueError` if a pattern has matched nothing.
        """
        runs = load_runs(
            logdir,
            progress,
            choose=self._choose,
            narrow=self._narrow,
            earlier=self._earlier,
            tells_of_gaps=False,
        )
        for history in runs:
            history.trace = self._narrow_trace(history.trace) if self.trace else Trace()
            history.logs = {} if self.trace else self._narrow_logs(history.logs)
            self._rows.clear()
            yield history
        self._layers.require_matches()
        self._statistics.require_matches()

    def stream(self, logdir: str | os.PathLike[str], progress: Progress) -> Iterator[History]:
        """Works like `load`, but raises for wrong arguments now, before any long work."""
        runs = self.load(logdir, progress)
        ahead = [next(runs)]
        search = self.load(logdir)
        while self._layers.unmatched or self._statistics.unmatched:
            next(search)

        def all_runs() -> Iterator[History]:
            yield ahead.pop()
            yield from runs

        return all_runs()

    def _choose(self, runs: list[str]) -> list[str]:
        chosen = [run for run in runs if self._runs.has(run)]
        self._runs.require_matches()
        return chosen

    def _narrow(self, record: Record) -> Record:
        columns = {}
        for name, column in () if self.trace else record.columns.items():
            if self._layers.patterns:
                rows, places = self._narrow_rows(record.layout, column.rows)
                if self._statistics.has(name) and len(rows):
                    columns[name] = Column(rows, column.values[places])
            elif self._statistics.has(name):
                columns[name] = column
        # The encoded task can be longer than all the values that are left.
        return Record(dataclasses.replace(record.moment, task=""), record.layout, columns)

    def _narrow_rows(self, layout: Layout, rows: np.ndarray) -> Column:
        """The rows that are asked for, and their places among `rows`."""
        key = layout, rows.tobytes()
        if key not in self._rows:
            places = np.flatnonzero([self._layers.has(*layout.tensors[row].key) for row in rows])
            self._rows[key] = Column(rows[places], places)
        return self._rows[key]

    def _narrow_logs(self, logs: Logged) -> Logged:
        named = {name: points for name, points in logs.items() if self._statistics.has(name)}
        return named if logs and self._layers.has("", "") else {}

    def _narrow_trace(self, trace: Trace) -> Trace:
        present = [name for name in STATISTICS if trace.has(name).any()]
        names = [name for name in present if self._statistics.has(name)]
        layers = [name for name in trace.layers if self._layers.has(name, "")]
        # A run without a leap has no norms of layers, but to ask for them is no mistake.
        wants_layers = present and self._statistics.has("grad_norm")
        wants_model = present and self._layers.has("", "")
        return trace.only(names if wants_model else [], layers if wants_layers else [])


class _Names:
    """One argument's patterns. It remembers the names that it has met, to explain a miss."""

    def __init__(
        self, argument: str, value: Patterns, example: str, fits: Callable[..., bool]
    ) -> None:
        self._argument, self._fits = argument, fits
        self.patterns = as_patterns(argument, value, example)
        if value is not None and not self.patterns:
            raise ValueError(f"{argument} has no pattern. Leave it out to get everything.")
        self.unmatched = dict.fromkeys(self.patterns)
        self._met: dict[tuple[str, ...], bool] = {}

    def has(self, *name: str) -> bool:
        if name not in self._met:
            fitting = [pattern for pattern in self.patterns if self._fits(pattern, *name)]
            for pattern in fitting:
                self.unmatched.pop(pattern, None)
            self._met[name] = bool(fitting or not self.patterns)
        return self._met[name]

    def require_matches(self) -> None:
        for pattern in self.unmatched:
            names = listed((repr(name) for name, *_ in self._met), 60)
            cure = f"Choose from {names}." if names else "These runs have none to choose from."
            raise ValueError(f"{self._argument}{pattern!r} matches nothing. {cure}")


def _is_layer(pattern: str, layer: str, tensor: str) -> bool:
    """PyTorch's own names have dots where ours have slashes."""
    return matches(pattern, layer, tensor) or matches(pattern.replace(".", "/"), layer, tensor)


def _is_named(pattern: str, name: str) -> bool:
    return pattern == name or fnmatch.fnmatchcase(name, pattern)


def _is_within(pattern: str, run: str) -> bool:
    """A pattern for a folder also covers the runs below it."""
    parts, pattern = run.split("/"), pattern.rstrip("/")
    return any(_is_named(pattern, "/".join(parts[: depth + 1])) for depth in range(len(parts)))
