"""`tb-layerstats run`: starts a program so that it is watched, and says what came of it."""

import argparse
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tb_layerstats.arguments import directory
from tb_layerstats.attach.command import Command, fixed, new_name
from tb_layerstats.attach.ledger import UNWATCHED, Entry, Ledger
from tb_layerstats.attach.session import AT_LAST_STEP
from tb_layerstats.cli import processes, terminal
from tb_layerstats.cli.signals import Relay
from tb_layerstats.storage import files
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.words import counted, listed

BEYOND_FEW_STEPS = (
    "So few steps cannot show what comes later, such as overfitting, a late divergence or a fault "
    "in validation. Leave out --steps to watch the whole run."
)
_POLL_SECONDS = 0.05
_EXAMPLE = "tb-layerstats run -- python train.py"


@dataclass
class Outcome:
    status: int | None
    """The program's, which is negative for a signal. It is None if `--steps` ended it."""
    was_signalled: bool
    """It died of a signal that we got too."""
    entries: list[Entry]

    @property
    def directories(self) -> list[str]:
        return list(dict.fromkeys(entry.directory for entry in self.entries if entry.is_chief))

    @property
    def working_directories(self) -> list[Path]:
        """Where the files that findings name are."""
        return list(dict.fromkeys(Path(entry.working_directory) for entry in self.entries))

    def histories(self) -> Iterator[History]:
        """Those of this command alone. It raises if none has a record."""
        found = False
        for path in self.directories:
            for folder in path, files.join(path, "train"):  # The second is Keras's.
                if files.kind(folder) and (history := load_folder(folder)).records:
                    history.run, found = _shown(folder), True
                    history.note_gaps()
                    yield history
        if not found:
            raise ValueError(
                "No step was recorded, so there is nothing to check. The program's output above "
                "says why, if it failed or we gave a warning."
            )


def tell(message: str) -> None:
    """These lines stand among those from inside the program, so they begin as those do."""
    terminal.tell(message, "tb_layerstats")


def _shown(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--logdir DIR] [--name NAME] [--steps N] -- COMMAND..."
    add = parser.add_argument
    add("--logdir", metavar="DIR", default="runs", help="the folder of the runs (default: runs)")
    add("--name", help="the run's name, to resume it (default: a new one)")
    steps = "end the program after N steps, without letting it save, and check them"
    add("--steps", metavar="N", type=int, help=steps)
    command = "such as: python train.py, or torchrun --nproc-per-node 2 train.py"
    add("command", metavar="COMMAND", nargs=argparse.REMAINDER, help=command)
    parser.epilog = (
        "Exit status: the command's. With --steps, 0 with no findings, 1 with findings, and 2 if "
        "the program failed or trained nothing."
    )


def execute(args: argparse.Namespace) -> Outcome:
    arguments = args.command[1:] if args.command[:1] == ["--"] else args.command
    _check_arguments(arguments, args.name, args.steps)
    log_dir = fixed(directory("--logdir", args.logdir))
    name = new_name(arguments) if args.name is None else args.name
    _check_writable(files.join(log_dir, name))
    with tempfile.TemporaryDirectory(prefix="tb-layerstats-", ignore_cleanup_errors=True) as folder:
        ledger = Ledger(folder)
        outcome = _supervise(arguments, Command(folder, log_dir, name, args.steps), ledger)
        _tell_outcome(outcome, ledger, args.steps)
    return outcome


def _check_arguments(arguments: list[str], name: str | None, steps: int | None) -> None:
    if os.name != "posix":
        raise ValueError("run needs Linux or macOS. Call tb_layerstats.auto() in the program.")
    if not arguments:
        raise ValueError(f"Give the command that trains, as in: {_EXAMPLE}")
    if steps is not None and steps < 1:
        raise ValueError(f"--steps must be at least 1. Received: --steps {steps}")
    if name is not None and not (
        name.isprintable() and {"", ".", ".."}.isdisjoint(name.split("/"))
    ):
        raise ValueError(
            "--name must name a folder inside --logdir, such as baseline or sweep/a. Choose the "
            f"place with --logdir. Received: --name {name!r}"
        )


def _check_writable(path: str) -> None:
    """It creates nothing, since the command may train nothing."""
    if files.is_remote(path):
        files.locate(path)  # This raises if the driver is missing.
        return
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise ValueError(
            f"The run cannot be written to {path}, as {nearest} is not a folder that you can write "
            "to. Choose another --logdir or --name."
        )


