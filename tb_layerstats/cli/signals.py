"""Passes signals on to the program, so that it gets each one once.

The program stays in our process group, which leaves the terminal and job control as they are. So
it gets by itself what is sent to the group (Ctrl-C) or to every process of a job (Slurm). Only what
was sent to us alone has to be passed on. A signal does not say which it is, so a second, idle
process listens too: what reaches that one has also reached the program.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

_NAMES = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGURG"
_DELAY_SECONDS = 0.2
"""How long a signal waits for the listener to report it too."""
_LISTENER = """
import os, signal, sys
numbers = signal.pthread_sigmask(signal.SIG_BLOCK, [])
for number in numbers:
    signal.signal(number, lambda number, _: os.write(1, bytes([number])))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
if program := sys.stdin.read():  # It ends only if our parent got SIGKILL, which is passed on too.
    os.kill(int(program), signal.SIGKILL)
"""


class Relay(contextlib.ExitStack):
    """Catches signals from now until it is closed."""

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__()
        self.received: set[int] = set()
        self._waiting: dict[int, float] = {}
        self._heard: dict[int, float] = {}
        # One that is ignored, as under nohup, has to stay so for the program to inherit that.
        known = (getattr(signal, name) for name in _NAMES)
        numbers = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            # With the program's arguments, it is also among what `pkill -f train.py` reaches.
            self._listener = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _LISTENER, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )
            self.enter_context(self._listener)
            self.callback(self._listener.kill)
            for number in numbers:
                self.callback(signal.signal, number, signal.signal(number, self._on_signal))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def connect(self, program: "subprocess.Popen[bytes]") -> None:
        assert self._listener.stdin and self._listener.stdout
        self._program, self._reports = program, self._listener.stdout
        os.set_blocking(self._reports.fileno(), False)
        with contextlib.suppress(OSError):
            self._listener.stdin.write(str(program.pid).encode())

    def pass_on(self) -> None:
        """Call it several times a second."""
        now = time.monotonic()
        self._heard |= dict.fromkeys(self._reports.read(4096) or b"", now)
        for number, since in list(self._waiting.items()):
            is_heard = self._heard.get(number, -1) >= since - _DELAY_SECONDS
            if is_heard or now - since >= _DELAY_SECONDS:
                del self._waiting[number]
                with contextlib.suppress(OSError):  # The program may have just ended.
                    if not is_heard or os.getpgid(self._program.pid) != os.getpgrp():
                        self._program.send_signal(number)

    def _on_signal(self, number: int, _: object) -> None:
        self.received.add(number)
        self._waiting.setdefault(number, time.monotonic())


def die_of(number: int) -> NoReturn:
    """A shell or a scheduler tells death by a signal from any exit status."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the program's.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)  # A container's first process is immune to its own signals.
