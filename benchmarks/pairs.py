"""Measuring on a noisy machine: the contestants take turns, and only ratios count. Linux only."""

import json
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

TURN = 0.2
"""Seconds. Short enough that all contestants meet the same noise."""


def race(module, *contestants):
    """Runs `python -m module ARGUMENTS` for each, in turns, while all others are suspended.

    Returns what each passed to `finish`, with its own "seconds" since its `start`. Whatever a
    contestant does in between counts, in any thread.
    """
    quiet = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [
        subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], env=quiet, **pipes)
        for arguments in contestants
    ]
    try:
        for process in processes:
            _receive(process)
            process.send_signal(signal.SIGSTOP)
            process.stdin.write(b"\n")
        results = [{"seconds": 0.0} for _ in processes]
        running = list(zip(processes, results, strict=True))
        while running:
            for process, result in list(running):
                began = time.perf_counter()
                process.send_signal(signal.SIGCONT)
                done = select.select([process.stdout], [], [], TURN)[0]
                process.send_signal(signal.SIGSTOP)
                result["seconds"] += time.perf_counter() - began
                if done:
                    result |= _receive(process)
                    running.remove((process, result))
        return results
    finally:
        for process in processes:
            process.kill()
            process.wait()


def start():
    """In a contestant: waits for the race. From here on, only `finish` writes to its pipe."""
    global _pipe, _resident
    _pipe = os.dup(1)
    os.dup2(2, 1)
    os.write(_pipe, b"{}\n")
    sys.stdin.readline()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _resident = megabytes("VmRSS")


def finish(**figures):
    """In a contestant. "peak" is its most resident memory since `start`, and "extra" the rise."""
    peak = megabytes("VmHWM")
    os.write(
        _pipe, json.dumps({"peak": peak, "extra": peak - _resident, **figures}).encode() + b"\n"
    )
    sys.stdin.readline()


def megabytes(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    )


def spread(values, form="{:.1f}"):
    """The median, and the range in brackets."""
    low, middle, high = (form.format(f(values)) for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


def print_ratios(rounds, **units):
    """A line for each figure named, of races between two."""
    for name, unit in units.items():
        one, other = ([result[name] for result in side] for side in zip(*rounds, strict=True))
        ratios = spread([a / b for a, b in zip(one, other, strict=True)], "{:.2f}")
        print(f"  {spread(one)} against {spread(other)} {unit}: {ratios} times", flush=True)


def print_extras(title, results):
    """`results` has each observer's races. All are compared with those of "none"."""
    none, names = results["none"], ("seconds", "peak")
    seconds, peak = (spread([each[name] for each in none]) for name in names)
    print(f"{title}: {seconds} s and {peak} MB with no watcher")
    for observer, own in results.items():
        if own is not none:
            extra = ([a[n] / b[n] - 1 for a, b in zip(own, none, strict=True)] for n in names)
            longer, larger = (spread(each, "{:+.1%}") for each in extra)
            print(f"  {observer}: time {longer}, peak memory {larger}", flush=True)


def _receive(process):
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"{process.args} ended with status {process.wait()}")
    return json.loads(line)
