"""The moments at which a process's runs have to be finished, other than Python's own exit."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

Action = Callable[[], object]


def after_each_cell(action: Action) -> Action:
    """Does nothing outside IPython. Returns the function that undoes it."""
    ipython = sys.modules.get("IPython")
    if not (shell := ipython and ipython.get_ipython()):
        return lambda: None

    def on_cell_end(*_: object) -> None:
        action()

    shell.events.register("post_run_cell", on_cell_end)
    return lambda: shell.events.unregister("post_run_cell", on_cell_end)


def before_sudden_exit(action: Action) -> Action:
    """A forked child leaves by `os._exit`, which skips `atexit`. Returns the function to undo it.

    After a failure, or from another thread such as a watchdog, that call stays as sudden as it is.
    """
    original, thread = os._exit, threading.current_thread()

    def exit_after_action(status: int) -> NoReturn:
        try:
            if status == 0 and threading.current_thread() in (thread, threading.main_thread()):
                action()
        finally:
            original(status)

    def undo() -> None:
        if os._exit is exit_after_action:
            os._exit = original

    # Under this name it can still be pickled, as a child's target.
    exit_after_action.__module__, exit_after_action.__qualname__ = "os", "_exit"
    os._exit = exit_after_action
    return undo


def before_child_ends(action: Action) -> None:
    """A child of `multiprocessing` ends, or a `Pool` ends its idle workers by SIGTERM."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.parent_process()):
        return
    from multiprocessing.util import Finalize

    is_finishing = is_terminated = False

    def finish() -> None:
        nonlocal is_finishing
        is_finishing = True
        try:
            action()
            flush_streams()
        finally:
            is_finishing = False
            if is_terminated:
                _terminate()

    def on_termination(_: int, frame: FrameType | None) -> None:
        nonlocal is_terminated
        is_terminated = True
        if _is_in_pool_task(frame):
            _terminate()
        elif not is_finishing:
            finish()

    Finalize(None, finish, exitpriority=100)
    is_main = threading.current_thread() is threading.main_thread()
    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if is_main and is_default and _is_in_pool_task(sys._getframe()):
        signal.signal(signal.SIGTERM, on_termination)


def _terminate() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def _is_in_pool_task(frame: FrameType | None) -> bool:
    """Whether a pool's worker is calling anything but its queues."""
    callee = ""
    for each, _ in traceback.walk_stack(frame) if frame else ():
        module = each.f_globals.get("__name__", "")
        if (module, each.f_code.co_name) == ("multiprocessing.pool", "worker"):
            return callee not in ("", "multiprocessing.queues", "multiprocessing.util")
        callee = module or "a task"
    return False


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        with contextlib.suppress(Exception):  # It may be closed, or None.
            stream.flush()  # type: ignore[union-attr]
