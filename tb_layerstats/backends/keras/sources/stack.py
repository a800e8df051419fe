"""Finds the line of the user's that has made a call itself, and not by way of a library."""

import functools
import inspect
from types import CodeType, FrameType

from tb_layerstats import lines
from tb_layerstats.backends.keras import private
from tb_layerstats.lines import Line

_PASSING_ON = (
    private.AUTOGRAPH_MODULES,
    private.TRACEBACK_MODULE,
    "tb_layerstats.attach.",
    "tb_layerstats.recorder",
    __package__,
)
"""These modules only hand a call on."""


def calling_frame(
    frame: FrameType | None, owner: object, method: str, is_operator: bool = False
) -> FrameType | None:
    """The frame that has called `owner.<method>`, from one inside that call.

    The user's override of a special method is passed over. That of `fit` or `compile` is not, as
    it chooses their arguments.
    """
    own = set(_codes(type(owner).__mro__, method))
    passing = _PASSING_ON + private.OPERATOR_MODULES * is_operator
    while frame is not None:
        if frame.f_code in own and (method.startswith("__") or lines.is_in_library(frame)):
            own.remove(frame.f_code)  # A layer may make or call another of its own class.
        elif not frame.f_globals.get("__name__", "").startswith(passing):
            break
        frame = frame.f_back
    return frame


def caller(
    frame: FrameType | None, owner: object, method: str, is_operator: bool = False
) -> Line | None:
    return line_of(calling_frame(frame, owner, method, is_operator))


def line_of(frame: FrameType | None) -> Line | None:
    """AutoGraph runs a rewritten copy of a function, and keeps a map back to the original."""
    if frame is None or lines.is_in_library(frame):
        return None
    if line := lines.line_of(frame):
        return line
    place = frame.f_code.co_filename, frame.f_lineno
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(private.AUTOGRAPH_MODULES):
            origin = getattr(frame.f_locals.get("converted_f"), "ag_source_map", {}).get(place)
            if origin and not lines.is_library(origin.loc.filename, ""):
                return lines.line_at(origin.loc.filename, origin.loc.lineno)
    return None


@functools.lru_cache(maxsize=256)
def _codes(kinds: tuple[type, ...], method: str) -> list[CodeType]:
    found = (inspect.unwrap(getattr(kind, method)) for kind in kinds if method in vars(kind))
    return [each.__code__ for each in found if hasattr(each, "__code__")]
