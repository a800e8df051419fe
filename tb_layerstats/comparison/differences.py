"""Says where one run parts from another, the cause before its effects."""

from collections import Counter

import numpy as np

from tb_layerstats.comparison import drift, set_up
from tb_layerstats.comparison.pair import Clue, Difference, Pair, Rank, Value
from tb_layerstats.stats import catalog

MOST, _MOST_OF_A_STATISTIC = 10, 3
_CUT = Rank.BROKEN, "grad_norm"
_LABELS = {
    "class": "Class",
    "activation": "Activation function",
    "parameters": "Parameters",
    "trainable": "Trainable",
    "optimizer": "Optimizer",
    "batch_size": "Batch size",
    "loss": "Loss",
}


def differences(pair: Pair) -> list[Difference]:
    """Returns the most telling ones, and none for runs that differ only as two seeds do."""
    with np.errstate(all="ignore"):
        clues = [*set_up.clues(pair), *drift.clues(pair)]

    def seen_at(clue: Clue) -> int:
        """Rounds up to a measurement, or what the trace shows would always seem the cause."""
        return int(np.searchsorted(pair.steps, clue.difference.step))

    def place(clue: Clue) -> tuple[int, Rank, float]:
        when, rank = seen_at(clue), clue.rank
        # Bad data moves every layer. If only one has changed, the loss has followed that one.
        if rank == Rank.DATA and len(changed.get(when, ())) == 1:
            rank = Rank.LOSS
        return when, rank, clue.order

    changed: dict[int, set[str]] = {}
    for clue in clues:
        if clue.rank == Rank.WEIGHTS or (clue.rank, clue.difference.statistic) == _CUT:
            changed.setdefault(seen_at(clue), set()).add(clue.difference.layer)
    found: dict[tuple[str, str], Difference] = {}
    counts: Counter[str] = Counter()
    for difference, _, _ in sorted(clues, key=place):
        key = difference.layer, difference.statistic
        if key not in found and counts[difference.statistic] < _MOST_OF_A_STATISTIC:
            found[key] = difference
            counts[difference.statistic] += 1
    return list(found.values())[:MOST]


def in_words(difference: Difference) -> tuple[str, str, str]:
    """Returns the label of what differs, the base's value and the other's."""
    described = catalog.describe(difference.statistic)
    label = _LABELS.get(difference.statistic, described.label)

    def text(value: Value) -> str:
        if value is None:
            return "NaN or Inf" if difference.statistic == "loss" else "none"
        if isinstance(value, str):
            return value
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, int) or described.unit == "count":
            return f"{value:,.0f}"
        return f"{value:.0%}" if described.unit == "%" else f"{value:.3g}"

    return label, text(difference.base), text(difference.other)
