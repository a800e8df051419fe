"""Holds the recent steps' gradient norms, and hands over each layer's around a leap."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from tb_layerstats.core.protocols import Network
from tb_layerstats.storage.trace import ABSENT, LayerNorms, joined

BEFORE, AFTER = 48, 32
_SPARE_LEAPS = 16
"""A run may store this many leaps in a row. After that, it may store one byte for each step."""


@dataclass
class _Part:
    steps: np.ndarray
    keys: tuple[int, ...]
    squares: np.ndarray
    is_stored: np.ndarray


class Ring:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._parts: deque[_Part] = deque()
        self._news: list[LayerNorms] = []
        self._until = 0
        """The last step that is wanted."""
        self._debt = 0
        """The bytes that have been stored and not yet earned."""
        self._leap_bytes = 0
        self._has_had_nonfinite = False

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def add(
        self, steps: np.ndarray, keys: tuple[int, ...], squares: np.ndarray, alarms: np.ndarray
    ) -> None:
        while self._parts and self._parts[0].steps[-1] < steps[0] - BEFORE:
            self._parts.popleft()
        self._parts.append(_Part(steps, keys, squares, np.zeros(len(steps), bool)))
        self._debt = max(self._debt - len(steps), 0)
        if steps[0] <= self._until:
            self._store(steps[0], self._until)
        for step, row in zip(steps[alarms].tolist(), squares[alarms], strict=True):
            is_first_nonfinite = not (self._has_had_nonfinite or np.isfinite(row).all())
            self._has_had_nonfinite |= is_first_nonfinite
            can_afford = self._debt <= min(_SPARE_LEAPS * self._leap_bytes, 1 << 20)
            if is_first_nonfinite or (step > self._until and can_afford):
                self._until = step + AFTER
                self._store(step - BEFORE, self._until)

    def take_news(self) -> LayerNorms:
        news, self._news = self._news, []
        return joined(news)

    def _store(self, first: int, last: int) -> None:
        selects = self._network.selection.selects
        layer_of = {w.key: w.layer for w in self._network.weights() if selects(w.layer, w.name)}
        for part in self._parts:
            wanted = (first <= part.steps) & (part.steps <= last) & ~part.is_stored
            part.is_stored |= wanted
            if wanted.any() and (found := _by_layer(part, wanted, layer_of)):
                self._news.append(found)
                self._debt += found.norms.nbytes
                self._leap_bytes = (BEFORE + AFTER) * found.norms[0].nbytes


def _by_layer(part: _Part, wanted: np.ndarray, layer_of: dict[int, str]) -> LayerNorms | None:
    column_of = {key: column for column, key in enumerate(part.keys)}
    columns: dict[str, list[int]] = {}
    for key, layer in layer_of.items():
        if key in column_of:
            columns.setdefault(layer, []).append(column_of[key])
    if not columns:
        return None
    squares = part.squares[wanted][:, [column for each in columns.values() for column in each]]
    starts = np.cumsum([0, *map(len, columns.values())])[:-1]
    had = squares != ABSENT
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.add.reduceat(np.where(had, squares, 0), starts, axis=1))
        norms = np.where(np.logical_or.reduceat(had, starts, axis=1), norms, ABSENT)
        return LayerNorms(part.steps[wanted], tuple(columns), norms.astype(np.float32))
