"""The session of a process that belongs to a command, from the first framework to the exit."""

import atexit
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from tb_layerstats.attach import endings, pickling
from tb_layerstats.attach.command import Command
from tb_layerstats.attach.ledger import UNWATCHED, Entry, Ledger
from tb_layerstats.attach.session import AT_LAST_STEP, Run, Session
from tb_layerstats.exiting import at_exit


class ProcessSession(Session):
    current: "ProcessSession | None" = None

    def __init__(self, command: Command) -> None:
        super().__init__(command.log_dir, steps=command.steps, name=command.name)
        self.command, self._ledger = command, Ledger(command.ledger)
        self._own_keywords: Mapping[str, Any] | None = None
        self._frameworks: set[str] = set()
        self._attachments = contextlib.ExitStack()
        self._noted: set[Run] = set()
        self._last_number = self._unwatched_steps = 0
        self._prepared_process = 0
        """The process in which the last run began. A forked child has to prepare for itself."""
        ProcessSession.current = self
        at_exit(self.close)

    @classmethod
    def of_command(cls) -> "ProcessSession | None":
        """The one that is open, or else one for the command that has started this process."""
        if not cls.current and (command := Command.inherited()):
            cls(command)
        return cls.current

    @property
    def keywords(self) -> dict[str, Any]:
        if self._own_keywords is None:
            self._own_keywords = pickling.unpack(self.command.keywords, self.faults)
        return dict(self._own_keywords)

    def configure(self, log_dir: str, keywords: Mapping[str, Any] | None) -> None:
        """Holds for the runs to come. Without `keywords`, they get the command's."""
        self._log_dir, self._own_keywords = log_dir, keywords

    def attach(self, framework: str) -> None:
        if framework not in self._frameworks:
            self._frameworks.add(framework)
            with self.guard(f"attaching to {framework}", "Its models are not recorded"):
                module = importlib.import_module(f"tb_layerstats.attach.{framework}")
                self._attachments.enter_context(module.attached(self))
            with contextlib.suppress(OSError):  # It only words a message.
                self._ledger.note_framework(framework)

    def cannot_watch(self, reason: str, is_one_step: bool = True) -> None:
        """The command says it at the end, as programs often turn warnings off.

        Such steps count towards `--steps`, unless a run is under way that will reach them itself.
        """
        if not self._unwatched_steps:
            with contextlib.suppress(OSError):
                self._ledger.note_obstacle(reason)
        self._unwatched_steps += 1
        if self.steps is None:
            super().cannot_watch(reason)
        elif (self._unwatched_steps >= self.steps or not is_one_step) and not self.is_training:
            self._stop(Entry(os.getpid(), UNWATCHED, True, False, AT_LAST_STEP))

    def close(self, *exception: Any) -> None:
        """Finishes the runs, and puts everything back."""
        atexit.unregister(self.close)
        with self.guard("closing"):
            self._attachments.__exit__(*(exception or (None, None, None)))
        if ProcessSession.current is self:
            ProcessSession.current = None

    def _add(self, directory: str, is_chief: bool, is_adopted: bool) -> Run:
        if self._prepared_process != os.getpid():
            self.runs.clear()  # Any are the parent's.
            with self.guard("preparing for the end of training"):
                if not self._prepared_process:
                    self._attachments.callback(endings.after_each_cell(self.become_idle))
                    self._attachments.callback(endings.before_sudden_exit(self._close_own))
                endings.before_child_ends(self.close)
            self._prepared_process = os.getpid()
        return super()._add(directory, is_chief, is_adopted)

    def _close_own(self) -> None:
        """A loader's worker has inherited the session, but has nothing to close."""
        if self._prepared_process == os.getpid():
            self.close()

    def _claim_number(self) -> int:
        try:
            self._last_number = self._ledger.claim_number(self._last_number + 1)
        except OSError as error:  # The disk for temporary files may be full.
            self.faults.report("numbering the runs", error, "They go by the process's id")
            self._last_number = max(self._last_number + 1, os.getpid() * 1000)
        return self._last_number

    def _on_change(self, run: Run) -> None:
        if self._prepared_process != os.getpid() or run not in self.runs:
            return
        if self.steps is None and run in self._noted:  # A loop may call fit() a million times.
            return
        self._noted.add(run)
        with self.guard("telling the command of a run"):
            facts = run.directory, run.is_chief, run.is_adopted, run.state
            entry = Entry(os.getpid(), *facts, os.getcwd(), "ipykernel.kernelapp" in sys.modules)
            if run.state == AT_LAST_STEP:
                self._stop(entry)
            self._ledger.note(entry)

    def _stop(self, entry: Entry) -> None:
        """The command ends all its processes at once, as one would react to the end of another."""
        try:
            self.close()
            endings.flush_streams()
            self._ledger.note(entry)
            self._ledger.wait_for_supervisor()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)


def attach_to_command(framework: str) -> None:
    """What `sitecustomize` calls once the program has imported a framework."""
    if session := ProcessSession.of_command():
        session.attach(framework)
