"""Notes the lines at which the user's own code calls layers, while a probe first runs it."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType

from tb_layerstats.backends.keras.model import intercept
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.sources.notes import NOTES
from tb_layerstats.backends.keras.sources.stack import caller
from tb_layerstats.task.sources import Site


@contextlib.contextmanager
def noting_calls() -> Iterator[None]:
    """Enter it after the other listeners, which may leave a call out."""
    with intercept.layer_calls(_note), intercept.stateless_calls(_note):
        yield


def _note(call: intercept.Call) -> Nest:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals is vars(intercept):
        frame = frame.f_back
    with contextlib.suppress(Exception):  # At worst a finding has no line.
        NOTES.add(call.owner, Site.CALLED, caller(frame, call.owner, call.name))
    del frame  # It holds the tensors of the pass.
    return call.proceed()
