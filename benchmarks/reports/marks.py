"""Judges a finding's line against those that its program marks with `# fault`.

It reads the programs' source, and knows nothing of the product. README.md gives the definitions.
"""

import ast
import functools
import inspect
from pathlib import Path

MARK = "# fault"
VERDICTS = MARKED, USE, ABSENT, WRONG = "the marked one", "one that uses it", "absent", "wrong"
REPACKERS = {"as_tensor", "batches", "conversations", "examples", "loader", "teacher_forced"}
"""These give back the data that they are given, in another container."""


def judge(program, source):
    marked, uses = lines_of(program)
    if not source:
        return ABSENT
    name, _, number = source.rpartition(":")
    line = Path(name).resolve(), int(number)
    return MARKED if line in marked else USE if line in uses else WRONG


@functools.cache
def lines_of(program):
    """The marked lines and those that use them, each as a path and a number."""
    scope = Scope(program, set(), {}, set())
    text, first = inspect.getsourcelines(program)
    numbers = {number for number, line in enumerate(text, first) if MARK in line}
    for statement in scope.statements:
        if numbers & own_lines(statement):
            scope.start_at(statement)
    scope.follow()
    return {(scope.path, number) for number in numbers}, scope.uses


class Scope:
    """A function with all that is defined in it, and the names that hold the faulty value there."""

    def __init__(self, function, names, functions, uses):
        self.path = Path(inspect.getsourcefile(function)).resolve()
        self.names, self.uses = names, uses
        self.functions = function.__globals__ | functions
        self.root = definition(function)
        self.statements = [node for node in ast.walk(self.root) if isinstance(node, ast.stmt)]
        self.makers = set()
        """The functions that return the faulty value."""
        self.switches = []
        """The marked statements, in which an argument that reads `fixed` is the faulty value."""

    def start_at(self, statement):
        self.switches.append(statement)
        governed = statement.body if isinstance(statement, ast.With | ast.If) else []
        for each in (statement, *governed):
            self.uses |= {(self.path, number) for number in own_lines(each)}
        if isinstance(statement, ast.Assign):
            pairs = assigned(statement)
            for target, _ in [pair for pair in pairs if "fixed" in read(pair[1])] or pairs:
                self.names |= bound(target)
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            self.names |= bound(getattr(statement.value.func, "value", None))
        elif isinstance(statement, ast.Return):
            around = [each for each in self.statements if isinstance(each, ast.FunctionDef)]
            self.makers.add([each for each in around if statement in ast.walk(each)][-1].name)

    def follow(self):
        count = None
        while count != (count := len(self.names)):
            for statement in self.statements:
                self.hand_on(statement)
        for statement in self.statements:
            if any(read(part) & (self.names | self.makers) for part in own_parts(statement)):
                self.uses |= {(self.path, number) for number in own_lines(statement)}

    def hand_on(self, statement):
        pairs = assigned(statement) if isinstance(statement, ast.Assign) else []
        if isinstance(statement, ast.For):
            pairs = [(statement.target, statement.iter)]
        for target, value in pairs:
            self.names |= bound(target) if self.holds(value) else set()
        nodes = (node for part in own_parts(statement) for node in ast.walk(part))
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            self.enter(call, statement in self.switches)

    def enter(self, call, is_marked):
        """Follows the value into one of the benchmark's own functions."""
        name = getattr(call.func, "id", None)
        inner = [s for s in self.statements if isinstance(s, ast.FunctionDef) and s.name == name]
        function = inspect.unwrap(self.functions.get(name))
        if not (inner or is_helper(function)):
            return
        given = arguments(call, inner[0] if inner else definition(function))
        names = {
            parameter
            for parameter, value in given
            if self.holds(value) or (is_marked and "fixed" in read(value))
        }
        # A keyword may pass through `**options` on the way to its parameter.
        marked = (k for k in call.keywords if k.arg and is_marked and "fixed" in read(k.value))
        passed = {f"**{each.arg}" for each in marked}
        if any(each.arg is None for each in call.keywords):
            passed |= {name for name in self.names if name.startswith("**")}
        parameters = {each.arg for each in (inner[0] if inner else definition(function)).args.args}
        names |= {name[2:] if name[2:] in parameters else name for name in passed}
        if inner:
            self.names |= names
        elif names:
            defaults = inspect.signature(function).parameters.items()
            functions = {parameter: each.default for parameter, each in defaults}
            functions |= {p: self.functions.get(getattr(value, "id", None)) for p, value in given}
            Scope(function, names, functions, self.uses).follow()

    def holds(self, node):
        """Whether the expression is the faulty value, a part of it, or a container of it."""
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            given = (*node.args, *(each.value for each in node.keywords))
            return name in self.makers or (name in REPACKERS and any(map(self.holds, given)))
        if isinstance(node, ast.Tuple | ast.List):
            return any(map(self.holds, node.elts))
        if isinstance(node, ast.IfExp):
            return self.holds(node.body) or self.holds(node.orelse)
        return bool(bound(node) & self.names)


def is_helper(value):
    return inspect.isfunction(value) and value.__module__.startswith(f"{__package__}.")


@functools.cache
def definition(function):
    tree = ast.parse(Path(inspect.getsourcefile(function)).read_text(encoding="utf-8"))
    return next(node for node in tree.body if getattr(node, "name", "") == function.__name__)


def arguments(call, function):
    """Pairs the function's parameters with the expressions that the call gives them."""
    plain, rest, named = function.args.args, function.args.vararg, function.args.kwarg
    names = [each.arg for each in plain]
    places = names + [rest and rest.arg] * len(call.args)
    keywords = [(k.arg if k.arg in names else named and named.arg, k.value) for k in call.keywords]
    return [pair for pair in (*zip(places, call.args, strict=False), *keywords) if pair[0]]


def assigned(statement):
    """Pairs each target with its value, also in `a, b = x, y`."""
    pairs = []
    for target in statement.targets:
        is_parallel = isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple)
        parts = (
            (target.elts, statement.value.elts) if is_parallel else ([target], [statement.value])
        )
        pairs += zip(*parts, strict=False)
    return pairs


def bound(node):
    """The variables, or attributes of `self`, of which the expression is the whole or a part."""
    if isinstance(node, ast.Tuple):
        return {name for each in node.elts for name in bound(each)}
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
        return {ast.unparse(node)}
    if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        return bound(node.value)
    return {node.id} if isinstance(node, ast.Name) else set()


def read(node):
    loads = (each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Load))
    return {ast.unparse(each) for each in loads if isinstance(each, ast.Name | ast.Attribute)}


def own_parts(statement):
    """Its expressions, without the statements in its body."""
    return [each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt)]


def own_lines(statement):
    body = getattr(statement, "body", None)
    return set(range(statement.lineno, body[0].lineno if body else statement.end_lineno + 1))
