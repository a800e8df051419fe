import errno
import itertools
import json
import os
import shutil
import time
import zipfile
from pathlib import Path

import fsspec
import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.backends.keras.snapshots import probe_file
from tests.replay.runs import Late, X, Y, classifier, contents, fit
from tests.support import Table, our_warnings, quiet, run_python, start_python


def entry(path, step):
    return json.loads((path / f"snapshots/step-{step:09d}.json").read_text())


def test_every_measurement_has_a_snapshot_in_formats_that_keras_reads(run, replay):
    assert replay.steps == Table(run.path).steps == [0, 6, 12, 18]
    each = [f"step-{step:09d}{end}" for step in replay.steps for end in (".json", ".weights.h5")]
    assert sorted(contents(run.path)) == ["manifest.json", "model.keras", "probe.h5", *each]
    folder = run.path / "snapshots"
    assert zipfile.is_zipfile(folder / "model.keras") and h5py.is_hdf5(folder / "probe.h5")
    model = keras.saving.load_model(folder / "model.keras", compile=False)
    model.load_weights(folder / "step-000000012.weights.h5")
    assert model(X).numpy().tobytes() == run.predictions[12].tobytes()


def test_a_snapshot_has_the_loss_metrics_and_learning_rate_even_at_step_0(run):
    assert entry(run.path, 12)["logs"] == pytest.approx(run.logs[12])
    accuracy = np.mean((run.probabilities(0) > 0.5) == Y)
    assert entry(run.path, 0)["logs"] == pytest.approx(
        {"probe_loss": run.losses(0).mean(), "probe_accuracy": accuracy}, rel=1e-5
    )
    assert [entry(run.path, step)["learning_rate"] for step in (0, 12)] == pytest.approx([0.05] * 2)


class Noisy(layers.Layer):
    def call(self, x):
        return x + 0.1 * tf.random.normal(tf.shape(x))


def test_snapshots_change_nothing_in_training(tmp_path):
    def build():
        keras.utils.set_random_seed(2)
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), Noisy()]
        model = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy", metrics=["accuracy"])
        return model

    plain = build()
    expected = plain.fit(X, Y, batch_size=16, epochs=2, verbose=0).history
    observed = build()
    with quiet():  # a small probe, so that step 0 is evaluated in the middle of an epoch
        assert fit(observed, tmp_path, observe={"probe_size": 32}).history == expected
    assert "probe_accuracy" in entry(tmp_path, 0)["logs"]
    for ours, theirs in zip(observed.variables, plain.variables, strict=True):
        assert ours.numpy().tobytes() == theirs.numpy().tobytes()


def test_a_resumed_run_continues_and_an_early_stop_leaves_no_empty_entries(run, copy):
    before = contents(copy)
    model = ls.Replay(copy).model_at(12)

    def stop(batch, logs):
        model.stop_training = batch == 2

    with quiet():
        stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
        fit(model, copy, stopper, epochs=50, initial_epoch=2)
        replay = ls.Replay(copy)
    assert replay.steps == Table(copy).steps == [0, 6, 12, 15]
    after = contents(copy)
    assert all(after[name] == data for name, data in before.items() if "018" not in name)
    assert len(after) == len(before)
    assert replay.model_at(15)(X).numpy().tobytes() == model(X).numpy().tobytes()


@pytest.mark.parametrize(
    ("build", "difference"),
    [
        (lambda: classifier(width=9), r"'wide' has weights of shapes \[\(2, 9\), \(9,\)\]"),
        (lambda: classifier(activation="relu"), "'wide' has activation='relu', not 'tanh'"),
        (lambda: Late(8), "number of layers is 2, not 3"),
    ],
)
def test_a_different_model_cannot_resume(copy, build, difference):
    before, records, model = contents(copy), Table(copy).cells, build()
    with pytest.raises(ValueError, match=f"(?s)different model.*({difference}).*Nothing was over"):
        fit(model, copy, epochs=4, initial_epoch=3)
    assert int(model.optimizer.iterations) == 0
    assert contents(copy) == before and Table(copy).cells == records


