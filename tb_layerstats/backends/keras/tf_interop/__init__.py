"""TensorFlow's own variables, data and seeds, which a program may use on any engine.

Unlike the modules inside it, this one can be imported where TensorFlow is not installed.
"""

import functools
import importlib
import operator
import sys
from types import ModuleType


@functools.cache
def has_tensorflow() -> bool:
    """Whether it can be imported, whatever Keras runs on."""
    try:
        importlib.import_module("tensorflow")
    except ImportError:
        return False
    return True


def tensorflow() -> ModuleType:
    """For code that has met one of TensorFlow's values, so that it is loaded already."""
    return sys.modules["tensorflow"]


def is_tensorflows(value: object, *classes: str) -> bool:
    """`isinstance` for classes such as "data.Dataset", which does not import TensorFlow."""
    tf = sys.modules.get("tensorflow")
    return bool(tf) and any(isinstance(value, operator.attrgetter(name)(tf)) for name in classes)
