"""A temporary folder in which the processes of one command tell of their runs.

Every change is one exclusive creation or one appended line, so no process waits for another.

Only the rank that writes claims a run's number, so ranks need no message to agree.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

UNWATCHED = ""
"""Stands for the directory of a loop that cannot be watched, once `--steps` has stopped it."""


class Entry(NamedTuple):
    """The state of one process's run."""

    pid: int
    directory: str
    is_chief: bool
    is_adopted: bool
    state: str
    working_directory: str = ""
    is_in_kernel: bool = False
    """If so, what it prints goes into a notebook, and not to the command's terminal."""


class Ledger:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def note(self, entry: Entry) -> None:
        self._create_folder()
        with open(self._path("runs"), "ab", buffering=0) as file:
            file.write(json.dumps(entry).encode() + b"\n")

    def entries(self) -> list[Entry]:
        """The latest of each run, in the order in which they began."""
        lines = self._read("runs").split("\n")[:-1]
        entries = (Entry(*json.loads(line)) for line in lines)
        return list({(entry.pid, entry.directory): entry for entry in entries}.values())

    def note_framework(self, name: str) -> None:
        self._create(f"framework-{name}", name)

    def frameworks(self) -> list[str]:
        return self._read_all("framework-")

    def note_obstacle(self, reason: str) -> None:
        """Only the first is kept."""
        self._create("obstacle", reason)

    def obstacle(self) -> str:
        return self._read("obstacle")

    def pythons(self) -> dict[str, str]:
        """Each interpreter that has started, and why it could not find the package, if so."""
        return self._problems("python-")

    def failures(self) -> dict[str, str]:
        """Those that have imported a framework and then failed to import the package."""
        return self._problems("failed-")

    def _problems(self, prefix: str) -> dict[str, str]:
        notes = self._read_all(prefix)
        return {python: problem for python, _, problem in (n.partition("\n") for n in notes)}

    def claim_number(self, least: int = 1) -> int:
        """A number that no other run has. A worker that torchrun restarted gets its own back."""
        attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        job = agent_folder() or os.environ.get("TORCHELASTIC_RUN_ID")
        worker = json.dumps([job, os.environ.get("RANK")])
        for number in itertools.count(least):
            is_free = self._create(f"number-{number}", worker)
            is_own = is_free or (attempt and self._read(f"number-{number}") == worker)
            if is_own and self._create(f"number-{number}-attempt-{attempt}", ""):
                break
        return number

    def agree_on_name(self, proposal: str) -> str:
        """Returns the first that any process has proposed."""
        self._create_folder()
        with contextlib.suppress(FileExistsError):  # A link comes into being with its text.
            os.symlink(proposal, self._path("name"))
        return os.readlink(self._path("name"))

    @contextlib.contextmanager
    def supervised(self) -> Iterator[None]:
        """`run` holds this lock, which the system releases even if that is killed."""
        import fcntl  # Windows has none, and `auto` needs none.

        with open(self._path("supervisor"), "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def wait_for_supervisor(self) -> None:
        with self.supervised():
            pass

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _create_folder(self) -> None:
        """It is missing on another machine, and for a process that outlives the command."""
        os.makedirs(self._folder, mode=0o700, exist_ok=True)

    def _create(self, name: str, text: str) -> bool:
        self._create_folder()
        try:
            with open(self._path(name), "x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            return False
        return True

    def _read(self, name: str) -> str:
        try:
            with open(self._path(name), encoding="utf-8") as file:
                return file.read()
        except FileNotFoundError:
            return ""

    def _read_all(self, prefix: str) -> list[str]:
        names = sorted(os.listdir(self._folder)) if os.path.isdir(self._folder) else []
        return [self._read(name) for name in names if name.startswith(prefix)]


def agent_folder() -> str:
    """The folder that torchrun keeps for its workers across their restarts, if it started us."""
    folder, attempt, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    return folder if attempt and os.path.isdir(folder) else ""
