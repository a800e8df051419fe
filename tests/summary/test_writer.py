"""`RunWriter` keeps every promise of `EventWriter`, also for summaries from a trace."""

import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import tb_layerstats as ls
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.summary.private import default_writer
from tb_layerstats.summary.writer import RunWriter
from tests.backends.keras.models import stack
from tests.storage.test_event_writer import *  # noqa: F403
from tests.storage.test_event_writer import (
    Faults,
    event_files,
    files,
    losses,
    our_warnings,
    quiet,
    steps,
    tensorboard_loader,
    write,
)
from tests.support import summaries


@pytest.fixture
def kind():
    return RunWriter


def test_both_writers_write_the_same_events(start, tmp_path):
    write(start(tmp_path / "a"), 0, 7)
    write(EventWriter(str(tmp_path / "b"), Faults()), 0, 7)
    written = []
    for name in "ab":
        events = list(LegacyEventFileLoader(*event_files(str(tmp_path / name))).Load())
        for event in events:
            event.ClearField("wall_time")
        written.append([event.SerializeToString() for event in events])
    assert written[0] == written[1] and len(written[0]) == 3


def test_a_trace_goes_on_writing_as_files_follow_each_other(start, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "is_object_store", lambda _: True)
    writer = start(tmp_path).open()
    log = tf.function(lambda step: tf.summary.scalar("loss", 1.0, step))
    with quiet():
        for step in range(300):
            with writer.as_default():
                log(tf.constant(step, tf.int64))
    assert losses(tensorboard_loader(tmp_path)) == list(range(300))
    assert len(event_files(str(tmp_path))) > 2


def test_a_file_system_that_only_tensorflow_has(start):
    with quiet():
        write(start("ram://writer/run"), *range(40))
    assert steps("ram://writer") == {"run": list(range(40))}


def test_two_recorders_on_one_log_dir_each_keep_a_whole_run(tmp_path):
    with our_warnings() as said:
        recorders = [ls.Recorder(tmp_path, stack(), schedule=ls.schedule.steps(2)) for _ in "ab"]
        for recorder in recorders * 4:
            recorder.step()
        for recorder in recorders:
            recorder.close()
    assert ["a log_dir of its own" in message for message in said] == [True]
    assert list(steps(tmp_path).values()) == [[0, 2, 4]] * 2


def test_default_writer_sets_the_writer_and_the_step_only_inside_its_block(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with default_writer(writer, step=4):
        tf.summary.scalar("inside", 1)
    assert not tf.summary.scalar("outside", 1, step=0)
    writer.close()
    assert summaries(tmp_path) == {(".", "inside"): [(4, 1)]}