def test_a_recorder_refuses_to_resume_a_different_model(copy):
    before = contents(copy)
    with pytest.raises(ValueError, match="there are 2 models, not 1"):
        ls.Recorder(copy, {"a": classifier(), "b": classifier()}, snapshots=True, initial_step=6)
    assert contents(copy) == before


def record_by_hand(path, variable, values, **options):
    """The variable holds `values[i]` after i steps."""
    variable.assign([values[0]])
    every_step = ls.schedule.steps(1)
    with ls.Recorder(path, [variable], snapshots=True, schedule=every_step, **options) as recorder:
        for value in values[1:]:
            variable.assign([value])
            recorder.step()


def values_in(path):
    variable = tf.Variable([0.0])
    replay = ls.Replay(path, model=[variable])
    return [float(replay.model_at(step)[0][0]) for step in replay.steps]


def test_a_new_run_leaves_the_earlier_ones_snapshots_with_it(tmp_path):
    with quiet():
        record_by_hand(tmp_path, tf.Variable([0.0]), [0, 1, 2])
        record_by_hand(tmp_path, tf.Variable([0.0]), [10, 11])
    assert (values_in(tmp_path), values_in(tmp_path / "earlier-1")) == ([10, 11], [0, 1, 2])


def test_the_directory_is_readable_between_any_two_file_operations(tmp_path, monkeypatch):
    states = []

    def copying_first(operation):
        def wrapped(*args, **kwargs):
            states.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(states))))
            return operation(*args, **kwargs)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying_first(os.replace))
        patch.setattr(os, "remove", copying_first(os.remove))
        record_by_hand(tmp_path / "run", tf.Variable([0.0]), [0, 1, 2])
        record_by_hand(tmp_path / "run", tf.Variable([0.0]), [10, 11], initial_step=1)
    with quiet():
        seen = [
            values_in(state) if list(state.glob("snapshots/step-*.json")) else []
            for state in [*states, tmp_path / "run"]
        ]
    stages = [[], [0], [0, 1], [0, 1, 2], [0, 1], [0, 1, 11]]
    assert [values for values, _ in itertools.groupby(seen)] == stages


@pytest.mark.long
def test_a_killed_run_is_readable_and_continues(tmp_path):
    script = f"""
import tensorflow as tf
from tb_layerstats import Recorder
from tb_layerstats import schedule
v = tf.Variable([0.0])
with Recorder({str(tmp_path)!r}, [v], snapshots=True, schedule=schedule.steps(1)) as recorder:
    for _ in range(10_000):
        v.assign_add([1.0])
        recorder.step()
"""
    with start_python("-c", script) as process:
        try:
            while not (tmp_path / "snapshots/step-000000005.json").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
        finally:
            process.kill()
    with quiet():
        last = len(values := values_in(tmp_path)) - 1
        assert last >= 5 and values == list(range(last + 1))
        record_by_hand(tmp_path, tf.Variable([0.0]), [last, last + 1], initial_step=last)
        assert values_in(tmp_path) == list(range(last + 2))
    assert not list(tmp_path.glob("snapshots/.partial*"))


@pytest.fixture(scope="module")
def on_a_full_disk(tmp_path_factory):
    program = Path(__file__).parent / "programs/full_disk.py"
    return dict(map(json.loads, run_python(program, tmp_path_factory.mktemp("full")).splitlines()))


