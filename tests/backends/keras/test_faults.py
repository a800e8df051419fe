"""It never costs a run."""

import importlib
import json
import shutil
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_layerstats as ls
from tests.backends.keras.models import LONG, X, Y, assert_same_state, fit, reset, stack
from tests.support import Table, our_warnings, run_python, start_python, summaries

PROGRAMS = Path(__file__).parent / "programs"


def train(*callbacks):
    reset()
    model = stack()
    fit(model, *callbacks, epochs=4, validation_data=(X, Y), shuffle=True)
    return model


@pytest.fixture(scope="module")
def plain():
    return train()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*ends inside a record")
def test_kill_9_loses_no_finished_measurement_and_a_resume_continues(tmp_path):
    with start_python(PROGRAMS / "long_run.py", tmp_path, 10**6, stderr=None) as process:
        try:
            assert [process.stdout.readline() for _ in range(3)] == ["1\n", "2\n", "3\n"]
        finally:
            process.kill()
        finished = 3 + len(process.stdout.readlines())
    before = Table(tmp_path / "logs")
    assert before.steps[: finished + 1] == [6 * epoch for epoch in range(finished + 1)]

    run_python(PROGRAMS / "long_run.py", tmp_path, finished + 3)
    after = Table(tmp_path / "logs")
    assert after.epochs == {6 * epoch: epoch for epoch in range(finished + 4)}
    assert all(after[key] == value for key, value in before.cells.items() if key[0] <= 18)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*ends inside a record")
def test_a_full_disk_warns_once_and_writing_resumes_when_there_is_room(tmp_path):
    said = json.loads(run_python(PROGRAMS / "full_disk.py", tmp_path))
    assert ["writing the logs failed" in message for message in said] == [True]
    assert Table(tmp_path).steps == [0, 6, 30, 36]
    # TensorBoard's own reader stops at a torn frame, so later ones must be in a new file.
    assert sorted(step for step, _ in summaries(tmp_path)["train", "layerstats/record"])[2:] == [
        30,
        36,
    ]


@pytest.mark.parametrize("can_be_made_again", [True, pytest.param(False, marks=LONG)])
def test_the_directory_removed_in_mid_run(can_be_made_again, plain, tmp_path):
    def remove(epoch, _logs):
        if epoch == 1:
            shutil.rmtree(tmp_path / "run")
            if not can_be_made_again:
                (tmp_path / "run").touch()

    with our_warnings() as said:
        callback = ls.LayerStats(tmp_path / "run", histogram_freq=1)
        model = train(keras.callbacks.LambdaCallback(on_epoch_begin=remove), callback)
    assert_same_state(model, plain)
    assert ["writing the logs failed" in message for message in said] == [True]
    if can_be_made_again:
        assert Table(tmp_path).steps[-2:] == [18, 24]


def broken(*_):
    raise KeyError("mine")


def scribbles(observed):
    observed.value[...] = 0


@pytest.mark.parametrize(
    ("options", "named", "lost"),
    [
        ({"statistics": {"a": broken, "b": lambda _: 1}}, "statistic 'a' failed (KeyError", "a"),
        pytest.param({"statistics": {"a": scribbles}}, "read-only", "a", marks=LONG),
        pytest.param(
            {"statistics": {"a": lambda observed: observed.value}}, "statistic 'a'", "a", marks=LONG
        ),
        ({"estimator": broken}, "estimator broken failed (KeyError", "info_xt"),
        pytest.param({"estimator": lambda t, y: None}, "estimator <lambda>", "info_xt", marks=LONG),
        ({"schedule": broken}, "schedule failed (KeyError", None),
    ],
)
def test_a_fault_in_the_users_function_is_named_once(
    options, named, lost, plain, tmp_path, live_iterators
):
    with our_warnings() as said:
        assert_same_state(train(ls.LayerStats(tmp_path, **options)), plain)
    assert [named in message for message in said] == [True]
    assert not live_iterators()
    table = Table(tmp_path)
    assert table.steps == [0, 6, 12, 18, 24]
    assert table.layers("activation_std") == table.layers("grad_snr") == ["hidden", "out"]
    assert table.layers(lost) == []
    assert bool(table.layers("b")) == ("b" in options.get("statistics", ()))


def test_the_users_functions_cannot_move_trainings_random_state(plain, tmp_path):
    options = {
        "statistics": {"draw": lambda _: np.random.random() + keras.random.uniform(())},
        "schedule": lambda _: np.random.random() < 2,
    }
    model = train(ls.LayerStats(tmp_path, **options))
    after = np.random.random()
    assert_same_state(model, plain)
    train()
    assert after == np.random.random()


def test_warnings_as_errors_do_not_end_the_run(plain, tmp_path, caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tb_layerstats")
        assert_same_state(train(ls.LayerStats(tmp_path, estimator=broken)), plain)
    assert caplog.text.count("estimator broken failed") == 1


def test_a_log_dir_that_cannot_be_read_warns_once(plain, monkeypatch):
    def refuse(path):
        raise tf.errors.UnavailableError(None, None, "the store is busy")

    # Keras imports it by this name, which puts a second module in the place of the first.
    monkeypatch.setattr(importlib.import_module("tensorflow.io.gfile"), "listdir", refuse)
    with tf.io.gfile.GFile("ram://unreadable/train/earlier", "w") as file:
        file.write("A folder in memory exists only while it holds a file.")
    with our_warnings() as said:
        model = train(ls.LayerStats("ram://unreadable"))
    assert_same_state(model, plain)
    assert ["the store is busy" in message for message in said] == [True]
