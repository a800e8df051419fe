"""Keeps the exact values of single examples out of the summaries that are stored."""

import decimal
import math
from collections.abc import Mapping, Sequence

FEWEST = 5
"""A value that fewer examples have is never stored exactly."""
RARE = "rare "
"""With a number after it, this stands for the name of a label that too few examples have."""
_WHITE = 255.0
"""The brightest pixel counts as a round number."""
_LIMITS = (-1.001, 1.001, 1.01 / _WHITE, _WHITE)
"""Rounding crosses none of these, so that probabilities and pixels can still be recognised."""


def rounded(value: float, *limits: float) -> float:
    """The nearest number of two digits that lies on the same side of every limit."""
    if abs(value - _WHITE) <= _WHITE / 100:
        return _WHITE
    ways = decimal.ROUND_HALF_EVEN, decimal.ROUND_FLOOR, decimal.ROUND_CEILING
    near = [float(decimal.Context(2, way).create_decimal(value)) for way in ways]
    return min(near, key=lambda x: sum((x > end) != (value > end) for end in (*limits, *_LIMITS)))


def rounded_moments(mean: float, std: float) -> tuple[float, float]:
    """Keeps three digits of the deviation, and the mean to the same decimal place."""
    if not 0 < std < math.inf:
        return rounded(mean), std
    places = 2 - math.floor(math.log10(std))
    return round(mean, places), round(std, places)


def label_names(counts: Sequence[Mapping[str, float]]) -> dict[str, str]:
    """The name under which each label is stored, given its examples in each stream."""
    most = {label: max(c.get(label, 0) for c in counts) for each in counts for label in each}
    rare = sorted((label for label in most if round(most[label]) < FEWEST), key=most.__getitem__)
    aliases = {label: f"{RARE}{place}" for place, label in enumerate(rare, 1)}
    return {label: aliases.get(label, label) for label in most}
