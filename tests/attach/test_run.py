"""What `run` does to a command's processes. No framework is loaded here."""

import json
import os
import pty
import re
import signal
import subprocess
import venv
from sys import executable as PYTHON

import psutil
import pytest

from tb_layerstats import cli
from tb_layerstats.attach.ledger import Entry, Ledger
from tb_layerstats.attach.session import AT_LAST_STEP, ENDED, TRAINING
from tb_layerstats.cli import processes
from tests.attach.commands import RUN, finish, search_path, start


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", search_path())
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)

    def run(*arguments):
        status = cli.main(["run", *map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


STATE = """
import sys
modules = sorted(sys.modules)
import json, warnings
try:
    import sitecustomize
    found = sitecustomize.__file__, getattr(sys, "starts", 0)
except ImportError:
    found = None
print(json.dumps([modules, sys.path, sys.argv, repr(warnings.filters), found]))
"""


@pytest.mark.parametrize("has_own", [False, True])
def test_python_starts_as_it_would_have(run, tmp_path, monkeypatch, has_own):
    if has_own:
        own = "import sys; sys.starts = getattr(sys, 'starts', 0) + 1"
        (tmp_path / "sitecustomize.py").write_text(own)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    else:
        monkeypatch.delenv("PYTHONPATH")
    command = PYTHON, "-c", STATE, "--steps", "--", "a b", ""
    plain = json.loads(subprocess.check_output(command))
    watched = json.loads(run("--", *command).stdout)
    assert watched[1:] == plain[1:]
    assert not has_own or watched[-1] == [str(tmp_path / "sitecustomize.py"), 1]
    assert all(
        name.startswith("importlib") or name == "warnings" for name in {*watched[0]} - {*plain[0]}
    )


def test_input_output_and_status_pass_through(tmp_path):
    program = "import sys; print(input().upper()); sys.exit(7)"
    done = finish([*RUN, "--", PYTHON, "-c", program], tmp_path, "text\n")
    assert (done.returncode, done.stdout) == (7, "TEXT\n")
    assert not list(tmp_path.iterdir())


COUNTING = """
import os, signal, sys
watched = [signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(os.getpid(), sys.stdin.isatty(), flush=True)
while True:
    print(signal.Signals(signal.sigwait(watched)).name, flush=True)
"""
WITH_TERMINAL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_each_signal_arrives_once_and_death_by_one_shows(tmp_path):
    keyboard, terminal = pty.openpty()
    command = [PYTHON, "-c", WITH_TERMINAL, *RUN, "--", PYTHON, "-c", COUNTING]
    with start(command, tmp_path, stdin=terminal, start_new_session=True) as process:
        try:
            assert process.stdout.readline().split()[1] == "True"
            for name, send in (
                ("SIGUSR1", lambda: process.send_signal(signal.SIGUSR1)),
                ("SIGINT", lambda: os.write(keyboard, b"\x03")),
                ("SIGUSR1", lambda: os.killpg(process.pid, signal.SIGUSR1)),
            ):
                send()
                assert process.stdout.readline().strip() == name
                process.send_signal(signal.SIGUSR2)  # A second copy would come before this.
                assert process.stdout.readline().strip() == "SIGUSR2"
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM and not process.stdout.read()
        finally:
            process.kill()
            os.close(keyboard), os.close(terminal)


def test_killing_the_command_kills_the_program(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start([*RUN, "--", PYTHON, "-c", COUNTING], tmp_path) as process:
        process.stdout.readline()
        process.kill()
        process.communicate(timeout=60)  # The pipes close only when the program has ended.


def test_runs_never_share_a_name_unless_it_is_given(run, tmp_path):
    program = "import announced, os; os.chdir('/'); announced.begin(); announced.begin()"
    (tmp_path / "job.sh").write_text(f'for i in 1 2; do {PYTHON} -c "{program}" & done; wait')
    for options in [], [], ["--name", "sweep/a"], ["--name", "sweep/a"]:
        assert not run(*options, "--", "sh", "job.sh").stderr
    assert sorted(os.listdir("runs/sweep")) == ["a", "a-run2", "a-run3", "a-run4"]
    names = set(os.listdir("runs")) - {"sweep"}
    assert len(names) == 8
    assert all(re.fullmatch(r"\d{8}-\d{6}-job-\w{6}(-run[234])?", name) for name in names)


def test_a_restarted_worker_gets_its_own_numbers_back(tmp_path, monkeypatch):
    def claims(job, rank, attempt, count):
        for name, value in {"RUN_ID": job, "RESTART_COUNT": attempt}.items():
            monkeypatch.setenv(f"TORCHELASTIC_{name}", str(value))
        monkeypatch.setenv("RANK", str(rank))
        return [Ledger(str(tmp_path)).claim_number() for _ in range(count)]

    assert [claims("a", 0, 0, 1), claims("a", 1, 0, 1), claims("a", 0, 0, 1)] == [[1], [2], [3]]
    assert [claims("a", 1, 1, 1), claims("a", 0, 1, 3)] == [[2], [1, 3, 4]]
    assert [claims("b", 0, 0, 1), claims("b", 0, 1, 1)] == [[5], [5]]


STOPPED = """
import announced, atexit, os, signal, subprocess
def save(*_):
    open("saved", "w").close()
atexit.register(save)
signal.signal(signal.SIGTERM, save)
apart = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True)
print("processes", os.getpid(), apart.pid, orphan.strip())
open("before", "w").close()
try:
    announced.begin().reach_last_step()
finally:
    save()
"""
PARENT = "import subprocess, sys; print('starting'); subprocess.run([sys.executable, 'train.py'])"


def test_steps_end_every_process_without_its_handlers(run, tmp_path):
    (tmp_path / "train.py").write_text(STOPPED)
    (tmp_path / "job.sh").write_text(f'trap "touch saved" EXIT\n{PYTHON} -c "{PARENT}"\ntouch next')
    done = run("--steps", 5, "--name", "a", "--", "sh", "job.sh")
    assert set(os.listdir()) == {"train.py", "job.sh", "before", "runs"}
    first, second, *verdict = done.stdout.splitlines()
    assert first == "starting" and all(is_gone(int(pid)) for pid in second.split()[1:])
    assert "after 5 steps" in done.stderr and "written before remain" in done.stderr
    assert done.returncode == cli.main(["check", "runs"]) and "in 1 run" in "".join(verdict)


@pytest.mark.parametrize(
    "program, status, words",
    [
        ("announced.begin().end()", cli.CLEAN, "ended by itself"),
        ("announced.begin(); 1 / 0", cli.ERROR, "failed before step 5, with exit status 1"),
        ("announced.begin(); os.kill(os.getpid(), 9)", cli.ERROR, "with signal 9"),
        ("pass", cli.ERROR, "imported neither PyTorch nor Keras"),
    ],
)
def test_steps_with_a_program_that_ends_first(run, program, status, words):
    done = run("--steps", 5, "--", PYTHON, "-c", f"import announced, os; {program}")
    assert done.returncode == status and words in done.stderr


@pytest.mark.parametrize(("is_one_step", "taken"), [(True, 4), (False, 0)])
def test_steps_end_a_loop_that_cannot_be_watched(run, is_one_step, taken):
    program = f"""
from tb_layerstats.attach.process import ProcessSession
for step in range(100):
    ProcessSession.of_command().cannot_watch("it is odd.", {is_one_step})
    print("step")
"""
    done = run("--steps", 5, "--", PYTHON, "-c", program)
    assert (done.returncode, done.stdout.count("step")) == (cli.ERROR, taken)
    assert done.stderr.count("it is odd") == 1 and "Ended the program in that" in done.stderr
    assert "tb-layerstats: " not in done.stderr


def test_the_end_waits_for_the_rank_that_writes_and_for_a_while_for_others(monkeypatch):
    now = [0]
    monkeypatch.setattr(processes, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def answers(*states):
        last_step, found = processes.LastStep(), []
        entries = [Entry(os.getpid(), "", chief, False, state) for chief, state in states]
        for _ in range(2):
            found.append(last_step.is_reached(entries))
            now[0] += 100
        return found

    assert answers((True, TRAINING), (False, AT_LAST_STEP)) == [False, False]
    assert answers((True, AT_LAST_STEP), (True, TRAINING)) == [False, True]
    assert answers((True, AT_LAST_STEP), (False, AT_LAST_STEP), (True, ENDED)) == [True, True]
    assert answers((False, AT_LAST_STEP)) == [False, True]


def test_a_python_that_is_out_of_reach_gets_the_cure(run, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    done = run("--", PYTHON, "-I", "-c", "pass")
    assert done.returncode == 0 and "-I, -E or -S" in done.stderr
    venv.create("bare", symlinks=True)
    (tmp_path / "torch.py").write_text("")
    for program in "print('fine')", "import torch; print('fine')":
        done = run("--", "bare/bin/python", "-c", program)
        assert (done.returncode, done.stdout) == (0, "fine\n")
        assert f"{tmp_path}/bare/bin/python -m pip install tb-layerstats-slim" in done.stderr


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--"], "Give the command"),
        (["--", "no-such-program"], "Check its spelling"),
        (["--", "./train.py"], "-- python ./train.py"),
        (["--", "python train.py"], "Leave out the quotes"),
        (["--", "SEED=1", "python"], "Set variables before"),
        (["--steps", "0", "--", "true"], "at least 1"),
        (["--logdir", "train.py/runs", "--", "true"], "Choose another --logdir"),
        *((["--name", name, "--", "true"], "inside --logdir") for name in ("", "/a", "a/../..")),
    ],
)
def test_wrong_arguments_fail_at_once(run, tmp_path, arguments, words):
    (tmp_path / "train.py").touch()
    done = run(*arguments)
    assert done.returncode == cli.ERROR and words in done.stderr