def _supervise(arguments: list[str], command: Command, ledger: Ledger) -> Outcome:
    variables = os.environ | command.variables()
    if command.steps:
        variables["PYTHONUNBUFFERED"] = "1"  # A process that is killed flushes nothing.
    with ledger.supervised(), Relay(arguments) as relay:
        program = _start(arguments, variables)
        relay.connect(program)
        last_step, is_ended = processes.LastStep(), False
        while not is_ended:
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(_POLL_SECONDS)
            relay.pass_on()
            entries = ledger.entries() if command.steps else []
            is_ended = last_step.is_reached(entries)
            if program.returncode is not None and not is_ended:
                # A script may have left its training in the background.
                if program.returncode or relay.received or not processes.still_training(entries):
                    break
                time.sleep(_POLL_SECONDS)
        status = program.poll()
        if command.steps:
            processes.end_all(program.pid if status is None else None, command.ledger)
            program.wait()
    was_signalled = status is not None and -status in relay.received
    entries = ledger.entries()
    is_ended = (is_ended or processes.have_all_stopped(entries)) and not was_signalled
    runs = [entry for entry in entries if entry.directory != UNWATCHED]
    return Outcome(None if is_ended else status, was_signalled, runs)


def _start(arguments: list[str], variables: dict[str, str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(arguments, env=variables, close_fds=False)
    except OSError as error:
        first = arguments[0]
        cure = "Check its spelling, and that its environment is active."
        if os.path.isfile(first):
            interpreter = "python" if first.endswith(".py") else "sh"
            cure = f"Name its interpreter: tb-layerstats run -- {interpreter} {shlex.quote(first)}"
        elif "=" in first.split(" ")[0]:
            cure = f"Set variables before the command: {shlex.quote(first)} {_EXAMPLE}"
        elif " " in first:
            cure = f"Leave out the quotes around the command, as in: {_EXAMPLE}"
        raise ValueError(f"{first} could not be started: {error.strerror}. {cure}") from None


def _tell_outcome(outcome: Outcome, ledger: Ledger, steps: int | None) -> None:
    if outcome.status is None:
        terminal.answer("")  # A progress bar may have left its line open, on either stream.
        if not (sys.stdout.isatty() and sys.stderr.isatty()):
            print(file=sys.stderr)
    if not outcome.entries:
        tell(_why_nothing(ledger, has_failed=bool(outcome.status)))
    elif adopted := [_shown(entry.directory) for entry in outcome.entries if entry.is_adopted]:
        tell(f"The program watches a model itself, so those logs are in {listed(adopted, 5)}.")
    elif not steps and any(entry.is_in_kernel for entry in outcome.entries):
        runs = listed(map(_shown, outcome.directories), 5)
        tell(f"Recorded {runs}. `tb-layerstats check` gives the findings of a run.")
    if not steps or not (outcome.entries or outcome.status is None):
        return
    if outcome.entries and (obstacle := ledger.obstacle()):
        tell(f"Not all training was recorded: {obstacle}")
    if outcome.status is None:
        has_reached = any(entry.state == AT_LAST_STEP for entry in outcome.entries)
        when = f"after {counted(steps, 'step')}" if has_reached else "in that loop"
        tell(
            f"Ended the program {when}, without letting it save or go on. Files that it had "
            "written before remain."
        )
    elif outcome.status:
        how = "exit status" if outcome.status > 0 else "signal"
        tell(f"The program failed before step {steps:,}, with {how} {abs(outcome.status)}.")
    else:
        tell(f"The program ended by itself, without being stopped at step {steps:,}.")
    if outcome.entries and not outcome.directories:
        tell("The job's first rank is on another machine, and its logs are checked there.")


def _why_nothing(ledger: Ledger, has_failed: bool) -> str:
    pythons, frameworks = ledger.pythons(), ledger.frameworks()
    all_lack_it = not frameworks and all(pythons.values())
    for python, problem in (ledger.failures() or (pythons if all_lack_it else {})).items():
        return (
            f"Nothing was recorded, as {python} cannot import tb_layerstats ({problem}). Install "
            f"it for that Python, which has to be 3.10 or later: {shlex.quote(python)} -m pip "
            "install tb-layerstats-slim"
        )
    if obstacle := ledger.obstacle():
        return f"Nothing was recorded: {obstacle}"
    if has_failed and pythons:
        return "Nothing was trained before the command failed, so nothing was recorded."
    if frameworks:
        return (
            "Nothing was trained, so nothing was recorded. The command imported "
            f"{' and '.join(frameworks)}, but updated no PyTorch module and called no fit() of "
            "Keras 3. Check that its arguments make it train. A loop of your own needs "
            "tb_layerstats.Recorder in TensorFlow, and for other Keras models fit()."
        )
    cause = "imported neither PyTorch nor Keras" if pythons else "started no Python that we reached"
    return (
        f"Nothing was trained, so nothing was recorded: the command {cause}. A Python is not "
        "reached if it runs with -I, -E or -S, in a container or on another machine, or if a "
        "script replaces PYTHONPATH. Leave those flags out, extend the variable "
        "(PYTHONPATH=$PYTHONPATH:src), or call tb_layerstats.auto() in the program."
    )
