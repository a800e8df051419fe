"""How the command speaks: its answer on stdout, and all else on stderr."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator

from tb_layerstats.words import printable

Advance = Callable[[float], None]
"""Is called with the share of the work that is done, from 0 to 1."""


@contextlib.contextmanager
def progress_line(verb: str, at_once: bool = False) -> Iterator[Advance]:
    """Shows a percentage once the work has lasted. A terminal updates it in place."""
    interval, end = (0.3, "\r") if sys.stderr.isatty() else (5.0, "\n")
    last = time.monotonic() - at_once * interval

    def show(share: float) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= interval:
            last = now
            print(f"{verb}: {share:.0%}", end=end, file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if sys.stderr.isatty():
            print(" " * 16, end="\r", file=sys.stderr, flush=True)


def answer(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough, and Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(message: str, speaker: str = "tb-layerstats") -> None:
    lines = "\n".join(printable(line) for line in message.split("\n"))
    print(f"{speaker}: {lines}", file=sys.stderr)


@contextlib.contextmanager
def warnings_told() -> Iterator[None]:
    """Prints warnings as plain lines, without Python's file names and source."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", message="tb_layerstats: ")
        warnings.showwarning = lambda message, *_, **__: tell(
            f"warning: {str(message).removeprefix('tb_layerstats: ')}"
        )
        yield
