import dataclasses
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import types
import zlib
from pathlib import Path

import pytest

import tb_layerstats as ls
from tb_layerstats import cli
from tb_layerstats.cli import export, terminal
from tb_layerstats.storage import codec, record_pb2
from tests.diagnosis.synthetic import Run, write_events

PROGRAM = Path(sysconfig.get_path("scripts"), "tb-layerstats")
COMMANDS = [["check"], ["report", "-o", "out.html"], ["export", "-o", "out.csv"]]


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def call(capsys):
    return lambda *args: (cli.main([str(arg) for arg in args]), *capsys.readouterr())


def sick(name="b"):
    return Run(["a", name, "out"]).set(name, "output", slice(4, None), dead_fraction=1)


def test_check_is_clean_on_a_healthy_run(call):
    Run().write(Path("logs"))
    status, printed, errors = call("check", "logs")
    assert (status, errors) == (0, "")
    assert printed.startswith("No findings in 1 run (10 measurements).\n\nnot checked:\n")
    assert "diverged, spike: The run has no trace." in printed
    assert call("check", "logs", "--json")[:2] == (0, "[]\n")


def test_check_says_where_since_when_why_and_what_to_try(call):
    Run().write(Path("logs/good/train"))
    sick().write(Path("logs/bad/train"))
    status, out, _ = call("check", "logs")
    assert status == 1
    assert out.startswith("error: dead_units in b (Dense), since step 400 (run bad/train)\n  100%")
    assert "\n  Try: " in out
    assert out.endswith("\n\n1 finding in 2 runs (20 measurements).\n")
    status, out, _ = call("check", "--json", "logs")
    assert (status, json.loads(out)) == (1, [dataclasses.asdict(*ls.diagnose("logs"))])


def test_what_was_not_checked_is_shown_beside_a_finding(call):
    sick().write(Path("logs"))
    gap = "diverged, spike: The run has no trace."
    _, out, _ = call("check", "logs")
    assert out.startswith("error: dead_units") and gap in out
    _, out, err = call("check", "logs", "--json")
    assert [entry["rule"] for entry in json.loads(out)] == ["dead_units"] and gap in err
    _, out, err = call("check", "logs", "--json", "--hints")
    severities = {entry["rule"]: entry["severity"] for entry in json.loads(out)}
    assert (severities["dead_units"], severities["spike"], err) == ("error", "not checked", "")


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: None, "does not exist"),
        (Path.touch, "is a file"),
        (Path.mkdir, "holds no event files"),
        (lambda path: write_events(path, [b"1"], "epoch_loss"), "no Layer Stats records"),
        (lambda path: write_events(path, [b"junk"]), "1 damaged record"),
    ],
)
def test_a_directory_without_records_is_an_error(call, command, prepare, message):
    prepare(Path("logs"))
    status, out, err = call(*command, "logs")
    assert (status, out) == (2, "")
    assert err.startswith("tb-layerstats: error: logs ") and message in err
    assert set(os.listdir()) <= {"logs"}


@pytest.mark.parametrize("command", [["check", "--json"], COMMANDS[2]], ids=["check", "export"])
def test_unreadable_records_are_a_warning_and_the_rest_is_used(call, command):
    newer = record_pb2.Envelope(version=99, record=b"x", checksum=zlib.crc32(b"x"))
    blobs = [codec.encode(record) for record in Run().records()]
    write_events(Path("logs"), [*blobs[:5], b"junk", newer.SerializeToString(), *blobs[5:]])
    status, out, err = call(*command, "logs")
    assert status == 0
    assert "1 damaged record" in err and "1 record in a newer format" in err
    assert out == "[]\n" or ".,900,9,out" in Path("out.csv").read_text()


@pytest.mark.parametrize(("command", "suffix"), [("report", ".html"), ("export", ".csv")])
def test_a_wrong_output_is_refused_before_any_reading(call, command, suffix):
    status, _, err = call(command, "missing", "-o", "out.txt")
    assert status == 2 and f"must end in one of {suffix}" in err
    Path(f"folder{suffix}").mkdir()
    assert "is a directory" in call(command, "missing", "-o", f"folder{suffix}")[2]


def test_the_output_folder_is_made_or_the_failure_named(call):
    Run().write(Path("logs"))
    assert call("export", "logs", "-o", "new/folder/OUT.CSV")[0] == 0
    assert os.listdir("new/folder") == ["OUT.CSV"]
    status, _, err = call("export", "logs", "-o", "new/folder/OUT.CSV/below.csv")
    assert status == 2 and "Could not write new/folder/OUT.CSV/below.csv" in err


def test_an_interrupted_export_leaves_the_old_file(call, monkeypatch):
    def interrupt(histories):
        raise KeyboardInterrupt

    Run().write(Path("logs"))
    Path("out.csv").write_text("old")
    monkeypatch.setattr(export, "table_of", interrupt)
    assert call("export", "logs", "-o", "out.csv")[0] == 130
    assert Path("out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["logs", "out.csv"]


def test_a_bug_does_not_exit_as_findings_do(call, monkeypatch):
    Run().write(Path("logs"))
    monkeypatch.setattr(cli.commands, "Diagnosis", lambda *_: 1 / 0)
    status, _, err = call("check", "logs")
    assert status == 2 and "ZeroDivisionError" in err


def test_long_work_shows_progress(call, monkeypatch):
    Run().write(Path("logs/a"))
    Run().write(Path("logs/b"))
    slow_clock = types.SimpleNamespace(monotonic=itertools.count(step=10).__next__)
    monkeypatch.setattr(terminal, "time", slow_clock)
    assert call("check", "logs")[2].splitlines() == ["Reading: 50%", "Reading: 100%"]
    lines = call("export", "logs", "-o", "out.csv")[2].splitlines()
    assert lines[:-1] == ["Writing: 50%", "Writing: 100%"]


@pytest.mark.parametrize("command", ["check", "report", "export"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert "LOGDIR" in capsys.readouterr().out


def test_the_installed_program_prints_any_name_safely_on_any_terminal():
    sick("層\x1b[2J").write(Path("logs"))
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([PROGRAM, "check", "logs"], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb"dead_units in \u5c64\x1b[2J" in done.stdout


def test_a_closed_pipe_keeps_the_exit_status():
    sick().write(Path("logs"))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([PROGRAM, "check", "logs"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_the_commands_import_neither_a_framework_nor_pyplot():
    Run().write(Path("logs"))
    script = """
import sys
import tb_layerstats.figures
from tb_layerstats.cli import main
assert main(["check", "logs"]) == main(["export", "logs", "-o", "out.h5"]) == 0
assert "matplotlib" not in sys.modules
assert main(["report", "logs", "-o", "out.html"]) == 0
assert not {"tensorflow", "keras", "torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