@pytest.mark.parametrize(
    ("file", "steps", "models"),
    [
        ("weights", [0, 3], ["model.keras"]),
        ("flat weights", [0, 3], []),
        ("second model", [0, 3], ["model.keras", "model-1.keras"]),
        ("model", [2, 3], ["model.keras"]),
        ("large model", [2, 3], ["model.keras"]),
        ("probe", [0, 1, 2, 3], ["model.keras"]),
    ],
)
def test_a_full_disk_warns_once_and_leaves_no_partial_file(on_a_full_disk, file, steps, models):
    found = on_a_full_disk[file]
    [said] = found["said"]
    assert "saving a snapshot failed (OSError" in said and "training goes on" in said
    assert found["steps"] == steps
    ends = [".json", ".weights.h5", *["-1.weights.h5"] * (len(models) == 2)]
    whole = [f"step-{step:09d}{end}" for step in steps for end in ends]
    assert found["files"] == sorted(["manifest.json", *models, *whole])


def test_weights_do_not_stay_when_the_disk_fills_before_their_entry(tmp_path, monkeypatch):
    replace = os.replace

    def failing(source, target):
        if target.endswith(("0001.json", "0002.json")):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with our_warnings() as said:
        record_by_hand(tmp_path, tf.Variable([0.0]), [0, 1, 2, 3])
    assert len(said) == 1 and "No space left" in said[0]
    assert values_in(tmp_path) == [0, 3] and Table(tmp_path).steps == [0, 1, 2, 3]
    assert len(contents(tmp_path)) == 5


def test_over_a_gigabyte_is_announced_before_the_first_step(tmp_path):
    class Stop(Exception):
        pass

    def stop(batch, logs):
        raise Stop

    def announcement(epochs):
        model = classifier(width=50_000)  # 1 MB
        stopper = keras.callbacks.LambdaCallback(on_train_batch_begin=stop)
        observe = {"schedule": ls.schedule.epochs(1)}
        with our_warnings() as said, pytest.raises(Stop):
            fit(model, tmp_path / str(epochs), stopper, epochs=epochs, observe=observe)
        return said

    assert announcement(900) == []
    [said] = announcement(2500)
    assert "about 2.5 GB" in said and "2,501 measurements" in said and "schedule=" in said


def test_a_directory_that_only_tensorflow_has_a_driver_for():
    path, model = "ram://replay-test", classifier()
    with quiet():
        for values in ([1, 2, 3], [4, 5]):
            record_by_hand(f"{path}/variable", tf.Variable([0.0]), values)
    assert values_in(f"{path}/variable") == [4, 5]
    assert values_in(f"{path}/variable/earlier-1") == [1, 2, 3]
    with quiet():
        ls.Recorder(f"{path}/model", model, data=X, snapshots=True).close()
        replay = ls.Replay(f"{path}/model")
        assert np.array_equal(replay.model_at(0)(X), model(X))
        assert len(replay.draw("activations").axes) == 1


def test_a_directory_that_fsspec_has_a_driver_for(run):
    fsspec.filesystem("memory").put(str(run.path), "/replay-test/run", recursive=True)
    with pytest.raises(ValueError, match=r"folder of runs.*memory://replay-test/run$"):
        ls.Replay("memory://replay-test")
    with quiet():
        model = ls.Replay("memory://replay-test/run/train").model_at(12)
    assert np.array_equal(model(X), run.predictions[12])


def test_the_probe_keeps_any_nesting_and_type(tmp_path):
    x = {
        "text": np.array([b"a\0b", "層".encode()], object),
        "ragged": tf.ragged.constant([[1, 2], [3]]),
        "sparse": tf.sparse.from_dense([[0.0, 2.0], [0.0, 0.0]]),
        "half": tf.constant([1.5, 2.5], tf.bfloat16),
    }
    examples = TensorExamples(2)
    examples.add((x, (Y[:2], X[:2]), np.array([0.5, 1.0])))
    probe_file.save(tmp_path / "probe.h5", {"a/b": examples})
    loaded = probe_file.load(tmp_path / "probe.h5")["a/b"].batches
    tf.nest.assert_same_structure(loaded, examples.batches)
    leaves = (tf.nest.flatten(each, expand_composites=True) for each in (loaded, examples.batches))
    for ours, theirs in zip(*leaves, strict=True):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
