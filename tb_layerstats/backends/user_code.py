"""Tells the user's own code from that of libraries, and reads the names that it uses."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from tb_layerstats.libraries import is_installed


def is_users(value: Any) -> bool:
    """Whether a function, class or module comes from no installed library."""
    if isinstance(value, types.FunctionType):
        path = value.__code__.co_filename
    elif (module := inspect.getmodule(value)) is None or module.__name__ == "__main__":
        return True
    else:
        path = vars(module).get("__file__") or "<frozen>"
    return not is_installed(path)


@functools.lru_cache(maxsize=1024)
def names_used(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in nested(code) for name in each.co_names)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)
