"""Finds the line of the user's own code that is running, names it, and reads its text again."""

import functools
import inspect
import linecache
import os
import sys
import tokenize
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from tb_layerstats.libraries import is_library

_TRAINING_LOOPS = frozenset(("train", "fit", "learn", "run"))
"""What a library does inside a function of such a name is not the doing of the line that called."""
_MEASURING = "tb_layerstats.core."
_GENERATED = "__autograph_generated_file"
_named: dict[str, str] = {}
"""The paths of the files and cells that this process has named, by their names."""


class Line(NamedTuple):
    path: str
    """The absolute path of its file, or Python's name for a notebook's cell."""
    number: int
    checksum: int
    """Of its text, or 0 if that is unknown."""


def user_line(*, until: FrameType | None = None, making: object = None) -> Line | None:
    """The innermost line of the user's that has led to this call.

    It is None where that would mislead: in code that has no file, inside a library's training
    loop, and inside a measurement, which the user's latest call has only happened to set off.

    Args:
        until: Only frames within this one count.
        making: An object that is being initialized. The `__init__` of its own classes is passed
            over, so the line is the one that makes it.
    """
    own = set() if making is None else set(_initializers(making.__class__.__mro__))
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not until:
        code = frame.f_code
        if is_in_library(frame):
            is_measuring = frame.f_globals.get("__name__", "").startswith(_MEASURING)
            if is_measuring or code.co_name in _TRAINING_LOOPS:
                return None
        elif code in own:
            own.remove(code)
        else:
            return line_at(code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def line_of(frame: FrameType) -> Line | None:
    """The line that this very frame is at, if that is the user's."""
    return None if is_in_library(frame) else line_at(frame.f_code.co_filename, frame.f_lineno)


def definition_of(function: object) -> Line | None:
    """The first line of a function or method, if it is the user's."""
    function = inspect.unwrap(function) if callable(function) else None
    code, module = getattr(function, "__code__", None), getattr(function, "__module__", None)
    if code is None or is_library(code.co_filename, module or ""):
        return None
    return line_at(code.co_filename, code.co_firstlineno)


def name_of(path: str, folder: str) -> str:
    """Names a file relative to `folder`, and never gives away where either of them lies."""
    name = _cell_name(path) or _relative(path, folder)
    _named[name] = path
    return name


def text_of(source: str, checksum: int, folders: Iterable[str | os.PathLike[str]] = ()) -> str:
    """The text of a line such as "train.py:13", if a file at hand still has it in that place."""
    name, _, number = source.rpartition(":")
    if not (checksum and number.isdecimal()):
        return ""
    paths = [os.path.join(folder, name) for folder in (os.curdir, *folders)]
    for path in filter(None, (_named.get(name), *paths)):
        for text in read(path)[int(number) - 1 : int(number)]:
            if _checksum(text) == checksum:
                return text.strip()
    return ""


def is_in_library(frame: FrameType) -> bool:
    """Code that is made from a string, as a dataclass's is, goes by the module that holds it."""
    path, space = frame.f_code.co_filename, frame.f_globals
    if path.startswith("<") and not path.startswith("<frozen"):
        path = space.get("__file__") or path
    return is_library(path, space.get("__name__") or "")


@functools.lru_cache(maxsize=256)
def _initializers(kinds: tuple[type, ...]) -> list[CodeType]:
    found = [vars(kind)["__init__"] for kind in kinds if "__init__" in vars(kind)]
    functions = (*found, *map(inspect.unwrap, found))
    return [each.__code__ for each in functions if hasattr(each, "__code__")]


def line_at(filename: str, number: int | None) -> Line | None:
    """It is None if the file cannot be read, or is one that AutoGraph has generated."""
    is_relative = not (os.path.isabs(filename) or _cell_name(filename))
    path = os.path.abspath(filename) if is_relative else filename
    changed, checksums = _first_sight(path)
    if not (number and checksums):
        return None
    # After an edit, nothing tells whether the old code is running or the new.
    is_known = number <= len(checksums) and _changed(path) == changed
    return Line(os.path.normpath(path), number, checksums[number - 1] if is_known else 0)


@functools.cache
def _first_sight(path: str) -> tuple[float, list[int]]:
    lines = [] if os.path.basename(path).startswith(_GENERATED) else read(path)
    return _changed(path), [_checksum(text) for text in lines]


def _changed(path: str) -> float:
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0


def read(path: str) -> list[str]:
    if _cell_name(path):
        return linecache.getlines(path)
    if not os.path.isfile(path):
        return []
    try:
        with tokenize.open(path) as file:
            return file.readlines()
    except (OSError, SyntaxError, ValueError):
        return []


def _checksum(text: str) -> int:
    """It has 16 bits, which tell a line from another and are too few to recover its text."""
    return zlib.crc32(text.strip().encode(errors="replace")) % 0xFFFF + 1


def _cell_name(filename: str) -> str:
    """What IPython calls the cell in a traceback, such as "In[3]"."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    compiler = getattr(get_shell and get_shell(), "compile", None)
    describe = getattr(compiler, "format_code_name", None)
    label = describe and describe(filename)
    return label[1] if label else ""


def _relative(path: str, folder: str) -> str:
    if not Path(path).is_relative_to(folder):
        path, folder = os.path.realpath(path), os.path.realpath(folder)
    shared = next((p for p in Path(path).parents if Path(folder).is_relative_to(p)), None)
    home = Path(os.path.expanduser("~"))
    is_far = shared is None or shared == shared.parent or shared in home.parents
    # A way that leads through the root or over the home folder would spell out an absolute path.
    if is_far and not (shared == Path(folder) and not Path(path).is_relative_to(home)):
        return f".../{os.path.basename(path)}"
    return Path(os.path.relpath(path, folder)).as_posix()
