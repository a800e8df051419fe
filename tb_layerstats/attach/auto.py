"""`auto`: what `tb-layerstats run` does, from within a program or a notebook."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
from typing import Any

from tb_layerstats.arguments import directory
from tb_layerstats.attach import pickling
from tb_layerstats.attach.command import Command, clear_variables, fixed, new_name
from tb_layerstats.attach.imports import ImportHook
from tb_layerstats.attach.ledger import Ledger, agent_folder
from tb_layerstats.attach.process import ProcessSession
from tb_layerstats.exiting import at_exit

_DEFAULT = "runs"


def auto(log_dir: str | os.PathLike[str] = _DEFAULT, **keywords: Any) -> "Watching":
    """Records every model that is trained from here on, by Keras's `fit()` or in PyTorch.

    ```python
    ls.auto("runs")
    ```

    Args:
        log_dir: The folder in which each model gets a run of its own.
        **keywords: Those of `Recorder`, for every run.

    Returns:
        An object that stops the recording by `close()` or by `with`. Otherwise it lasts until the
        process exits. In a notebook, a run is finished and reported at the end of each cell.
    """
    path = fixed(directory("log_dir", log_dir))
    if keywords:  # This imports NumPy, before which a program may still want to set its variables.
        from tb_layerstats.core.options import check_recorder_keywords

        check_recorder_keywords(keywords)
    if Watching.latest and Watching.latest.log_dir != path:
        Watching.latest.close()
    if not Watching.latest:
        Watching.latest = Watching(path, is_chosen=os.fspath(log_dir) != _DEFAULT)
    Watching.latest._configure(keywords)
    return Watching.latest


class Watching:
    """What `auto` returns."""

    latest: "Watching | None" = None

    def __init__(self, log_dir: str, is_chosen: bool) -> None:
        self.log_dir, self._process = log_dir, os.getpid()
        self._undo = contextlib.ExitStack()
        inherited = ProcessSession.of_command()
        self._is_guest = inherited is not None
        """The process is watched already, by `run` or by a parent's `auto`, and stays so."""
        self._session = inherited or ProcessSession(self._new_command())
        self._folder = log_dir if is_chosen else self._session.command.log_dir
        hook = ImportHook(self._session.attach)
        hook.install()
        self._undo.callback(hook.remove)
        at_exit(self.close)

    def close(self) -> None:
        """Finishes the runs and prints their findings. Later training is not recorded."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Watching":
        return self

    def __exit__(self, *exception: Any) -> None:
        if Watching.latest is not self:
            return
        Watching.latest = None
        atexit.unregister(self.close)
        with self._undo:
            if self._is_guest:
                self._session.become_idle()
                self._session.configure(self._session.command.log_dir, None)
            else:
                self._session.close(*exception)
                clear_variables()

    def __repr__(self) -> str:
        """A notebook shows it, if `auto()` ends a cell."""
        if Watching.latest is not self:
            return "tb_layerstats has stopped recording."
        return f"tb_layerstats records each model that is trained from here on, in {self._folder}."

    def _configure(self, keywords: dict[str, Any]) -> None:
        self._session.configure(self._folder, keywords)
        if not self._is_guest:
            command = self._session.command._replace(keywords=pickling.pack(keywords))
            os.environ.update(command.variables())

    def _new_command(self) -> Command:
        name = new_name(sys.argv[:1])
        if agent := agent_folder():  # Every rank and every restart calls `auto` for itself.
            folder = os.path.join(agent, "tb-layerstats")
            with contextlib.suppress(OSError):
                return Command(folder, self.log_dir, Ledger(folder).agree_on_name(name))
        folder = tempfile.mkdtemp(prefix="tb-layerstats-")
        self._undo.callback(self._remove, folder)
        return Command(folder, self.log_dir, name)

    def _remove(self, folder: str) -> None:
        if os.getpid() == self._process:
            shutil.rmtree(folder, ignore_errors=True)
