"""Series in which NaN stands for an absent value, and numbers as the evidence words them."""

import re

import numpy as np

from tb_layerstats.task.privacy import RARE
from tb_layerstats.task.summary import Values


def known(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def first(values: np.ndarray) -> float:
    """The earliest value that is not absent, or NaN."""
    return float(next(iter(known(values)), np.nan))


def last(values: np.ndarray) -> float:
    return first(values[::-1])


def largest(table: np.ndarray) -> np.ndarray:
    """The largest value of each column, or NaN where it has none."""
    return np.fmax.reduce(table, axis=0, initial=np.nan)


def median(table: np.ndarray) -> np.ndarray:
    """The lower median of each column, or NaN where it has no value."""
    middle = np.maximum((~np.isnan(table)).sum(axis=0) - 1, 0) // 2
    return np.take_along_axis(np.sort(table, axis=0), middle[None], axis=0)[0]


def number(value: float) -> str:
    """Two significant digits, without an exponent where that is easier to read."""
    rounded = float(f"{value:.2g}")
    if 10 <= abs(rounded) < 1e6:
        return f"{rounded:,.0f}"
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{rounded:g}")


def percent(share: float) -> str:
    """Rounds down, so that only all of the units make 100%."""
    return f"{np.floor(100 * share + 1e-4):.0f}%"


def label(name: str) -> str:
    return "the same label" if name.startswith(RARE) else f"the label {name}"


def span(values: Values) -> str:
    """Whole numbers, such as labels, are not rounded."""
    ends = values.low, values.high
    are_whole = all(abs(end) < 1e6 and end % 1 == 0 for end in ends)
    low, high = (f"{int(end):,}" if are_whole else number(end) for end in ends)
    return f"from {low} to {high}"
