"""Logs that have lost something, as every reader tells of them."""

import dataclasses
import os
import threading
from unittest import mock

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.cli import main
from tb_layerstats.core import last_line
from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.faults import Faults
from tb_layerstats.plugin import folders
from tb_layerstats.storage import event_writer, files, summaries
from tb_layerstats.storage.damage import Flaw
from tb_layerstats.storage.event_file import frame
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.storage.read_back import read_back
from tb_layerstats.storage.trace import Block
from tests.plugin.logs import dense_names, make_record, make_rows
from tests.plugin.server import LOADERS, eventually, tensorboard

DAMAGED, CUT = "is damaged", "is cut short"
UNFINISHED = "is cut short, or is still being written"


def write(folder, stretches=(range(0, 120, 10),), nan=None):
    """Each stretch has a writer of its own. Returns the files."""
    rows = make_rows(110, nan=nan)
    for steps in stretches:
        writer = event_writer.EventWriter(str(folder), Faults())
        for step in steps:
            blocks = [Block(step - 9, rows[step - 10 : step])] * bool(step)
            record = summaries.record(make_record(step, dense_names(2)))
            writer.write(step, [*map(summaries.trace, blocks), record])
    return sorted(folder.glob("events*")) if not files.is_remote(str(folder)) else []


def starts(path):
    """Where each frame begins."""
    data, found = path.read_bytes(), [0]
    while found[-1] < len(data):
        found.append(found[-1] + 16 + int.from_bytes(data[found[-1] :][:8], "little"))
    return found


def overwrite(path, frame_number, offset, data=None):
    at, old = starts(path)[frame_number] + offset, path.read_bytes()
    data = data or bytes([old[at] ^ 0xFF])
    path.write_bytes(old[:at] + data + old[at + len(data) :])


