"""Follows a tutorial or a guide as its reader would, in the working directory."""

import contextlib
import io
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

from tb_layerstats import cli, lines

DOCS = Path(__file__).parent.absolute()
SCRIPT = Path("train.py")


def blocks(page):
    """The language and the text of each block of code."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def follow(page):
    """Saves its program, applies its changes and runs its commands.

    Returns what the page shows and what was printed, for each command whose output it shows.
    """
    outputs = []
    for language, text in blocks(page):
        if language == "python":
            SCRIPT.write_text(text, encoding="utf-8")
        elif language == "diff":
            SCRIPT.write_text(_patched(SCRIPT.read_text("utf-8"), text), encoding="utf-8")
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                printed = run(command)
                outputs += [(shown, printed)] * bool(shown)
    return outputs


def run(command):
    """Runs it in this process, and returns all that it printed."""
    program, *arguments = shlex.split(command)
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        if program == "python":
            lines._first_sight.cache_clear()  # A new process would not know that it was edited.
            with mock.patch("sys.argv", arguments):
                runpy.run_path(str(Path(arguments[0]).absolute()))
        else:
            assert program == "tb-layerstats", command
            cli.main(arguments)
    return output.getvalue()


def _patched(program, diff):
    rows = diff.splitlines(keepends=True)
    before, after = ("".join(line[2:] for line in rows if line[0] != sign) for sign in "+-")
    assert program.count(before) == 1, before
    return program.replace(before, after)
