"""Which run and which of its series a figure shows."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tb_layerstats.selection import Patterns, as_patterns, matches
from tb_layerstats.stats import catalog
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import load_runs, only_run
from tb_layerstats.storage.record import Tensor
from tb_layerstats.words import listed

Source = str | os.PathLike[str] | History
MAX_LINES = 10
_T = TypeVar("_T")


class Plotted:
    """The tensors of one run that have any of `statistics` and match `layers`.

    Without `layers` they are the kernels and outputs, thinned out to at most `limit`.
    """

    def __init__(
        self, logdir: Source, statistics: Sequence[str], layers: Patterns, limit: int = MAX_LINES
    ) -> None:
        if isinstance(logdir, History):
            self.history = history = logdir
        else:
            self.history = history = only_run(logdir, load_runs(logdir))
            history.warn_of_notices(stacklevel=3)
        self.statistics = [catalog.describe(name, history.own_statistics) for name in statistics]
        found = _select(history, statistics, layers)
        self.tensors = thin(found, limit) if layers is None else found
        self.title = f"{len(self.tensors)} of {len(found)}" if self.tensors != found else None

    def table(self, statistic: str) -> np.ndarray:
        """The values, with a row for each selected tensor and a column for each measurement."""
        return np.array([self.history.get(statistic, *tensor.key) for tensor in self.tensors])

    def labels(self) -> list[str]:
        """Names each tensor by its layer, and adds its own name where that would be unclear."""
        counts = Counter(tensor.layer for tensor in self.tensors)
        return [
            (t.layer or "whole model")
            if counts[t.layer] == 1 and (t.is_main or t.name in ("", "output"))
            else f"{t.layer}/{t.name}"
            for t in self.tensors
        ]


def thin(items: Sequence[_T], limit: int = MAX_LINES) -> list[_T]:
    """Keeps at most `limit` evenly spaced items, among them the first and the last."""
    places = np.linspace(0, len(items) - 1, min(len(items), limit))
    return [items[place] for place in places.round().astype(int)]


def _select(history: History, statistics: Sequence[str], layers: Patterns) -> list[Tensor]:
    found = set()
    for statistic in statistics:
        if not (series := history.series(statistic)):
            notes = "".join(f" {note}" for note in history.notes)
            raise ValueError(
                f"The run has no values of {statistic!r}. It has "
                f"{', '.join(sorted(history.statistics))}.{notes}"
            )
        found |= {tensor for tensor, _ in series}
    tensors = [tensor for tensor in history.tensors if tensor in found]
    if layers is None:
        return [t for t in tensors if t.role != "weight" or t.is_kernel] or tensors
    patterns = as_patterns("layers=", layers)
    chosen = [t for t in tensors if any(matches(pattern, *t.key) for pattern in patterns)]
    if not chosen:
        raise ValueError(
            f"layers={layers!r} matches no layer that has {' or '.join(statistics)}. Those are "
            f"{listed((repr(tensor.layer) for tensor in tensors), 10)}."
        )
    return chosen
