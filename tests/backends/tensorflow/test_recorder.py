"""Hand-written loops."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tests.backends.keras import by_hand
from tests.backends.keras.models import (
    BATCH,
    LONG,
    Sampling,
    Subclassed,
    X,
    Y,
    assert_same_state,
    batches,
    fit,
    reset,
    stack,
)
from tests.backends.tensorflow.models import TapeGan, make_step, run_loop
from tests.support import Table, our_warnings, quiet, summaries

WRAPPERS = {
    "eager": lambda step: step,
    "traced": tf.function,
    "xla": lambda step: tf.function(step, jit_compile=True),
}


@pytest.mark.parametrize(
    "mode", [pytest.param("eager", marks=LONG), "traced", pytest.param("xla", marks=LONG)]
)
def test_the_records_are_the_callbacks(mode, tmp_path):
    options = {"data": (X, Y), "gradient_window": 4, "schedule": ls.schedule.steps(6)}
    reset()
    fit(stack(), ls.LayerStats(tmp_path / "fit", **options))
    reset()
    model = stack()
    with quiet(), ls.Recorder(tmp_path / "loop", model, batch_size=BATCH, **options) as recorder:
        run_loop(WRAPPERS[mode](make_step(model, recorder)), recorder)
    ours, theirs = Table(tmp_path / "loop"), Table(tmp_path / "fit")
    assert ours.epochs == theirs.epochs

    def comparable(table):  # a loop learns its epochs' length only as the first one ends
        return {k: v for k, v in table.cells.items() if k[3] not in ("logs/loss", "noise_scale")}

    assert comparable(ours) == pytest.approx(comparable(theirs), rel=1e-3, abs=1e-5)
    assert ours.over_time("logs/loss").keys() == {6, 12}
    assert [step for step, _ in summaries(tmp_path / "loop")[".", "epoch_loss"]] == [0, 1]


@pytest.mark.parametrize("mode", ["eager", "traced"])
def test_observing_a_loop_changes_nothing(mode, tmp_path):
    def train(observed):
        reset()
        model = stack(layers.Dense(8), layers.Dropout(0.2), layers.BatchNormalization(), Sampling())
        recorder = ls.Recorder(tmp_path, model, data=(X, Y)) if observed else None
        run_loop(WRAPPERS[mode](make_step(model, recorder)), recorder)
        if recorder:
            recorder.close()
        return model

    with quiet():
        assert_same_state(train(True), train(False))
    assert Table(tmp_path).over_time("window") == {6: 6, 12: 6}


@pytest.mark.parametrize("mode", ["traced", pytest.param("xla", marks=LONG)])
def test_a_trace_outlives_a_recorder_that_is_dropped_inside_a_window(mode, tmp_path):
    def train(observed):
        reset()
        model = stack()
        recorder = ls.Recorder(tmp_path, model, gradient_window="epoch") if observed else None
        step = WRAPPERS[mode](make_step(model, recorder and weakref.proxy(recorder)))
        step(X[:BATCH], Y[:BATCH])
        del recorder
        gc.collect()
        step(X[:BATCH], Y[:BATCH])
        return model.get_weights()[0]

    np.testing.assert_allclose(train(True), train(False), atol=1e-5)


def test_a_model_that_the_first_step_builds(tmp_path):
    reset()
    model = Subclassed()
    model.compile("adam", "sparse_categorical_crossentropy")
    with quiet(), ls.Recorder(tmp_path, model, data=(X, Y)) as recorder:
        run_loop(tf.function(make_step(model, recorder)), recorder)
    table = Table(tmp_path)
    assert table[0, "first", "bias", "weight_norm"] == 0
    assert table.layers("info_xt", 0) == table.layers("info_xt", 12) != []


class Line(tf.Module):
    def __init__(self):
        super().__init__(name="line")
        self.slope, self.offset = tf.Variable(tf.ones([6, 1])), tf.Variable(0.0)

    def __call__(self, x):
        return x @ self.slope + self.offset


@pytest.mark.parametrize("given", ["module", "variables"])
def test_a_module_or_plain_variables(given, tmp_path):
    line, stacked = Line(), []
    subject = line if given == "module" else [line.slope, line.offset]
    with quiet(), ls.Recorder(tmp_path, subject, data=X if given == "module" else None) as recorder:
        for x, y in batches() * 7:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((line(x)[:, 0] - y) ** 2)
            gradient = tape.gradient(loss, line.slope)
            recorder.observe([gradient], [line.slope])
            line.slope.assign_sub(0.01 * gradient)
            stacked.append(np.float64(gradient))
            recorder.step()
    table = Table(tmp_path)
    assert (table.steps, len(table.tensors("weight_norm"))) == ([0, 32, 42], 2)
    (slope,) = table.tensors("grad_norm", 32)
    assert slope == {"module": ("line", "slope"), "variables": ("variables", "Variable")}[given]
    for statistic, value in by_hand.gradient_statistics(stacked[:32]).items():
        assert table[(32, *slope, statistic)] == pytest.approx(value, rel=1e-4)
    if given == "module":
        assert table[42, "line", "output", "activation_std"] == pytest.approx(np.std(line(X)))


def test_two_models_with_their_own_data_and_pace(tmp_path):
    gan, stacked = TapeGan(), {"generator": [], "critic": []}
    models = {"generator": gan.generator, "critic": gan.critic}
    data = {"generator": X[:, :2], "critic": X}

    def update(name, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(gan.critic(gan.generator(x[:, :2])) - gan.critic(x)))
        variables = models[name].trainable_weights
        gradients = tape.gradient(loss, variables)
        optimizer = gan.c_optimizer if name == "critic" else gan.g_optimizer
        recorder.observe(gradients, variables, optimizer)
        optimizer.apply(gradients, variables)
        return gradients[0]

    critic, generator = (tf.function(lambda x, n=n: update(n, x)) for n in ("critic", "generator"))
    with (
        quiet(),
        ls.Recorder(tmp_path, models, data=data, schedule=ls.schedule.steps(6)) as recorder,
    ):
        for index, (x, _) in enumerate(batches() * 2):
            stacked["critic"] += [critic(x), critic(-x)]
            stacked["generator"] += [generator(x)] if index % 3 == 0 else []
            recorder.step()
    table = Table(tmp_path)
    assert table.layers("activation_mean") == ["generator/dense", "critic/dense", "critic/score"]
    assert table[12, "", "", "window"] == 12
    assert table[12, "generator/dense", "kernel", "window"] == 2
    for name, gradients in stacked.items():
        expected = by_hand.gradient_statistics(list(np.float64(gradients[len(gradients) // 2 :])))
        for statistic, value in expected.items():
            assert table[12, f"{name}/dense", "kernel", statistic] == pytest.approx(value, rel=1e-4)


def test_record_now_resume_and_an_error_in_the_loop(tmp_path):
    model = stack()
    with pytest.raises(ZeroDivisionError), ls.Recorder(tmp_path, model) as recorder:
        run_loop(make_step(model, recorder), recorder, epochs=1)
        recorder.step()
        recorder.record()
        recorder.step()
        raise ZeroDivisionError
    assert Table(tmp_path).steps == [0, 6, 7]
    with ls.Recorder(tmp_path, model, initial_step=model.optimizer.iterations) as recorder:
        run_loop(make_step(model, recorder), recorder, epochs=1)
    assert Table(tmp_path).epochs == {0: 0, 6: 1, 12: 2}


def test_misuse_is_explained(tmp_path):
    model = stack()
    with pytest.raises(TypeError, match="Expected a Keras 3 model"):
        ls.Recorder(tmp_path, "model")
    with pytest.raises(ValueError, match="cannot run on the probe's examples"):
        ls.Recorder(tmp_path, model, data=X[:, :2])
    with ls.Recorder(tmp_path, model) as recorder:
        with pytest.raises(ValueError, match="one gradient, or None, for each variable"):
            recorder.observe([None], model.weights)
        with pytest.raises(RuntimeError, match="Call it from the Python loop"):
            tf.function(recorder.step)()
        with our_warnings() as said:
            recorder.observe([tf.constant(1.0)], [tf.Variable(1.0)])
        assert ["none of the Recorder's models" in message for message in said] == [True]
    with pytest.raises(RuntimeError, match="closed Recorder"):
        recorder.step()


def test_a_loop_that_never_calls_observe_is_told_once(tmp_path):
    model = stack()
    with our_warnings() as said, ls.Recorder(tmp_path, model) as recorder:
        for _ in range(100):
            recorder.step()
    assert ["observe(" in message for message in said] == [True]


def test_a_loop_with_loss_scaling(tmp_path):
    def train(folder, optimizer):
        reset()
        model = stack(optimizer=optimizer)
        with ls.Recorder(tmp_path / folder, model) as recorder:
            run_loop(tf.function(make_step(model, recorder)), recorder)
        return Table(tmp_path / folder).cells

    scaled = train("scaled", keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()))
    assert scaled == pytest.approx(train("plain", keras.optimizers.SGD()), rel=1e-4, abs=1e-7)


@pytest.mark.long
def test_a_traced_step_can_later_be_called_under_xla(tmp_path):
    model = stack()
    with quiet(), ls.Recorder(tmp_path, model, gradient_window=3) as recorder:
        step = tf.function(make_step(model, recorder))
        run_loop(step, recorder, 1)
        run_loop(tf.function(step, jit_compile=True), recorder, 2)
    assert Table(tmp_path).over_time("window") == {6: 3, 12: 3, 18: 3}
