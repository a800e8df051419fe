"""The line with which a run ends: where it is, what it holds, the verdict, and what is left."""

import contextlib
import os
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, replace

from tb_layerstats.core.console import say
from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.exiting import at_exit
from tb_layerstats.storage import files
from tb_layerstats.storage.history import History
from tb_layerstats.storage.read_back import read_back
from tb_layerstats.words import counted, listed, printable

_FEWEST_STEPS, _LEAST_SHARE = 32, 0.2
"""A further call of `fit()` gets a line if it adds so many steps, and such a share of the run."""


@dataclass(frozen=True)
class Ending:
    """How a stretch of training has ended."""

    log_dir: str
    """The directory that the user has named, or where the run has gone since."""
    steps: int
    """Those of this stretch."""
    last_step: int
    is_interrupted: bool
    is_written: bool
    """False if the directory was left to the run that it held."""
    is_postponed: bool
    """The back end has chosen the moment of the report, and has passed over earlier stretches."""
    failures: tuple[str, ...]
    """The parts of observing that have failed."""

    @property
    def is_slight(self) -> bool:
        """Whether it is one of many short stretches, which do not each deserve a line."""
        is_short = self.steps < max(_FEWEST_STEPS, _LEAST_SHARE * self.last_step)
        return is_short and not (self.is_interrupted or self.is_postponed)


def verdict(ending: Ending, history: History, diagnosis: Diagnosis) -> str:
    """Sentences on what was recorded and found."""
    contents = _contents(ending, history) + _lacks(ending, history)
    return f"Recorded {contents}.{_mishaps(ending)} {_judgement(history, diagnosis)}."


def tell(ending: Ending, history: History, diagnosis: Diagnosis) -> None:
    _put_off.pop(_fixed(ending.log_dir), None)
    where = nearest(ending.log_dir)
    if not (ending.is_written and history.records):
        why = "it could not be written" if ending.steps else "no training step was seen"
        text = f"Nothing was recorded in {where}, as {why}.{_mishaps(ending)}"
    else:
        text = f"Recorded {_contents(ending, history)} in {where}{_lacks(ending, history)}."
        text += f"{_mishaps(ending)} {_judgement(history, diagnosis)}"
        command = ["tb-layerstats", "check", *["--hints"] * bool(diagnosis.hints), where]
        has_more = diagnosis.findings or diagnosis.not_checked or diagnosis.hints
        text += f". See: {_quoted(command)}" if has_more else "."
    say(printable(f"tb_layerstats: {text}"), sys.stderr)


def is_first(ending: Ending) -> bool:
    """Whether this stretch is the first of its run to end in this process. Ask only once."""
    has_ended = (log_dir := _fixed(ending.log_dir)) in _ended
    _ended.add(log_dir)
    return not has_ended or ending.steps == ending.last_step or not ending.is_written


def tell_at_exit(ending: Ending, folder: str) -> None:
    """Unless a later stretch of the run gets a line first. `folder` has the event files."""
    log_dir = _fixed(ending.log_dir)
    _put_off[log_dir] = os.getpid(), replace(ending, log_dir=log_dir), _fixed(folder)


_ended: set[str] = set()
_put_off: dict[str, tuple[int, Ending, str]] = {}


@at_exit
def _tell_the_rest() -> None:
    for process, ending, folder in list(_put_off.values()):
        with contextlib.suppress(Exception):  # The program may have removed its logs.
            if process == os.getpid() and (history := read_back(folder)).records:
                tell(ending, history, Diagnosis(history))


def _contents(ending: Ending, history: History) -> str:
    steps = counted(ending.last_step, "step") if ending.last_step else "no training step"
    if ending.last_step and not ending.steps:
        steps = f"no training step after step {ending.last_step:,},"
    layers = counted(len(history.layers), "layer")
    return f"{steps} and {counted(len(history.records), 'measurement')} of {layers}"


def _lacks(ending: Ending, history: History) -> str:
    trace, recorded = history.trace, history.statistics
    has = {
        "gradients": "grad_norm" in recorded or "grad_nonfinite" in recorded,
        "loss": "logs/loss" in recorded or trace.has("loss").any(),
        "activations": "activation_std" in recorded or "activation_nonfinite" in recorded,
    }
    absent = [f"no {name}" for name, is_there in has.items() if not is_there]
    return f", but {' and '.join(absent)}" if absent and ending.steps else ""


def _mishaps(ending: Ending) -> str:
    failed = f" Failed, as warned above: {listed(ending.failures, 3)}." * bool(ending.failures)
    return " Training was interrupted." * ending.is_interrupted + failed


def _judgement(history: History, diagnosis: Diagnosis) -> str:
    counts = Counter(finding.severity for finding in diagnosis.findings)
    found = " and ".join(counted(counts[severity], severity) for severity in sorted(counts))
    rules, unchecked = len(diagnosis.answers), len(diagnosis.not_checked)
    text = f"Found {found}" if found else "No findings"
    if history.flaw:
        text = f"The log {history.flaw.value}. {text} in what could be read"
    if unchecked:
        text += f"; {unchecked} of {rules} rules could not be checked"
    else:
        text += f"; all {rules} rules were checked"
    return text + (f"; {counted(len(diagnosis.hints), 'hint')}" if diagnosis.hints else "")


def _fixed(path: str) -> str:
    return path if files.is_remote(path) else os.path.abspath(path)


def nearest(path: str) -> str:
    """A path below the working directory is given from there, and never looks like an option."""
    if files.is_remote(path):
        return path
    with contextlib.suppress(OSError):  # The working directory may be gone.
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def _quoted(command: list[str]) -> str:
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
