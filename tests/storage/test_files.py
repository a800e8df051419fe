import ntpath
import os

import pytest

from tb_layerstats.faults import Faults
from tb_layerstats.storage import files
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.logdir import load_folder
from tests.storage.test_event_writer import Store, steps, store, write  # noqa: F401


def test_a_link_gives_a_run_a_second_name_and_loops_end(tmp_path):
    for run in ("a", "z"):
        write(EventWriter(str(tmp_path / run / "train"), Faults()), ord(run))
    links = {"latest": "z", "a/up": "..", "a/train/here": ".", "self": "self", "gone": "nowhere"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    assert steps(tmp_path) == {"a/train": [97], "latest/train": [122], "z/train": [122]}
    assert steps(tmp_path / "latest") == {"train": [122]}


def test_folders_that_link_to_each_other(tmp_path):
    for run, other in ("ab", "ba"):
        write(EventWriter(str(tmp_path / run), Faults()), 0)
        (tmp_path / run / other).symlink_to(tmp_path / other)
    assert list(steps(tmp_path)) == ["a", "a/b", "b", "b/a"]


def test_remote_paths_are_joined_with_slashes_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        joined = files.join("gs://a", "b", "c"), files.join("a", "b")
    assert joined == ("gs://a/b/c", "a\\b")


@pytest.mark.parametrize("call", ["info", "ls"])
@pytest.mark.parametrize("load", [steps, load_folder])
def test_a_store_that_refuses_is_not_taken_for_an_empty_one(load, call, store, monkeypatch):  # noqa: F811
    def refuse(*_, **__):
        raise PermissionError("403")

    write(EventWriter(store, Faults()), 0)
    monkeypatch.setattr(Store, call, refuse)
    with pytest.raises(OSError, match="403"):
        load(store)
