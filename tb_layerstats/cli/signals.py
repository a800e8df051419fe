"""Passes signals on to the program, so that it gets each one once.

The program stays in our process group, which leaves the terminal and job control as they are. So
it gets by itself what is sent to the group (Ctrl-C) or to every process of a job (Slurm). Only what
was sent to us alone has to be passed on. A signal does not say which it is, so a second, idle
process listens too: what reaches that one has also reached the program.
"""

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

_NAMES = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGURG"
_DELAY_SECONDS = 0.2
"""How far apart a scheduler's signals to us and to the listener may be."""
_ANSWER_SECONDS = 5.0
_LISTENER = """
import os, signal
numbers = signal.pthread_sigmask(signal.SIG_BLOCK, [])
for number in numbers:
    signal.signal(number, lambda *_: None)
os.set_blocking(1, False)
signal.set_wakeup_fd(1, warn_on_full_buffer=False)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
program = int(os.read(0, 10))
while os.read(0, 1):
    os.write(1, bytes(1))
os.kill(program, signal.SIGKILL)
"""
"""It writes each signal's number, and a zero whenever it is asked whether that is all. Its input
ends only if we get SIGKILL, which is thus passed on too."""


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
        self._program = program
        self._send(b"%10d" % program.pid)

    def pass_on(self) -> None:
        """Call it several times a second."""
        self._listen(0)
        for number, since in list(self._waiting.items()):
            if time.monotonic() - since < _DELAY_SECONDS:
                continue
            del self._waiting[number]
            self._send(b"?")  # On a busy machine the listener may not have run yet.
            while (report := self._listen(_ANSWER_SECONDS)) and 0 not in report:
                pass
            is_heard = self._heard.get(number, -math.inf) >= since - _DELAY_SECONDS
            with contextlib.suppress(OSError):  # The program may have just ended.
                if not is_heard or os.getpgid(self._program.pid) != os.getpgrp():
                    self._program.send_signal(number)

    def _send(self, message: bytes) -> None:
        assert self._listener.stdin
        with contextlib.suppress(OSError):  # Without a listener, every signal is passed on.
            self._listener.stdin.write(message)

    def _listen(self, seconds: float) -> bytes:
        reports = self._listener.stdout
        assert reports
        report = reports.read(4096) if select.select([reports], [], [], seconds)[0] else b""
        self._heard |= dict.fromkeys(report, time.monotonic())
        return report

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
