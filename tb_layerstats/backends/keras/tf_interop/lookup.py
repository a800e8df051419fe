"""Finds out whether TensorFlow is there, and whether a value is one of its own."""

import functools
import importlib
import operator
import sys


@functools.cache
def has_tensorflow() -> bool:
    """Whether it can be imported, whatever Keras runs on."""
    try:
        importlib.import_module("tensorflow")
    except ImportError:
        return False
    return True


def is_tensorflows(value: object, *classes: str) -> bool:
    """`isinstance` for classes such as "data.Dataset", which does not import TensorFlow."""
    tf = sys.modules.get("tensorflow")
    return bool(tf) and any(isinstance(value, operator.attrgetter(name)(tf)) for name in classes)
