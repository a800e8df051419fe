"""The moments at which a process's runs have to be finished, other than Python's own exit."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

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


def before_child_ends(action: Action) -> None:
    """A child of `multiprocessing` may leave by `os._exit`, which skips `atexit`.

    A `Pool` goes further, and ends its idle workers by SIGTERM when its block is left.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and multiprocessing.parent_process()):
        return
    from multiprocessing.util import Finalize

    has_begun = False

    def finish() -> None:
        nonlocal has_begun
        has_begun = True
        action()

    def on_termination(number: int, frame: FrameType | None) -> None:
        if has_begun:  # The worker is already on its way out.
            return
        try:
            if not _is_in_pool_task(frame):
                finish()
                flush_streams()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    Finalize(None, finish, exitpriority=100)
    is_main = threading.current_thread() is threading.main_thread()
    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if is_main and is_default and _is_in_pool_task(sys._getframe()):
        signal.signal(signal.SIGTERM, on_termination)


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
