"""Pieces of the messages that users read."""

from collections.abc import Iterable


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


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
