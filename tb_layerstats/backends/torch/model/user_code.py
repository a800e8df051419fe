"""Reads what the user's functions would do, without calling them."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from tb_layerstats.backends.torch.model.copying import contents_of
from tb_layerstats.backends.user_code import is_users, names_used, nested

_COMPUTING = (
    *("torch.nn.utils.", "torch.nn.modules.", "torch.ao.", "torchao.", "accelerate.", "peft."),
    *("transformers.", "diffusers.", "torch_geometric."),
)
"""The hooks of these packages are part of a model's computation."""
_RETURN_NOTHING = frozenset(
    ("append", "appendleft", "extend", "update", "put", "print", "setattr", "__setitem__")
)


def is_part_of_model(hook: object) -> bool:
    return f"{getattr(_function_of(hook), '__module__', '')}.".startswith(_COMPUTING)


def only_looks(hook: object) -> bool:
    """Whether a forward hook plainly neither replaces nor overwrites the tensors that it gets."""
    function = _function_of(hook)
    if not isinstance(function, types.FunctionType):
        return False
    helpers = users_functions(named_by([function]))
    writes = any(_may_write(each.__code__) for each in (function, *helpers))
    return not writes and _returns_nothing_new(function.__code__)


def named_by(functions: Iterable[object], kinds: Iterable[type] = ()) -> list[object]:
    """The global and enclosed objects that these functions name, or the user's that they call.

    The methods of `kinds` count too, from `forward` and `__call__` on.
    """
    names = {"forward", "__call__"}
    spaces: list[Mapping[str, object]] = [
        vars(base) for kind in kinds for base in kind.__mro__ if is_users(base)
    ]
    found: dict[int, object] = {}
    waiting = [_function_of(each) for each in functions]
    while True:
        waiting += [space[name] for space in spaces for name in names & space.keys()]
        if not (new := {id(each): each for each in waiting if id(each) not in found}):
            return list(found.values())
        found |= new
        waiting = []
        for each in new.values():
            if isinstance(each, types.FunctionType):
                waiting += contents_of(each.__closure__)
                if is_users(each):
                    names |= names_used(each.__code__)
                    waiting += globals_of(each)
            elif isinstance(each, types.MethodType | types.BuiltinMethodType):
                waiting += [each.__self__, getattr(each, "__func__", None)]
            elif isinstance(each, functools.partial):
                waiting += [each.func, *each.args, *each.keywords.values()]
            elif isinstance(each, staticmethod | classmethod | property):
                waiting.append(each.fget if isinstance(each, property) else each.__func__)
            elif isinstance(each, type | types.ModuleType):
                spaces += [vars(each)] * is_users(each)
            elif is_users(type(each)) or isinstance(each, types.SimpleNamespace):
                spaces += [getattr(each, "__dict__", {}), vars(type(each))]


def users_functions(objects: Iterable[object]) -> list[types.FunctionType]:
    return [each for each in objects if isinstance(each, types.FunctionType) and is_users(each)]


def names_in(objects: Iterable[object]) -> set[str]:
    """The attributes and global variables that the user's functions among these mention."""
    return {name for each in users_functions(objects) for name in names_used(each.__code__)}


def globals_of(function: types.FunctionType) -> list[object]:
    space = function.__globals__
    return [space[name] for name in _global_names(function.__code__) & space.keys()]


def _function_of(hook: Any) -> object:
    while isinstance(hook, functools.partial | types.MethodType):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    return inspect.unwrap(hook if inspect.isroutine(hook) else type(hook).__call__)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    steps = (step for each in nested(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


@functools.lru_cache(maxsize=1024)
def _returns_nothing_new(code: types.CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    assigned = {name for step in steps if "STORE_FAST" in step.opname for name in _variables(step)}
    last_argument = set(code.co_varnames[: code.co_argcount][-1:]) - assigned
    only_collects = code.co_name == "<lambda>" and _RETURN_NOTHING.intersection(code.co_names)
    for before, step in itertools.pairwise(steps):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        if step.opname == "RETURN_VALUE" and not (
            (before.opname == "LOAD_CONST" and before.argval is None)
            or (before.opname.startswith("LOAD_FAST") and before.argval in last_argument)
            or (before.opname.startswith("CALL") and only_collects)
        ):
            return False
        if step.opname == "RETURN_VALUE" and step.is_jump_target:  # Another value arrives here too.
            return False
    return True


@functools.lru_cache(maxsize=1024)
def _may_write(code: types.CodeType) -> bool:
    """Looks for `x.mul_()`, `inplace=`, `x.data = y`, `x[i] = y` and `x *= y`, for a local `x`."""
    in_place = {name for name in names_used(code) if name.endswith("_") and name[0] != "_"}
    keywords = {name for each in code.co_consts if isinstance(each, tuple) for name in each}
    if in_place - {"requires_grad_"} or keywords & {"inplace", "out"}:
        return True
    # Each entry says whether that value on the interpreter's stack may be one of the tensors.
    stack: list[bool] = []
    for step in dis.get_instructions(code):
        name, below = step.opname, [False] * 4 + stack
        is_augmented = name.startswith("INPLACE") or (name == "BINARY_OP" and "=" in step.argrepr)
        if (
            ((is_augmented or name == "STORE_SUBSCR") and below[-2])
            or (name == "STORE_SLICE" and below[-3])
            or (name == "STORE_ATTR" and step.argval == "data")
        ):
            return True
        if name.startswith("LOAD_FAST"):
            stack += [each != "self" for each in _variables(step)]
        elif name in ("COPY", "DUP_TOP_TWO"):
            stack += [below[-step.argval]] if name == "COPY" else below[-2:]
        elif (change := dis.stack_effect(step.opcode, step.arg, jump=False)) > 0:
            stack += [False] * change
        elif change:
            del stack[change:]
    return False


def _variables(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
