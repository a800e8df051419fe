"""Checks on arguments, with messages that give the value received and the cure."""

import math
import numbers
import os


def wrong(name: str, value: object, expected: str) -> str:
    return f"{name} must be {expected}. Received: {name}={value!r}"


def whole_number(name: str, value: object, least: int = 1, also: str = "") -> int:
    cure = wrong(name, value, f"a whole number of at least {least}{also}")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(cure)
    if int(value) < least:
        raise ValueError(cure)
    return int(value)


def number_above(name: str, value: object, bound: float = 0) -> float:
    cure = wrong(name, value, f"a finite number above {bound}")
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(cure)
    if not bound < float(value) < math.inf:
        raise ValueError(cure)
    return float(value)


def directory(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str):
        raise TypeError(wrong(name, value, 'a path, such as "runs/a"'))
    if os.path.isfile(path):
        raise ValueError(f"{name} must be a directory, but {path} is a file. Choose another path.")
    return path
