"""Real event files, whole and damaged."""

import struct

import numpy as np
import pandas as pd
import pytest

import tb_layerstats as ls
from tb_layerstats.faults import Faults
from tb_layerstats.storage import event_file, files
from tb_layerstats.storage import summaries as values
from tb_layerstats.storage.damage import Flaw
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.summary.writer import RunWriter
from tests.storage.samples import sample

STEPS = [0, 10, 20]


@pytest.fixture
def log(tmp_path):
    """The file, its bytes, and where each measurement starts and ends."""
    writer = RunWriter(str(tmp_path), Faults())
    writer.open()
    (path,) = tmp_path.iterdir()
    ends = [path.stat().st_size]
    for step in STEPS:
        writer.write(step, [values.record(sample(step, layers=0))])
        ends.append(path.stat().st_size)
    writer.close()
    return path, path.read_bytes(), ends


def test_read_gives_a_table_that_pandas_takes(log):
    frame = pd.DataFrame(ls.read(log[0].parent))
    assert list(frame) == ["run", "step", "epoch", "layer", "tensor", "statistic", "value"]
    loss = frame[frame.statistic == "logs/loss"]
    assert (loss.step.tolist(), loss.epoch.tolist()) == (STEPS, [0, 1, 2])
    expected = [sample(step, layers=0).columns["logs/loss"].values[0] for step in STEPS]
    assert loss.value.tolist() == pytest.approx(expected)


def test_a_file_cut_at_any_byte_gives_what_is_intact(log):
    path, data, ends = log
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        history = load_folder(str(path.parent))
        assert history.steps.tolist() == STEPS[: sum(end <= size for end in ends[1:])]
        assert bool(history.notices) == (size not in ends)
        assert history.flaw is (None if size in ends else Flaw.UNFINISHED)


def test_a_flipped_byte_costs_one_record_at_most(log):
    path, data, ends = log
    rng = np.random.default_rng(0)
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ rng.integers(1, 256)]) + data[at + 1 :])
        history = load_folder(str(path.parent))
        intact = [s for i, s in enumerate(STEPS) if not ends[i] <= at < ends[i + 1]]
        assert history.steps.tolist() == intact
        assert "damaged" in history.notices[0] and history.flaw is Flaw.DAMAGED


def test_a_torn_write_does_not_hide_the_records_after_it(log):
    path, data, ends = log
    path.write_bytes(data[: ends[0] + 20] + data[ends[1] :])
    assert load_folder(str(path.parent)).steps.tolist() == STEPS[1:]


@pytest.mark.parametrize("length", [2**31, 2**40, 2**64 - 1])
def test_a_false_length_with_a_right_checksum_is_never_read(log, length, monkeypatch):
    path, data, ends = log
    header = struct.pack("<Q", length)
    header += struct.pack("<I", event_file._checksum(header))
    path.write_bytes(data[: ends[1]] + header + data[ends[1] :])
    asked, open_binary = [], files.open_binary

    def spying(name):
        file = open_binary(name)
        read = file.read
        file.read = lambda size: asked.append(size) or read(size)
        return file

    monkeypatch.setattr(files, "open_binary", spying)
    with pytest.warns(UserWarning, match="Skipped 12 damaged"):
        assert sorted(set(ls.read(path.parent)["step"])) == STEPS
    assert 0 < max(asked) < 10_000


def test_files_are_read_in_the_order_written(log):
    path, data, ends = log
    path.unlink()
    (path.parent / "events.out.tfevents.5.host.1.9.v2").write_bytes(data[: ends[2]])
    (path.parent / "events.out.tfevents.5.host.1.10.v2").write_bytes(data[ends[2] :])
    assert load_folder(str(path.parent)).steps.tolist() == STEPS
