"""Reads the training loop from the stack: what it does, and which objects it uses by what names.

That is known before the first call of a model returns, and so before anything else shows which
models train together. It runs none of the program's code.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.user_code import is_users, names_used

_Kind = TypeVar("_Kind")
_Span = tuple[int, int]
"""The offsets of a loop's first and last instructions."""
_ROUNDS = 4
"""How far attributes and functions are followed from the loop's own variables."""
_MOST_OBJECTS = 2048
_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_NAMING = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree])


class _Part(NamedTuple):
    """What a stretch of code mentions."""

    names: frozenset[str]
    strings: frozenset[str]


class TrainingLoop:
    """The innermost loop around the present call that backpropagates, with all that it has called.

    If there is none, it is all the loops and functions on the stack.
    """

    def __init__(self, frames: "Iterable[FrameType] | None" = None) -> None:
        self.names: set[str] = set()
        """Of the variables, attributes and functions that it uses."""
        self.is_loop = False
        self._strings: set[str] = set()
        self._objects: dict[int, tuple[str, Any]] = {}
        self._later: list[tuple[_Part, dict[str, Any], dict[str, Any]]] = []
        for frame in _frames() if frames is None else frames:
            code = frame.f_code
            spans: list[_Span | None] = [*_loops_around(frame)]
            if not spans and code.co_name == "<module>":
                return
            variables = _variables(frame)
            for span in spans or [None]:
                self._take(_part(code, span), variables, frame.f_globals)
                if span:
                    self.is_loop = True
                    self._follow(enters_functions=True)
                    if "backward" in self.names:
                        later = (each for each in _loops_in(code) if each[0] > span[1])
                        self._later = [(_part(code, s), variables, frame.f_globals) for s in later]
                        return
            if code.co_name == "<module>":
                return

    def uses(self, kind: type[_Kind]) -> list[tuple[str, _Kind]]:
        """Its objects of that class, each with the name by which it was first reached."""
        if not self.is_loop:
            self._follow(enters_functions=False)
        return [each for each in self._objects.values() if issubclass(type(each[1]), kind)]

    def later_loops(self) -> Iterator["TrainingLoop"]:
        """Those that follow it in the same function, as far as their variables exist yet."""
        for each in self._later:
            loop = TrainingLoop(frames=())
            loop._take(*each)
            loop._follow(enters_functions=True)
            yield loop

    def _take(self, part: _Part, *scopes: dict[str, Any]) -> None:
        self.names |= part.names
        self._strings |= part.strings
        for name in sorted(part.names):
            if scope := next((each for each in scopes if name in each), None):
                self._add(name, scope[name])

    def _add(self, name: str, value: object) -> None:
        if len(self._objects) < _MOST_OBJECTS and not issubclass(type(value), torch.Tensor | type):
            self._objects.setdefault(id(value), (name, value))

    def _follow(self, enters_functions: bool) -> None:
        for _ in range(_ROUNDS):
            known = len(self._objects), len(self.names)
            for _, value in list(self._objects.values()):
                if type(value) is not FunctionType:
                    for name, member in self._members(value):
                        self._add(name, member)
                elif enters_functions and is_users(value):
                    part = _Part(_all_names(value.__code__), frozenset())
                    self._take(part, _closure(value), value.__globals__)
            if known == (len(self._objects), len(self.names)):
                return

    def _members(self, value: Any) -> Iterator[tuple[str, object]]:
        """A list's entries are left out, as a sweep keeps its models in one."""
        kind = type(value)
        if issubclass(kind, dict):
            yield from _entries(value, self._strings)
        if kind.__module__ == "builtins" and not (kind is ModuleType and is_users(value)):
            return
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        yield from _entries(attributes, self.names)
        if issubclass(kind, nn.Module):
            children = private.own_modules(value)
            yield from _entries(children, self.names | self._strings)
        for base in kind.__mro__:
            methods = _entries(vars(base), self.names - {"forward"})
            yield from (each for each in methods if type(each[1]) is FunctionType)


def innermost_loop() -> tuple[CodeType, _Span] | None:
    loops = ((frame.f_code, span) for frame in _frames() for span in _loops_around(frame))
    return next(loops, None)


def variables_on_stack() -> Iterator[tuple[str, object]]:
    for frame in _frames():
        yield from _variables(frame).items()
        if frame.f_globals.get("__name__") == "__main__":
            yield from list(frame.f_globals.items())


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("tb_layerstats", "torch"):
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the dict that it has shown, and so would keep old models."""
    shown, code = frame.f_locals, frame.f_code
    variables = dict(shown)
    is_unused = sys.getrefcount(shown) == 3  # The program has not kept its `locals()`.
    if type(shown) is dict and code.co_flags & inspect.CO_OPTIMIZED and is_unused:
        for name in itertools.chain(code.co_varnames, code.co_cellvars, code.co_freevars):
            shown.pop(name, None)
    return variables


def _entries(table: Any, names: Iterable[str]) -> list[tuple[str, object]]:
    keys = dict.keys(table) if isinstance(table, dict) else table.keys()
    get = functools.partial(dict.get, table) if isinstance(table, dict) else table.get
    return [(name, get(name)) for name in sorted(keys & names)]


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # It has no value yet.
            continue
    return values


def _all_names(code: CodeType) -> frozenset[str]:
    return names_used(code).union(code.co_freevars)


def _loops_around(frame: FrameType) -> list[_Span]:
    """From the innermost out."""
    return [span for span in _loops_in(frame.f_code) if span[0] <= frame.f_lasti <= span[1]]


@functools.lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[_Span]:
    """A `for` or `while` loop reaches from where a jump back lands to the last such jump."""
    ends = {}
    for each in dis.get_instructions(code):
        if each.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # The handlers of exceptions come last, and jump back without being loops.
        if each.opcode in _JUMPS and each.argval <= each.offset:
            ends[each.argval] = each.offset
    return sorted(ends.items(), key=lambda span: span[1] - span[0])


@functools.lru_cache(maxsize=256)
def _part(code: CodeType, span: _Span | None) -> _Part:
    """Without a `span`, it is all of the code outside its loops."""
    names: set[str] = set()
    strings: set[str] = set()
    spans = [span] if span else _loops_in(code)
    for each in dis.get_instructions(code):
        if any(first <= each.offset <= last for first, last in spans) != bool(span):
            continue
        if each.opcode in _NAMING:  # Newer Pythons load two variables at once.
            names.update(each.argval if type(each.argval) is tuple else [each.argval])
        elif type(each.argval) is CodeType:
            names |= _all_names(each.argval)
        elif type(each.argval) is str:
            strings.add(each.argval)
    return _Part(frozenset(names), frozenset(strings))
