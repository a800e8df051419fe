"""Prints for the user while a program trains. No state of a stream may cost the run anything."""

import contextlib
import sys
from typing import TextIO


def say(text: str, stream: TextIO | None) -> None:
    """Characters that the stream cannot encode are escaped, and a closed stream gets nothing."""
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError, ValueError), _without_progress_bars(stream):
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _without_progress_bars(stream: TextIO) -> contextlib.AbstractContextManager[object]:
    """The bars of tqdm leave their line open, so they are cleared, and drawn again below."""
    if bars := getattr(sys.modules.get("tqdm.std"), "tqdm", None):
        return bars.external_write_mode(stream, nolock=True)
    return contextlib.nullcontext()
