"""Tells apart the passes of an evaluation, by where the program is when it calls the loss.

Nothing else marks where a pass over the training set ends and one over the validation set begins.
They are made from different lines, or from different rounds of a loop around the loop of batches.
"""

import dis
import functools
import sys
from collections.abc import Container, Iterator
from types import CodeType, FrameType

from tb_layerstats.lines import Line, line_at, line_of

Loop = tuple[CodeType, int]
"""A `for` loop, by its code and the offset of its first instruction."""


def present_loops() -> set[Loop]:
    return {(frame.f_code, start) for frame in frames() for start, _ in _loops_around(frame)}


def present_pass(of_training: Container[Loop]) -> tuple:
    """It is the same for all batches of one pass, and begins with the innermost call.

    The loops `of_training` are passed over.
    """
    stack = list(frames())
    loops = [
        (frame, name)
        for frame in stack
        for start, name in _loops_around(frame)
        if (frame.f_code, start) not in of_training
    ]
    rounds = [id(frame.f_locals.get(name)) for frame, name in loops[1:]]
    return *((frame.f_code, frame.f_lasti) for frame in stack), tuple(rounds)


def are_rounds(one: tuple, other: tuple) -> bool:
    """Whether two passes are made by the same code."""
    return one[:-1] == other[:-1]


def feeding_loop() -> Line | None:
    """The line of the innermost `for` around the present call, if the call reads its variable."""
    frame = next(frames(), None)
    if frame is None or line_of(frame) is None or not (loops := _loops_around(frame)):
        return None
    code, (start, variable) = frame.f_code, loops[0]
    numbers = {at: n for first, end, n in code.co_lines() for at in range(first, end, 2)}
    read = (
        name
        for each in dis.get_instructions(code)
        if each.opname.startswith("LOAD_") and numbers[each.offset] == frame.f_lineno
        for name in (each.argval if type(each.argval) is tuple else [each.argval])
    )
    return line_at(code.co_filename, numbers[start]) if variable in read else None


def frames() -> Iterator[FrameType]:
    """The program's own frames, from the innermost out."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("tb_layerstats", "torch"):
            yield frame
        frame = frame.f_back


def _loops_around(frame: FrameType) -> list[tuple[int, str]]:
    """Each loop's start and first variable, from the innermost out."""
    loops = _loops_in(frame.f_code)
    return [(start, name) for start, end, name in reversed(loops) if start < frame.f_lasti < end]


@functools.lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[tuple[int, int, str]]:
    loops: list[tuple[int, int, str]] = []
    head = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "FOR_ITER":
            head = instruction
        elif head and instruction.opname.startswith("STORE_"):
            names = instruction.argval  # Newer Pythons store two variables at once.
            loops.append((head.offset, head.argval, names[0] if type(names) is tuple else names))
            head = None
    return loops
