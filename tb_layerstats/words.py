"""Pieces of the messages that users read."""

import re
from collections.abc import Iterable

_NUMBER = re.compile(
    r"((?:(?<==)-)?(?:(?<!\d)(?<!\d\.)\d+\.\d+(?!\.?\d)|\d+)(?:e[-+]?\d+)?)", re.IGNORECASE
)
"""A decimal such as 0.01 or 3e-4, or else a whole number, as in "run10" and "v1.2.10"."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Iterable[str], most: int = 20) -> str:
    """Joins the distinct names with commas, and only counts those after the first `most`."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def labelled(name: str, kind: str) -> str:
    """A layer as messages call it: "7 (Softmax)". `kind` is empty where the class is not known.

    A name that ends in its kind, such as "hidden/relu", stands alone.
    """
    return f"{name} ({kind})" if name and kind not in ("", name.rpartition("/")[2]) else name


def by_name(name: str) -> tuple[list[str | float], str]:
    """A key that orders the numbers inside names by their size, as the dashboard does."""
    pieces = enumerate(_NUMBER.split(name))
    return [float(each) if i % 2 else each.rstrip("=_ -").casefold() for i, each in pieces], name


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
