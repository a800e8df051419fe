import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tb_layerstats.faults import Faults
from tb_layerstats.storage import files, read_back, summaries
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.storage.record import Moment
from tb_layerstats.storage.trace import ROW, Block
from tests.storage.samples import sample
from tests.storage.test_event_writer import store  # noqa: F401


@pytest.fixture
def opened(monkeypatch):
    paths, open_binary = [], files.open_binary
    monkeypatch.setattr(files, "open_binary", lambda path: paths.append(path) or open_binary(path))
    return paths


def write(folder, *steps, writer=None, layers=1):
    writer = writer or EventWriter(folder, Faults())
    for step in steps:
        rows = np.zeros(1, ROW)
        rows["step"] = step
        record = replace(sample(0, layers), moment=Moment(step))
        for _, values in record.columns.values():
            values += np.random.default_rng().random()
        writer.write(step, [summaries.record(record), summaries.trace(Block(step, rows))])
    return writer


def steps_in(folder):
    found, expected = read_back.read_back(folder), load_folder(folder)
    assert found.moments == expected.moments and found.tensors == expected.tensors
    np.testing.assert_array_equal(found.values("weight_norm"), expected.values("weight_norm"))
    np.testing.assert_array_equal(found.trace.rows, expected.trace.rows)
    return found.steps.tolist()


@pytest.mark.parametrize("is_remote", [False, True])
def test_it_follows_a_run_that_grows_rewinds_and_changes(tmp_path, store, is_remote):  # noqa: F811
    folder = store if is_remote else str(tmp_path / "run")
    assert steps_in(folder) == []
    writer = write(folder, 0, 1)
    assert steps_in(folder) == [0, 1]
    write(folder, 1, 2, writer=writer)
    assert steps_in(folder) == [0, 1, 2]
    write(folder, 3, 4)
    assert steps_in(folder) == [0, 1, 2, 3, 4]
    write(folder, 3)
    assert steps_in(folder) == [0, 1, 2, 3]
    write(folder, 5, layers=2)
    assert steps_in(folder) == [0, 1, 2, 3, 5]


def test_it_notices_files_that_go_come_back_or_are_cut(tmp_path):
    folder = str(tmp_path / "run")
    for step in range(3):
        write(folder, step)
    first, _, last = sorted((tmp_path / "run").glob("events*"))
    assert steps_in(folder) == [0, 1, 2]
    first.rename(tmp_path / "aside")
    assert steps_in(folder) == [1, 2]
    (tmp_path / "aside").rename(first)
    assert steps_in(folder) == [0, 1, 2]
    os.truncate(last, 100)
    assert steps_in(folder) == [0, 1]
    shutil.rmtree(folder)
    assert steps_in(folder) == []


def test_each_file_is_read_once(tmp_path, opened):
    for step in range(5):
        write(str(tmp_path), step)
        assert read_back.read_back(str(tmp_path)) is read_back.read_back(str(tmp_path))
    assert len(opened) == 5


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", 100), ("MOST_RUNS", 1)])
def test_what_is_kept_has_a_limit(tmp_path, opened, monkeypatch, limit, value):
    monkeypatch.setattr(read_back, limit, value)
    for run in "ab":
        write(str(tmp_path / run), 0)
    for run in "aba":
        assert len(read_back.read_back(str(tmp_path / run)).records) == 1
    assert len(opened) == 3
