"""The callback's own keywords, right and wrong."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics import average_precision_score

import tb_layerstats as ls
from tb_layerstats.backends.keras.engines.tensorflow import tap
from tb_layerstats.core import activations, examples
from tb_layerstats.storage.logdir import load_folder
from tests.backends.keras.models import (
    BATCH,
    LONG,
    Batches,
    N,
    X,
    Y,
    assert_same_state,
    batches,
    fit,
    reset,
    stack,
)
from tests.support import Table, our_warnings, quiet, summaries


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_dir": None}, "log_dir must be a path"),
        ({"log_dir": __file__}, "is a file"),
        ({"histogram_freq": "epoch"}, "histogram_freq must be a whole number"),
        ({"update_freq": 0}, '"batch" or "epoch"'),
        ({"profile_batch": -1}, "profile_batch must be"),
        ({"embeddings_metadata": ["a"]}, "a file's path"),
        ({"data": "train.csv"}, "data= must be arrays"),
        ({"data": [1, 2, 3, 4]}, "data="),
        ({"data": (X, Y[:5])}, "equally long"),
        ({"probe_size": 0}, "at least 1"),
        ({"probe_size": 10**6}, "at most 50,000"),
        ({"schedule": 5}, r"schedule.epochs\(n\)"),
        ({"schedule": ls.schedule.epochs}, "not yet called"),
        ({"gradient_window": "batch"}, 'or "epoch"'),
        ({"include": [1]}, "glob pattern"),
        ({"estimator": ls.estimators.Binning}, "must be an instance"),
        ({"statistics": [np.max]}, "must map names"),
        ({"statistics": {"grad_snr": np.max}}, "built-in name"),
        ({"task": "classification"}, "multiclass"),
        ({"snapshots": "yes"}, "True or False"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_argument_fails_at_once(arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        ls.LayerStats(**{"log_dir": tmp_path / "run", **arguments})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda d: [ls.LayerStats(d, data=X[:, :2])], "cannot run on the probe's examples"),
        (lambda d: [ls.LayerStats(d, data=iter([]))], "holds no examples"),
        (lambda d: [ls.LayerStats(d, data=tf.data.Dataset.from_tensor_slices((X, Y)))], r"\.batch"),
        (lambda d: [ls.LayerStats(f"{__file__}/below")], "Choose another log_dir"),
        (lambda d: [ls.LayerStats(d / "a"), ls.LayerStats(d / "b")], "keep one"),
    ],
)
def test_what_only_the_model_reveals_fails_before_the_first_step(callbacks, message, tmp_path):
    model = stack()
    with pytest.raises((ValueError, OSError), match=message):
        fit(model, *callbacks(tmp_path))
    assert int(model.optimizer.iterations) == 0
    with quiet():
        fit(model, ls.LayerStats(tmp_path / "mended"), epochs=1)
    assert Table(tmp_path / "mended").over_time("window") == {6: 6}


def observed(tmp_path, model=None, fit_options=(), **options):
    reset()
    model = model() if model else stack()
    with quiet():
        fit(model, ls.LayerStats(tmp_path, **options), **dict(fit_options))
    return model, Table(tmp_path)


def test_every_activation_statistic_of_a_hidden_layer(tmp_path):
    def build():
        dead = keras.initializers.Constant([-99, 0, 0, 0])
        relu = layers.Dense(4, "relu", bias_initializer=dead, name="relu")
        wide = keras.initializers.RandomNormal(stddev=2)
        return stack(relu, layers.Dense(5, "tanh", kernel_initializer=wide, name="tanh"))

    model, table = observed(tmp_path, build)
    relu = model.layers[0](X).numpy()
    tanh = model.layers[1](relu).numpy()
    assert table[12, "relu", "output", "dead_fraction"] == 0.25
    assert (12, "relu", "output", "saturated_fraction") not in table
    expected = dict(zip(("info_xt", "info_ty"), ls.estimators.Adaptive()(tanh, Y), strict=True))
    expected |= {"activation_mean": tanh.mean(), "saturated_fraction": np.mean(abs(tanh) >= 0.98)}
    assert expected["saturated_fraction"] > 0.1
    for statistic, value in expected.items():
        assert table[12, "tanh", "output", statistic] == pytest.approx(value, abs=1e-4)
    assert table[12, "", "", "label_entropy"] == pytest.approx(entropy(np.bincount(Y), base=2))
    assert table[12, "", "", "learning_rate"] == pytest.approx(1e-2)
    assert table.over_time("logs/loss") == pytest.approx(
        dict(zip([6, 12], model.history.history["loss"], strict=True))
    )


def test_layers_that_do_not_fit_in_memory_together_take_more_passes(tmp_path, monkeypatch):
    def deep():
        return stack(*(layers.Dense(8, "tanh", name=name) for name in "abcde"))

    _, together = observed(tmp_path / "together", deep)
    monkeypatch.setattr(activations, "MEMORY", 2 * N * 8 * 4)  # two layers at a time
    assert observed(tmp_path / "apart", deep)[1].cells == pytest.approx(together.cells, rel=1e-4)


def test_a_large_models_gradients_are_summed_in_groups_to_the_same_effect(tmp_path, monkeypatch):
    def deep():
        return stack(layers.Dense(8), ls.SummaryLayer(), layers.Dense(8))

    _, together = observed(tmp_path / "together", deep)
    monkeypatch.setattr(tap, "GROUP_VALUES", 50)
    model, apart = observed(tmp_path / "apart", deep)
    assert len(model.train_function.hook.tap._branches) == 3
    assert apart.cells == together.cells


def shuffled():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(N).batch(BATCH)


@pytest.mark.parametrize(
    "data",
    [
        lambda: (X, Y),
        pytest.param(lambda: (tf.constant(X), Y, np.ones(N)), marks=LONG),
        lambda: shuffled().repeat(),
        pytest.param(lambda: itertools.cycle(batches()), marks=LONG),
        pytest.param(Batches, marks=LONG),
    ],
)
def test_data_in_any_form(data, tmp_path):
    model, table = observed(
        tmp_path, data=data(), probe_size=N, fit_options={"x": X[:16], "y": Y[:16]}
    )
    expected = average_precision_score(np.eye(3)[Y], model(X).numpy())
    assert table[2, "out", "output", "average_precision"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("make", [shuffled, lambda: itertools.cycle(batches())])
def test_data_that_is_also_the_training_stream_loses_no_batch(make, tmp_path):
    def train(observe):
        reset()
        model, stream = stack(), make()
        generator = stream if isinstance(stream, tf.data.Dataset) else (batch for batch in stream)
        callbacks = [ls.LayerStats(tmp_path, data=generator, probe_size=40)] if observe else []
        fit(model, *callbacks, x=generator, steps_per_epoch=3)
        return model

    with quiet():
        assert_same_state(train(True), train(False))
    assert set(Table(tmp_path).over_time("probe_size").values()) == {40}


def test_data_cut_from_the_training_dataset_leaves_its_order_alone(tmp_path):
    def train(observe):
        reset()
        model, dataset = stack(), shuffled()
        fit(model, *[ls.LayerStats(tmp_path, data=dataset.take(3))] * observe, x=dataset)
        return model

    assert_same_state(train(True), train(False))


def test_large_examples_make_the_probe_smaller(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "MAX_BYTES", 50 * (X[0].nbytes + Y[0].nbytes))
    for name, data in (("copied", None), ("given", (X, Y))):
        assert observed(tmp_path / name, data=data)[1][0, "", "", "probe_size"] == 50


def test_data_without_targets_has_no_label_statistics(tmp_path):
    _, table = observed(tmp_path, data=X)
    assert table.layers("info_xt") == ["hidden", "out"]
    assert table.layers("info_ty") == table.layers("average_precision") == []


def test_too_few_examples_a_class_name_the_setting(tmp_path):
    _, table = observed(tmp_path, probe_size=20)
    assert table.layers("info_ty") == []
    assert "probe_size=30" in load_folder(str(tmp_path / "train")).moments[-1].notes[0]


def test_a_probe_of_one_class_warns_once(tmp_path):
    order = np.argsort(Y)
    with our_warnings() as said:
        fit(stack(), ls.LayerStats(tmp_path, probe_size=16), x=X[order], y=Y[order])
    assert ["data=" in message for message in said] == [True]


def test_a_function_as_schedule_is_asked_as_each_epoch_begins(tmp_path):
    asked = []
    schedule = lambda epoch: asked.append(epoch) or epoch == 1  # noqa: E731
    _, table = observed(
        tmp_path, schedule=schedule, gradient_window="epoch", fit_options={"epochs": 4}
    )
    assert asked == [0, 1, 2, 3]
    assert table.epochs == {0: 0, 12: 2, 24: 4}
    assert table.over_time("window") == {12: 6, 24: 6}


def test_include_and_exclude(tmp_path):
    _, whole = observed(tmp_path / "whole")
    _, table = observed(tmp_path / "part", include=["hid*", "out/output"], exclude="*/bias")
    kept = {("", ""), ("hidden", "kernel"), ("hidden", "output"), ("out", "output")}
    assert {key[1:3] for key in table.cells} == kept
    for key, value in table.cells.items():
        assert key[3] == "noise_scale" or value == pytest.approx(whole[key], rel=1e-5)
    tags = [tag for _, tag in summaries(tmp_path / "part") if tag.startswith(("weights", "grad"))]
    assert tags == ["weights/hidden/kernel", "gradients/hidden/kernel"]


def test_a_pattern_that_matches_nothing_lists_the_names(tmp_path):
    with our_warnings() as said:
        fit(stack(), ls.LayerStats(tmp_path, include=["hidden", "dense*"]))
    (message,) = said
    assert "'dense*' matches nothing" in message
    assert "hidden/bias, hidden/kernel, hidden/output, out/bias" in message


def test_the_users_statistics_and_estimator(tmp_path):
    def alignment(seen):
        return (seen.value * seen.weight).sum() if seen.kind == "gradient" else None

    def shapes(t, labels):
        return t.shape[1], labels.max()

    statistics = {"largest": lambda seen: seen.value.max(), "alignment": alignment}
    model, table = observed(tmp_path, statistics=statistics, estimator=shapes)
    assert table[12, "out", "kernel", "largest"] == model.layers[1].kernel.numpy().max()
    assert table[12, "out", "output", "largest"] == pytest.approx(model(X).numpy().max())
    assert table.tensors("alignment") == table.tensors("largest/gradient")
    assert table.tensors("alignment") == table.tensors("grad_norm")
    assert [table[12, "hidden", "output", name] for name in ("info_xt", "info_ty")] == [8, 2]
    assert load_folder(str(tmp_path / "train")).moments[-1].estimator == "shapes"


def test_an_estimate_at_its_ceiling_is_marked(tmp_path):
    _, table = observed(tmp_path, estimator=ls.estimators.Binning(0.3))
    assert table[12, "hidden", "output", "info_xt"] == pytest.approx(np.log2(N), abs=0.05)
    assert [table[12, n, "output", "info_xt_at_ceiling"] for n in ("hidden", "out")] == [1, 0]
    assert load_folder(str(tmp_path / "train")).moments[-1].estimator == "Binning(width=0.3)"


def test_the_noise_scale_of_linear_regression(tmp_path):
    # For x ~ N(0, I) in d dimensions and exact targets, tr Σ / ‖G‖² = d + 1 at any weights.
    x = np.random.default_rng(0).normal(size=(16_000, 20)).astype("float32")

    def build():
        model = keras.Sequential([keras.Input((20,)), layers.Dense(1, use_bias=False)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    options = {"x": x, "y": x.sum(axis=1), "batch_size": 32, "epochs": 1}
    _, table = observed(
        tmp_path, build, options, gradient_window=400, schedule=ls.schedule.epochs(1)
    )
    assert table[500, "", "", "noise_scale"] == pytest.approx(21, rel=0.1)
    assert table.layers("average_precision") == []
    assert table[500, "", "", "label_entropy"] == pytest.approx(np.log2(10), abs=1e-3)


FLAGS = np.float32(X[:, :3] > 0)


def own_loss(y, scores):
    return keras.ops.mean((y - scores) ** 2)


@pytest.mark.parametrize(
    ("loss", "activation", "y", "task"),
    [
        pytest.param("binary_crossentropy", "sigmoid", FLAGS[:, 0], None, marks=LONG),
        pytest.param(
            keras.losses.BinaryCrossentropy(from_logits=True), None, FLAGS, None, marks=LONG
        ),
        ("categorical_crossentropy", "softmax", np.eye(3)[Y], None),
        pytest.param(
            keras.losses.CategoricalCrossentropy(from_logits=True),
            None,
            np.eye(3)[Y],
            None,
            marks=LONG,
        ),
        (own_loss, None, FLAGS, "multilabel"),
    ],
)
def test_precision_recall_on_the_probe_and_all_validation_data(loss, activation, y, task, tmp_path):
    def build():
        model = keras.Sequential(
            [keras.Input((6,)), layers.Dense(y[0].size, activation, name="out")]
        )
        model.compile("adam", loss)
        return model

    data = {"x": X[:40], "y": y[:40], "validation_data": (X[40:], y[40:]), "epochs": 1}
    model, table = observed(tmp_path, build, data, task=task)
    scores = model(X).numpy()
    scores = (
        softmax(scores, axis=1)
        if isinstance(loss, keras.losses.CategoricalCrossentropy)
        else scores
    )
    written = summaries(tmp_path)
    for run, prefix, rows in (("train", "", slice(40)), ("validation", "val_", slice(40, N))):
        expected = pytest.approx(average_precision_score(y[rows], scores[rows]))
        assert table[3, "out", "output", f"{prefix}average_precision"] == expected
        assert float(written[run, "average_precision/out"][-1][1]) == expected


def test_validation_runs_each_example_once(tmp_path):
    seen = tf.Variable(0)

    class Counting(layers.Layer):
        def call(self, x):
            seen.assign_add(tf.shape(x)[0])
            return x

    model = stack(Counting())
    seen.assign(0)
    fit(model, ls.LayerStats(tmp_path), validation_data=(X[:50], Y[:50]))
    assert int(seen) == 2 * (N + 50)  # the probe puts back what it changes
    assert (12, "out", "output", "val_average_precision") in Table(tmp_path)


def test_log_dir_on_another_file_system():
    fit(stack(), ls.LayerStats("ram://runs/a"), epochs=1)
    assert set(ls.read("ram://runs")["run"]) == {"a/train"}
    assert Table("ram://runs").steps == [0, 6]