THREE = range(0, 40, 10), range(40, 80, 10), range(80, 120, 10)
HARMS = {
    "record": (DAMAGED, lambda paths: overwrite(paths[0], 3, 900)),
    "length": (DAMAGED, lambda paths: overwrite(paths[2], 1, 1)),
    "checksum": (DAMAGED, lambda paths: overwrite(paths[2], 4, -2)),
    "block": (DAMAGED, lambda paths: overwrite(paths[2], 2, -100, bytes(512))),
    "starts": (DAMAGED, lambda paths: [overwrite(path, 0, 0, bytes(512)) for path in paths]),
    "cut": (UNFINISHED, lambda paths: os.truncate(paths[2], starts(paths[2])[1] + 99)),
    "cut_earlier": (CUT, lambda paths: os.truncate(paths[1], starts(paths[1])[2] + 99)),
    "cut_cleanly": (CUT, lambda paths: os.truncate(paths[1], starts(paths[1])[2])),
    "first_lost": (CUT, lambda paths: paths[0].unlink()),
    "second_lost": (CUT, lambda paths: paths[1].unlink()),
    "last_lost": (CUT, lambda paths: paths[2].unlink()),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    write(root / "whole", THREE)
    for name, (_, harm) in HARMS.items():
        harm(write(root / name, THREE))
    overwrite(write(root / "hides_nan", nan=80)[0], 3, 1)
    os.truncate(write(root / "emptied")[0], 20)
    return root


@pytest.mark.parametrize("name", ["whole", *HARMS])
def test_the_commands_and_the_last_line_name_the_flaw(logs, name, capsys):
    flaw, folder = HARMS.get(name, [None])[0], str(logs / name)
    main(["check", folder])
    checked = " ".join(capsys.readouterr().out.split())
    main(["compare", str(logs / "whole"), folder])
    compared = capsys.readouterr().out
    history = read_back(folder)
    ending = last_line.Ending(folder, 110, 110, False, True, False, ())
    line = last_line.verdict(ending, history, Diagnosis(history))
    if flaw is None:
        assert "The log is" not in checked + line
        assert compared.startswith(f"{folder} differs")
        return
    assert f"The log {flaw}. No findings in what could be read of 1 run" in checked
    assert "for longer" not in checked
    assert compared.startswith(f"The log of {folder} {flaw}. In what could be read, ")
    if name != "last_lost":  # Whoever prints the last line has just written the last file.
        assert f"The log {flaw}. No findings in what could be read;" in line


@pytest.mark.filterwarnings("ignore:tb_layerstats")
@pytest.mark.parametrize("loader", ["rust", pytest.param("python", marks=pytest.mark.long)])
def test_the_tab_names_the_flaw_and_finds_what_check_finds(logs, loader):
    with tensorboard(logs, LOADERS[loader]) as server:
        server.wait_for("whole", 110)
        eventually(lambda: len(server.get("runs")) == len(HARMS) + 3)
        for name, (flaw, _) in HARMS.items():
            steps = load_folder(str(logs / name)).steps.tolist()
            eventually(lambda: server.get("run", run=name)["steps"] == steps)  # noqa: B023
            eventually(lambda: server.get("summary", run=name)["flaw"] == flaw)  # noqa: B023
            (gap,) = server.get("run", run=name)["not_checked"]
            assert f": The log {flaw}." in gap
        server.wait_for("hides_nan", 110)
        expected = [
            dataclasses.replace(f, run="hides_nan") for f in ls.diagnose(logs / "hides_nan")
        ]
        assert [finding.rule for finding in expected] == ["nonfinite"]
        assert server.get("findings", run="hides_nan") == [*map(dataclasses.asdict, expected)]
        emptied = server.get("summary", run="emptied")
        assert (emptied["measurements"], emptied["flaw"]) == (0, UNFINISHED)
        assert server.get("summary", run="whole")["flaw"] == ""
        assert server.fetch("run", run="../elsewhere")[0] == 404


@pytest.fixture
def restless(monkeypatch):
    """Every question about a run's condition brings a new look, and waits for it."""
    for name, value in ("_MOST_REST", 0), ("_LOCAL_PATIENCE", None), ("_REMOTE_PATIENCE", None):
        monkeypatch.setattr(folders, name, value)


def test_a_live_run_is_not_damaged_and_no_byte_is_read_twice(tmp_path, restless, monkeypatch):
    (path,) = write(tmp_path / "run")
    data, ends, read = path.read_bytes(), starts(path), []
    open_binary = files.open_binary

    def spying(name):
        file = open_binary(name)
        real = file.read
        file.read = lambda size: read.append(file.tell()) or real(size)
        return file

    monkeypatch.setattr(files, "open_binary", spying)
    watched = folders.Folders(folders.roots_in(f"other:/none,named:{tmp_path}"))
    path.write_bytes(data[: ends[3]])
    assert watched.condition("named/run") == folders.Condition()
    for last, now in (3, 5), (5, 8):
        read.clear()
        path.write_bytes(data[: ends[now] + 50])
        assert watched.condition("named/run") == folders.Condition()
        assert min(read) == ends[last]
    read.clear()
    monkeypatch.setattr(folders, "_LIVE_SECONDS", 0)
    assert "ends inside a record" in watched.condition("named/run").damage[0].notice
    assert not read


@pytest.mark.parametrize("began", [1, 9_999_999_999])
def test_another_writers_half_written_event_is_no_flaw(tmp_path, restless, began):
    (path,) = write(tmp_path)
    (tmp_path / f"events.out.tfevents.{began}.host").write_bytes(frame(b"") + frame(bytes(99))[:50])
    watched = folders.Folders({str(tmp_path): None})
    assert watched.condition(".") == folders.Condition()
    assert load_folder(str(tmp_path)).flaw is None
    with path.open("ab") as file:
        file.write(frame(bytes(99))[:50])
    assert watched.condition(".") == folders.Condition()


def test_a_remote_run_is_in_doubt_until_it_has_been_read(tmp_path, monkeypatch):
    root, gate, sizes_in = f"memory://{tmp_path.name}", threading.Event(), files.sizes_in
    monkeypatch.setattr(event_writer, "MOST_RESENT_BYTES", 1)
    write(f"{root}/run")
    system, folder = files.locate(f"{root}/run")
    system.rm_file(sorted(system.ls(folder, detail=False))[5])
    monkeypatch.setattr(folders, "_REMOTE_PATIENCE", 0)
    watched = folders.Folders(folders.roots_in(root))
    with mock.patch.object(files, "sizes_in", lambda path: gate.wait() and sizes_in(path)):
        assert "still being checked" in watched.condition("run").doubt
        gate.set()
        (damage,) = eventually(lambda: watched.condition("run").damage)
    assert damage.notice.endswith("is missing.")


def test_a_damaged_run_that_goes_on_is_followed_up_to_a_size(tmp_path, restless, monkeypatch):
    (path,) = write(tmp_path)
    data, ends = path.read_bytes(), starts(path)
    data = data[: ends[2]] + bytes(20) + data[ends[2] :]
    watched = folders.Folders({str(tmp_path): None})
    for frames in 5, 9:
        path.write_bytes(data[: ends[frames] + 20])
        assert len(watched.condition(".").salvaged["layerstats/record"]) == frames - 1
    monkeypatch.setattr(folders, "MOST_SALVAGED_BYTES", 1)
    path.write_bytes(data + frame(b""))
    assert watched.condition(".").damage and not watched.condition(".").salvaged


@pytest.mark.parametrize(("resumed", "flaw"), [(30, None), (40, Flaw.CUT)])
def test_a_kill_in_mid_write_is_a_flaw_only_if_the_resume_skips_steps(tmp_path, resumed, flaw):
    (path,) = write(tmp_path, [range(0, 40, 10)])
    os.truncate(path, starts(path)[4] + 99)
    write(tmp_path, [range(resumed, 80, 10)])
    assert load_folder(str(tmp_path)).flaw is read_back(str(tmp_path)).flaw is flaw


def test_files_that_a_run_has_replaced_may_be_removed(tmp_path):
    first, _ = write(tmp_path, [range(0, 30, 10), range(0, 50, 10)])
    first.unlink()
    history = load_folder(str(tmp_path))
    assert history.flaw is None and np.array_equal(history.steps, range(0, 50, 10))
