"""What only Keras on TensorFlow meets under `run` and `auto`. The rest is in backends/engines."""

import sys

import keras
import keras_tuner
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tb_layerstats.attach import tf_keras
from tb_layerstats.attach.keras import attached
from tb_layerstats.attach.session import Session
from tests.backends.engines.other_engines import environment
from tests.backends.keras.models import LONG, LOSS, X, Y, fit, reset, stack
from tests.support import Table, our_warnings, quiet, run_python, start_python, summaries


class Logging(layers.Layer):
    def call(self, x):
        tf.summary.scalar("mean", tf.reduce_mean(x))
        return x


def test_the_stock_callback_keeps_its_logs_and_other_summaries_stay_off(tmp_path):
    def program(folder):
        reset()
        stock = keras.callbacks.TensorBoard(str(tmp_path / folder), update_freq=2)
        fit(stack(layers.Dense(8), Logging()), stock, validation_data=(X, Y))
        return repr(summaries(tmp_path / folder))

    wrote = []
    late = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: wrote.append(bool(tf.summary.scalar("late", 1, epoch)))
    )
    with quiet(), attached(Session(str(tmp_path / "ours"))):
        beside_ours = program("beside ours")
        fit(stack(Logging()), late, epochs=1)
    assert "batch_loss" in beside_ours and beside_ours == program("alone")
    assert Table(tmp_path / "ours" / "run").steps == [0, 6, 12]
    assert wrote == [False]
    assert not [tag for _, tag in summaries(tmp_path / "ours") if tag.endswith(("mean", "late"))]


@LONG
def test_nothing_is_measured_while_the_stock_callback_profiles(tmp_path):
    stock = keras.callbacks.TensorBoard(str(tmp_path / "stock"), profile_batch=(3, 5))
    with quiet(), attached(Session(str(tmp_path), {"schedule": ls.schedule.steps(2)})):
        fit(stack(), stock, epochs=1)
    assert Table(tmp_path / "run").steps == [0, 2, 5, 6]
    assert list((tmp_path / "stock").rglob("*.xplane.pb"))


@LONG
def test_keras_tuner_gives_each_trial_a_run(tmp_path):
    def build(choices):
        return stack(optimizer=tf.keras.optimizers.SGD(choices.Choice("rate", [0.5, 0.25])))

    with quiet(), attached(session := Session(str(tmp_path))):
        keras_tuner.GridSearch(build, "loss", directory=str(tmp_path / "tuner")).search(X, Y)
    rates = [Table(run.directory).over_time("learning_rate")[3] for run in session.runs]
    assert sorted(rates) == [0.25, 0.5]


def test_a_recorder_is_left_to_the_program_and_stopped_at_the_last_step(tmp_path):
    with quiet(), attached(session := Session(str(tmp_path), steps=3)):
        model = stack()
        recorder, weights = ls.Recorder(tmp_path / "own", model), model.trainable_weights
        for _ in range(3):
            recorder.observe(gradients := [tf.ones_like(each) for each in weights], weights)
            model.optimizer.apply(gradients, weights)
            recorder.step()
    assert [(run.is_adopted, run.state) for run in session.runs] == [(True, "at its last step")]
    assert Table(tmp_path).steps == [0, 1, 2, 3]


def test_a_recorder_has_its_model_only_until_it_is_closed(tmp_path):
    def update():
        weights = model.trainable_weights
        model.optimizer.apply([tf.ones_like(each) for each in weights], weights)

    with our_warnings() as said, attached(session := Session(str(tmp_path))):
        with ls.Recorder(tmp_path / "own", model := stack()) as recorder:
            update(), fit(model, epochs=1)
        assert not said and [run.is_adopted for run in session.runs] == [True]
        update(), fit(model, epochs=1)
    assert len(said) == 1 and "loop of its own" in said[0]
    assert [run.is_adopted for run in session.runs] == [True, False]
    del recorder  # It was alive all along, so its being closed is what counted.


@LONG
def test_legacy_keras_is_told_the_cure(tmp_path):
    old = pytest.importorskip("tf_keras")
    model = old.Sequential([old.layers.Dense(3, "softmax")])
    model.compile("sgd", LOSS)
    with our_warnings() as said, tf_keras.attached(Session(str(tmp_path))):
        model.fit(X, Y, verbose=0)
    assert len(said) == 1 and "TF_USE_LEGACY_KERAS" in said[0]
    assert int(model.optimizer.iterations) == 3


@LONG
def test_tensorflow_is_not_imported_on_another_back_end(tmp_path):
    program = """
import sys, keras, numpy as np
from tb_layerstats.attach.keras import attached
from tb_layerstats.attach.session import Session
x = np.eye(4)
with attached(Session(sys.argv[1])):
    model = keras.Sequential([keras.layers.Dense(4, "softmax")])
    model.compile("sgd", "categorical_crossentropy")
    model.fit(x, x, validation_data=(x, x), verbose=0)
assert "tensorflow" not in sys.modules
"""
    run_python("-c", program, tmp_path, env=environment("jax"))
    assert Table(tmp_path).steps == [0, 1]


@LONG
def test_the_command_names_a_loop_that_it_cannot_watch_although_warnings_are_off(tmp_path):
    program = (
        "import keras; weight = keras.Variable(1.0); "
        "keras.optimizers.SGD().apply([weight.value], [weight])"
    )
    python = sys.executable, "-W", "ignore", "-c", program
    command = "-m", "tb_layerstats", "run", "--steps", "5", "--", *python
    with start_python(*command, cwd=tmp_path, env=environment("torch")) as process:
        errors = " ".join(process.communicate()[1].split())
    assert process.returncode == 2
    assert "Nothing was recorded: this program trains a Keras model in a loop" in errors
