"""Keeps observing from adding to a program's warnings, or repeating them."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator

_state = threading.local()


class _MatchesWhileSilent(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_state, "depth", 0) > 0


class _SilencedWarning(Warning, metaclass=_MatchesWhileSilent):
    """As the category of a filter, it matches every warning of a silent thread, and no other."""


_FILTER = "ignore", re.compile("(?!tb_layerstats: )"), _SilencedWarning, None, 0


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """For running the user's model or loss, whose warnings training gives too. Ours get through.

    `catch_warnings` would silence other threads too, and have warnings repeated that show once.
    """
    filters = warnings.filters
    assert isinstance(filters, list)
    filters.insert(0, _FILTER)
    _state.depth = getattr(_state, "depth", 0) + 1
    try:
        yield
    finally:
        _state.depth -= 1
        with contextlib.suppress(ValueError):  # The user's code may have reset the filters.
            filters.remove(_FILTER)
