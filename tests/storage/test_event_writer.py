"""`EventWriter`. tests/summary/test_writer.py runs the same tests on `RunWriter`."""

import contextlib
import os
import resource
import shutil
import signal
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tb_layerstats.faults import Faults
from tb_layerstats.storage import files, summaries
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.logdir import load_runs
from tb_layerstats.storage.record import RUN, Moment, Record
from tests.support import our_warnings, quiet, start_python

OTHER_PROCESS = """
import sys
from tests.storage.test_event_writer import EventWriter, Faults, write
writer = EventWriter(sys.argv[1], Faults())
for line in sys.stdin:
    write(writer, int(line))
    print("tensorflow" in sys.modules, flush=True)
"""


class Store(MemoryFileSystem):
    """Counts what is uploaded, and can be down."""

    protocol = "store"
    sent, down = 0, False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("store://"))

    def pipe_file(self, path, value, **options):
        if Store.down:
            raise RuntimeError("503")
        Store.sent += len(value)
        super().pipe_file(path, value, **options)


@pytest.fixture
def store():
    fsspec.register_implementation("store", Store, clobber=True)
    Store.sent, Store.down = 0, False
    return f"store://{uuid.uuid4().hex}"


@pytest.fixture
def kind():
    return EventWriter


@pytest.fixture
def start(kind):
    with contextlib.ExitStack() as stack:

        def start(directory):
            writer = stack.enter_context(contextlib.closing(kind(str(directory), Faults())))
            writer.open_or_explain()
            return writer

        yield start


def write(writer, *steps):
    for step in steps:
        record = Record.build(Moment(step, 0), [], {RUN: {"window": 32}})
        padding = summaries.scalar("x" * 1000, 0)
        writer.write(step, [summaries.record(record), padding, summaries.scalar("loss", step)])


def steps(logdir):
    return {run.run: run.steps.tolist() for run in load_runs(logdir, earlier=True)}


def losses(accumulator):
    return [event.step for event in accumulator.Reload().Tensors("loss")]


def tensorboard_loader(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0})


def event_files(folder):
    return [files.join(folder, name) for name in files.names_in(folder) if "tfevents" in name]


@contextlib.contextmanager
def full_disk(room):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_values_are_readable_at_return_from_one_file(start, tmp_path):
    with quiet():
        write(start(tmp_path / "new"), *range(100))
    assert steps(tmp_path) == {"new": list(range(100))}
    assert losses(tensorboard_loader(tmp_path / "new")) == list(range(100))
    assert len(os.listdir(tmp_path / "new")) == 1


def test_a_directory_that_cannot_be_made_is_a_wrong_argument(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot write to .*Choose another log_dir"):
        start(tmp_path / "file" / "run")


def test_a_full_disk_warns_once_and_leaves_few_files(start, tmp_path):
    with our_warnings() as said:
        write(writer := start(tmp_path), 0)
        with full_disk(event_size := files.size(*event_files(str(tmp_path))) + 70):
            write(writer, 1)
        with full_disk(event_size // 4):
            write(writer, *range(2, 20))
        write(writer, 20, 21)
    assert ["writing the logs failed" in message for message in said] == [True]
    assert steps(tmp_path) == {".": [0, 1, 20, 21]}
    assert losses(tensorboard_loader(tmp_path)) == [0, 1, 20, 21]
    assert len(event_files(str(tmp_path))) == 3


def test_a_removed_directory_warns_once_and_is_made_again(start, tmp_path):
    with our_warnings() as said:
        write(writer := start(tmp_path / "run"), 0)
        shutil.rmtree(tmp_path / "run")
        write(writer, 1, 2)
    assert ["writing the logs failed" in message for message in said] == [True]
    assert steps(tmp_path) == {"run": [1, 2]}


def test_an_object_store_is_sent_a_small_multiple_of_the_logs(start, store):
    with quiet():
        write(start(store), *range(400))
    assert steps(store) == {".": list(range(400))}
    assert Store.sent < 8 * sum(map(files.size, event_files(store)))
    assert len(event_files(store)) < 50


def test_a_store_that_is_down_costs_only_what_was_written_meanwhile(start, store):
    with our_warnings() as said:
        write(writer := start(store), 0)
        Store.down = True
        write(writer, 1, 2)
        Store.down = False
        write(writer, 3)
    assert ["503" in message for message in said] == [True]
    assert steps(store) == {".": [0, 3]}


@pytest.mark.parametrize("sign", ["lagging size", "mount table"])
def test_a_mounted_store_gets_small_files_that_tensorboard_follows(
    sign, start, tmp_path, monkeypatch
):
    if sign == "lagging size":
        monkeypatch.setattr(os.path, "getsize", lambda _: 0)
    else:
        device = f"{os.major(tmp_path.stat().st_dev)}:{os.minor(tmp_path.stat().st_dev)}"
        (tmp_path / "mounts").write_text(f"36 25 {device} / /gcs rw - fuse.gcsfuse bucket rw\n")
        monkeypatch.setattr(files, "_MOUNTS", tmp_path / "mounts")
    writer, loader = start(tmp_path), tensorboard_loader(tmp_path)
    with quiet():
        for step in range(200):
            write(writer, step)
            if step % 7 == 3:
                assert losses(loader) == list(range(step + 1))
    assert steps(tmp_path) == {".": list(range(200))}
    assert max(map(files.size, event_files(str(tmp_path)))) < 32_000


@pytest.mark.parametrize("remote", [False, True])
def test_of_two_live_writers_the_older_moves_aside_with_its_records(remote, start, store, tmp_path):
    directory = store if remote else tmp_path
    with our_warnings() as said:
        write(older := start(directory), 0, 10)
        newer = start(directory)
        for step in range(3):
            write(newer, step)
            write(older, 20 + step)
    assert ["a log_dir of its own" in message for message in said] == [True]
    assert steps(directory) == {
        ".": [0, 1, 2],
        os.path.basename(older.directory): [0, 10, 20, 21, 22],
    }


def test_two_writers_that_both_find_the_directory_empty(start, tmp_path, monkeypatch):
    make_folder, others = files.make_folder, []

    def let_the_other_in(path):
        monkeypatch.undo()
        others.append(start(tmp_path))
        write(others[0], 0)
        make_folder(path)

    monkeypatch.setattr(files, "make_folder", let_the_other_in)
    with our_warnings() as said:
        write(start(tmp_path), 0, 1)
        write(others[0], 5)
    assert len(said) == 1
    assert sorted(steps(tmp_path).values()) == [[0, 1], [0, 5]]


def test_an_abandoned_writer_neither_blocks_nor_disturbs_a_resume(start, tmp_path):
    with quiet():
        write(abandoned := start(tmp_path), 0, 1, 2)
        write(start(tmp_path), 2, 3)
        abandoned.close()
    assert steps(tmp_path) == {".": [0, 1, 2, 3]}


def test_a_writer_in_another_process_alive_and_then_killed(start, tmp_path):
    with start_python("-c", OTHER_PROCESS, tmp_path, stdin=-1) as other, quiet():

        def write_there(step):
            print(step, file=other.stdin, flush=True)
            assert other.stdout.readline() == "False\n"  # It has not imported TensorFlow.

        write_there(0)
        write(start(tmp_path), 0, 1)
        write_there(5)
        other.kill()
        write(start(tmp_path), 2)
    assert sorted(steps(tmp_path).values()) == [[0, 1, 2], [0, 5]]
