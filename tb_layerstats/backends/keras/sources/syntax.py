"""Reads lines off the program's syntax, where Keras shows nothing. In any doubt there is none."""

import ast
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from tb_layerstats import lines
from tb_layerstats.lines import Line

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.While)


class Scope(NamedTuple):
    """A function of the user's, or the top level of a file."""

    path: str
    node: ast.AST

    def only_call(self, names: Collection[str]) -> Line | None:
        """The line that calls a function of one of these names, if there is just one."""
        return self._only(self._calls(names))

    def place_of(self, names: Collection[str]) -> list[Line | None]:
        """As `only_call`, but the result stands for several calls. Without any, it is empty."""
        return [self.only_call(names) or self.result()] if self._calls(names) else []

    def next_call(self, names: Collection[str], line: Line) -> Line | None:
        later = [each for each in self._calls(names) if each.lineno >= line.number]
        return self._only(sorted(later, key=lambda each: each.lineno)[:1])

    def reads(self, name: str) -> bool:
        return any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(self.node))

    def rate_assigned(self, after: Line | None, before: Line) -> Line | None:
        """The one line between the two that calls `….learning_rate.assign(…)`."""
        first = after.number if after and after.path == self.path else 0
        calls = (each for each in self._calls(["assign"]) if first < each.lineno < before.number)
        return self._only(c for c in calls if ast.unparse(c.func).endswith("learning_rate.assign"))

    def result(self) -> Line | None:
        """The statement that returns the function's result, or its heading if several do."""
        returns = (each for each in _own_nodes(self.node) if isinstance(each, ast.Return))
        return self._only(returns) or self._only([self.node])

    def loss(self) -> Line | None:
        """The statement that computes what `tape.gradient(loss, …)` or `loss.backward()` takes."""
        taken = [each.args[0] for each in self._calls(["gradient"]) if each.args]
        taken += [getattr(each.func, "value", each) for each in self._calls(["backward"])]
        if len(taken) != 1 or not isinstance(loss := taken[0], ast.Name):
            return None
        names = (each for each in _own_nodes(self.node) if isinstance(each, ast.Name))
        return self._only(n for n in names if n.id == loss.id and isinstance(n.ctx, ast.Store))

    def compile_before(self, fit: Line) -> Line | None:
        """The `model.compile(…)` that is sure to have been the last before this `model.fit(…)`."""
        calls = [each for each in self._calls(["fit"]) if _holds(each, fit.number)]
        if len(calls) != 1 or not isinstance(method := calls[0].func, ast.Attribute):
            return None
        model = ast.unparse(method.value)
        for parent, before in reversed(list(_blocks_around(self.node, calls[0]))):
            for statement in reversed(before):
                called = statement.value if isinstance(statement, ast.Expr) else None
                if isinstance(called, ast.Call) and ast.unparse(called.func) == f"{model}.compile":
                    return self._only([statement])
                if _may_recompile(statement, model):
                    return None
            if isinstance(parent, _LOOPS) and _may_recompile(parent, model):
                return None
        return None

    def _calls(self, names: Collection[str]) -> list[ast.Call]:
        calls = (each for each in _own_nodes(self.node) if isinstance(each, ast.Call))
        return [c for c in calls if getattr(c.func, "attr", getattr(c.func, "id", "")) in names]

    def _only(self, nodes: Iterable[ast.AST]) -> Line | None:
        numbers = {getattr(each, "lineno", None) for each in nodes}
        return lines.line_at(self.path, numbers.pop()) if len(numbers) == 1 else None


def scope_around(line: Line | None) -> Scope | None:
    if line is None or (tree := _parsed(line)) is None:
        return None
    around = [node for node in _functions(tree) if _holds(node, line.number)]
    return Scope(line.path, max(around, key=lambda node: node.lineno, default=tree))


def scope_of(function: object) -> Scope | None:
    """It is None for a library's function. A callable object stands for its `__call__`."""
    function = getattr(function, "func", function)  # It may be a `functools.partial`.
    line = lines.definition_of(function) or lines.definition_of(type(function).__call__)
    if line is None or (tree := _parsed(line)) is None:
        return None
    found = [node for node in _functions(tree) if _first_line(node) == line.number]
    return Scope(line.path, found[0]) if len(found) == 1 else None


def _parsed(line: Line) -> ast.Module | None:
    """A line has no checksum if its file has been edited since the program began."""
    return _tree(line.path) if line.checksum else None


@functools.lru_cache(maxsize=16)
def _tree(path: str) -> ast.Module | None:
    try:
        return ast.parse("".join(lines.read(path)))
    except (SyntaxError, ValueError, Warning):
        return None


@functools.lru_cache(maxsize=16)
def _functions(tree: ast.Module) -> list[ast.FunctionDef | ast.Lambda]:
    return [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]


def _first_line(function: ast.FunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in (function, *getattr(function, "decorator_list", ())))


def _holds(node: ast.stmt | ast.expr, number: int) -> bool:
    return node.lineno <= number <= (node.end_lineno or 0)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """All below it, except what lies in another function or class."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield child
            yield from _own_nodes(child)


def _blocks_around(parent: ast.AST, call: ast.Call) -> Iterator[tuple[ast.AST, list[ast.stmt]]]:
    """From the outside in: each statement that holds the call, and what it has run before that."""
    blocks = (getattr(parent, field, None) for field in ("body", "orelse"))
    for block in (each for each in blocks if isinstance(each, list)):
        for index, statement in enumerate(block):
            if _holds(statement, call.lineno):
                yield parent, block[:index]
                yield from _blocks_around(statement, call)


def _may_recompile(statement: ast.AST, model: str) -> bool:
    """Whether it compiles anything, or does more with the model than use its attributes."""
    nodes = list(ast.walk(statement))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    if any(node.attr in ("compile", "optimizer") for node in attributes):
        return True
    owners = {id(node.value) for node in attributes}
    names = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return any(id(node) not in owners and ast.unparse(node) == model for node in names)
