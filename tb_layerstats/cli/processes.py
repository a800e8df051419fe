"""Ends the processes of a command after `--steps`."""

import contextlib
import os
import time

import psutil

from tb_layerstats.attach.command import LEDGER
from tb_layerstats.attach.ledger import Entry
from tb_layerstats.attach.session import AT_LAST_STEP, TRAINING

_LEAST_PATIENCE_SECONDS = 10.0
_WRITING_SECONDS = 600.0
"""How long the other ranks wait for the first to take its last measurement."""
_EXIT_SECONDS = 10.0


class LastStep:
    """Decides when the processes have come far enough to be ended."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._first: float | None = None
        """When the first run reached its last step."""

    def is_reached(self, entries: list[Entry]) -> bool:
        """Runs that train side by side get as long again as the first one took.

        There has to be a limit, since they may be waiting for that one.
        """
        stopped = [entry for entry in entries if entry.state == AT_LAST_STEP]
        if not stopped:
            return False
        now, going = time.monotonic(), still_training(entries)
        self._first = now if self._first is None else self._first
        is_written = any(entry.is_chief for entry in stopped)
        is_being_written = not is_written and any(entry.is_chief for entry in going)
        least = _WRITING_SECONDS if is_being_written else _LEAST_PATIENCE_SECONDS
        return (is_written and not going) or now - self._first >= max(
            self._first - self._start, least
        )


def have_all_stopped(entries: list[Entry]) -> bool:
    """If so, a launcher that fails has only missed the ranks on another machine."""
    states = {entry.state for entry in entries}
    return AT_LAST_STEP in states and TRAINING not in states


def still_training(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.state == TRAINING and _is_alive(entry.pid)]


def end_all(program: int | None, ledger: str) -> None:
    """All are stopped before any is killed, so that none sees another die and acts on that."""
    stopped: list[psutil.Process] = []
    while found := [each for each in _processes_of(program, ledger) if each not in stopped]:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        stopped += found
    # The kernel wakes a stopped group that loses its parent, so children go first.
    for process in reversed(stopped):
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS  # What runs next may need their GPU's memory.
    while any(_is_alive(each.pid) for each in stopped) and time.monotonic() < deadline:
        time.sleep(0.02)


def _processes_of(program: int | None, ledger: str) -> list[psutil.Process]:
    """Parents come first. One that has lost its parent is known by the variable it inherited."""
    began, found = psutil.Process().create_time(), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_new = process.pid != os.getpid() and process.create_time() >= began
            if process.pid == program or (is_new and process.environ().get(LEDGER) == ledger):
                found += [process, *process.children(recursive=True)]
    return sorted(set(found), key=lambda process: (process.create_time(), process.pid))


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
