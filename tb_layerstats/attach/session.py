"""What `run` or `auto` asks for in this process, and what a framework's side says in return.

Each framework has a context manager `attached(session)`. It is entered once the program has
imported that framework, also in processes that will never train, so entering it has to be cheap.
It stays entered in a forked child, which may train models of its own. It is left when the process
ends, on `close()`, and from within `Run.reach_last_step`. Leaving it closes its open runs.

    run = session.new_run(is_chief)       or session.adopt(...) for one of the program's own
    run.begin()
    run.reach_last_step()                 only if `session.steps` is set; it does not return
    run.end()

`Session()` serves on its own in tests, with `session.runs` to look at.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from tb_layerstats.faults import Faults

TRAINING, ENDED, AT_LAST_STEP = "training", "ended", "at its last step"


class Run:
    """One model, or several that train together. Saying the same thing twice is harmless."""

    def __init__(
        self, directory: str, is_chief: bool, is_adopted: bool, tell: Callable[["Run"], None]
    ) -> None:
        self.directory = directory
        """Its `log_dir`, which is absolute or remote."""
        self.is_chief, self.is_adopted, self._tell = is_chief, is_adopted, tell
        self.state = "new"
        """Then `TRAINING`, and `ENDED` or `AT_LAST_STEP`."""

    def begin(self) -> None:
        """The model trains. It may begin again after `end`, as with a second `fit()`."""
        self._become(TRAINING)

    def end(self) -> None:
        """Its log is closed."""
        if self.state == TRAINING:
            self._become(ENDED)

    def reach_last_step(self) -> None:
        """Step `Session.steps` has ended, and the log is finished. The process stops here."""
        self._become(AT_LAST_STEP)

    def _become(self, state: str) -> None:
        if state != self.state:
            self.state = state
            self._tell(self)


class Session:
    def __init__(
        self,
        log_dir: str = "runs",
        keywords: Mapping[str, Any] | None = None,
        steps: int | None = None,
        name: str = "run",
    ) -> None:
        self.steps = steps
        """With `--steps N`, how many steps a run takes in this command, also after a resume.
        The command then prints the findings itself, once the program has been ended."""
        self.runs: list[Run] = []
        self._log_dir, self._name, self._keywords = log_dir, name, dict(keywords or {})
        self._faults = Faults()
        self._idle_callbacks: list[Callable[[], object]] = []

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `Recorder`. Read them for each new run, since `auto` may change them."""
        return dict(self._keywords)

    @property
    def faults(self) -> Faults:
        """A forked child gets its own, as it may train too."""
        if self._faults.is_inherited:
            self._faults = Faults()
        return self._faults

    def guard(self, part: str, outcome: str = "It is skipped") -> AbstractContextManager[None]:
        """Turns an exception into one warning."""
        return self.faults.guard(part, outcome)

    @property
    def is_training(self) -> bool:
        return any(run.state == TRAINING for run in reversed(self.runs))

    def cannot_watch(self, reason: str, is_one_step: bool = True) -> None:
        """The program takes a step that is not recorded. `reason` says how, and the cure.

        Unless it `is_one_step`, any number of steps follow unheard, as in a compiled function.
        """
        self.faults.warn(reason)

    def new_run(self, is_chief: bool = True) -> Run:
        """Gives a model a directory that no other model of the command has.

        Every rank of a job calls it, and `is_chief` says whether this is the one that writes.
        """
        number = self._claim_number() if is_chief else 1
        name = self._name if number == 1 else f"{self._name}-run{number}"
        return self._add(os.path.join(self._log_dir, name), is_chief, is_adopted=False)

    def adopt(self, directory: str, is_chief: bool = True) -> Run:
        """Notes a model that the program watches itself, and so is left to it.

        If `steps` is set, give the program's recorder that last step as if it were ours.
        """
        path = directory if "://" in directory else os.path.abspath(directory)
        return self._add(path, is_chief, is_adopted=True)

    @contextlib.contextmanager
    def when_idle(self, callback: Callable[[], object]) -> Iterator[None]:
        """Has `callback` called whenever a notebook's cell has ended.

        The user now expects the log and the findings of whatever trained in that cell, so those
        runs should end. If a later cell trains the same model on, its run begins again.
        """
        self._idle_callbacks.append(callback)
        try:
            yield
        finally:
            self._idle_callbacks.remove(callback)

    def become_idle(self) -> None:
        for callback in list(self._idle_callbacks):
            with self.guard("finishing a run"):
                callback()

    def _add(self, directory: str, is_chief: bool, is_adopted: bool) -> Run:
        self.runs.append(run := Run(directory, is_chief, is_adopted, self._on_change))
        return run

    def _claim_number(self) -> int:
        return 1 + sum(run.is_chief and not run.is_adopted for run in self.runs)

    def _on_change(self, run: Run) -> None:
        """Is called when the run's state has changed."""
