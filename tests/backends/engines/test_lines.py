"""The lines that a Keras program's run stores. A comment names the sites that each line is."""

import contextlib
import pickle
import re
from pathlib import Path

import keras
import pytest
from keras import layers, ops

import tb_layerstats as ls
from tb_layerstats.attach.keras import attached
from tb_layerstats.attach.session import Session
from tb_layerstats.backends.keras.sources import syntax
from tb_layerstats.storage.logdir import load_runs
from tb_layerstats.task import sources
from tests.backends.keras.models import LONG, LOSS, X, Y, long_except_on, only_on
from tests.support import quiet

TEXT = Path(__file__).read_text(encoding="utf-8").splitlines()


def lines_in(folder):
    """The label in the comment of each site's line, by the site and its subject."""
    [history] = load_runs(folder)
    stored = sources.decoded(history.records[-1].layout.sources)
    assert {Path(line.file).name for line in stored.lines} == {"test_lines.py"}
    labels = [re.sub(".*# ", "", TEXT[line.number - 1]) for line in stored.lines]
    return {
        (site, subject): labels[index]
        for site, subjects in stored.sites.items()
        for subject, index in subjects.items()
    }


def watching(folder, is_auto):
    """A context for the program, and its callbacks."""
    if is_auto:
        return attached(Session(str(folder))), []
    return contextlib.nullcontext(), [ls.LayerStats(folder)]


class Block(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.inner = layers.Dense(6, kernel_initializer="he_normal", name="inner")  # inner made
        self.twice = layers.Dense(6, name="twice")

    def call(self, x):
        x = self.inner(x)  # inner called
        x = self.twice(ops.stop_gradient(x))  # cut
        x = self.twice(x)
        return ops.sqrt(x * x + 1)  # root


class Net(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.block = Block()  # block made
        self.out = layers.Dense(3, name="out")

    def call(self, x):
        x = self.out(self.block(x))  # block called
        return ops.softmax(x)  # softmax


def entropy(y, chances):
    logarithms = ops.log(chances)  # log
    return -ops.one_hot(ops.cast(y[:, 0], "int32"), 3) * logarithms  # loss


@pytest.mark.parametrize(
    "is_auto",
    [pytest.param(True, marks=long_except_on("tensorflow")), pytest.param(False, marks=LONG)],
)
def test_a_subclass_with_a_loss_of_its_own(is_auto, tmp_path):
    context, callbacks = watching(tmp_path, is_auto)
    with quiet(), context:
        model = Net()
        optimizer = keras.optimizers.SGD()  # optimizer
        model.compile(optimizer, entropy)  # compile
        optimizer.learning_rate.assign(0.02)  # rate
        model.fit(X, Y[:, None], verbose=0, callbacks=callbacks)  # fit
    found = lines_in(tmp_path)
    anyhow = {
        ("called", "block"): "block called",
        ("called", "block/inner"): "inner called",
        ("called", "block/twice"): None,
        ("cut", "block/inner"): "cut",
        ("nan", "block"): "root",
        ("nan", "entropy"): "log",
        ("steep", ""): "root",
        ("unsafe", ""): None,
        ("activation", "softmax"): "softmax",
        ("loss", "entropy"): "loss",
        ("update", ""): "compile",
        ("rate", ""): "rate",
        ("weights", "out"): None,
        ("data", ""): "fit",
        ("validation", ""): None,
        ("made", "net"): None,
    }
    made = {
        ("made", "block"): "block made",
        ("weights", "block/inner"): "inner made",
        ("optimizer", ""): "optimizer",
    }
    expected = anyhow | (made if is_auto else dict.fromkeys(made))
    assert {key: found.get(key) for key in expected} == expected


@LONG
def test_a_functional_model_that_is_loaded_frozen_and_saved(tmp_path):
    def base():
        return keras.Sequential([keras.Input((6,)), layers.Dense(6, name="dense")], name="base")

    def build():
        first = base()
        first.load_weights(tmp_path / "base.weights.h5")  # loaded
        first.trainable = False  # frozen
        x = first(inputs := keras.Input((6,)))  # base called
        x = layers.Dense(6, trainable=False, dtype="bfloat16", name="fixed")(x)  # fixed
        cell = layers.GRU(3, kernel_initializer="he_normal", name="gru")  # gru made
        x = cell(x[:, None])  # gru called
        x = ops.sqrt(x**2 + 1)  # root
        return keras.Model(inputs, ops.sigmoid(x), name="model")  # sigmoid

    base().save_weights(tmp_path / "base.weights.h5")
    with quiet(), attached(Session(str(tmp_path))):
        model = build()
        rate = keras.optimizers.schedules.CosineDecay(0.1, 10)  # schedule
        loss = keras.losses.SparseCategoricalCrossentropy()  # loss
        model.compile(keras.optimizers.SGD(rate), loss)
        model.fit(X, Y, validation_split=0.2, verbose=0)  # fit
        copy = pickle.loads(pickle.dumps(model))
    assert copy(X).shape == (len(X), 3)
    assert vars(model.layers[2]).keys() == vars(build().layers[2]).keys()
    expected = {
        ("weights", "base/dense"): "loaded",
        ("frozen", "base/dense"): "frozen",
        ("called", "base/dense"): None,
        ("called", "base"): "base called",
        ("frozen", "fixed"): "fixed",
        ("precision", "fixed"): "fixed",
        ("called", "gru"): "gru called",
        ("weights", "gru/gru_cell"): "gru made",
        ("activation", "sigmoid"): "sigmoid",
        ("steep", ""): "root",
        ("rate", ""): "schedule",
        ("loss", "SparseCategoricalCrossentropy"): "loss",
        ("validation", ""): "fit",
    }
    found = lines_in(tmp_path)
    assert {key: found.get(key) for key in expected} == expected


@LONG
def test_under_the_one_line_only_a_compile_that_must_have_run_counts(tmp_path):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(3, "softmax")])
    model.compile("sgd", LOSS)
    if not model.built:
        model.compile("adam", LOSS)
    model.fit(X, Y, verbose=0, callbacks=[ls.LayerStats(tmp_path)])  # fit
    assert set(lines_in(tmp_path).values()) == {"fit"}


@LONG
@only_on("tensorflow")
def test_a_step_with_two_optimizers_under_autograph(tmp_path):
    import tensorflow as tf

    with quiet(), attached(Session(str(tmp_path))):
        model = Net()
        model(X)
        first = keras.optimizers.SGD()  # first
        second = keras.optimizers.SGD()
        recorder = ls.Recorder(tmp_path, model)

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x) ** 2)  # loss
            weights = model.block.twice.kernel, model.out.kernel
            gradients = tape.gradient(loss, weights)
            recorder.observe(gradients[:1], weights[:1], first)
            first.apply(gradients[:1], weights[:1])
            recorder.observe(gradients[1:], weights[1:], second)
            second.apply(gradients[1:], weights[1:])  # second applies

        with recorder:
            step(X)
            recorder.step()
    found = lines_in(tmp_path)
    assert found["optimizer", "block/twice"] == "first"
    assert found["update", "out"] == "second applies"
    assert found["loss", ""] == "loss"
    assert ("optimizer", "") not in found


class Residual(keras.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(8), layers.Dense(6)

    def call(self, x):
        return x + self.down(self.up(x))


class Faulty(keras.Model):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.block, self.out = fault, Residual(), layers.Dense(3, "softmax")

    def call(self, x):
        h = self.block(x)  # unused
        if self.fault == "mixed":
            h = h - ops.mean(h, 0)
        return self.out(x if self.fault == "unused" else h)  # mixed


class Stopped(Faulty):
    def call(self, x):
        x = self.block(x)
        x = ops.stop_gradient(x)  # stopped
        return self.out(x)


@LONG
@pytest.mark.parametrize(
    ("kind", "fault", "rule"),
    [
        (Stopped, "stopped", "no_gradient"),
        (Faulty, "unused", "no_gradient"),
        (Faulty, "mixed", "examples_mix"),
    ],
)
@only_on("tensorflow")
def test_a_fault_after_a_block_is_not_blamed_on_a_sound_layer(kind, fault, rule, tmp_path):
    with quiet(), attached(Session(str(tmp_path))):
        (model := kind(fault)).compile("sgd", LOSS)
        model.fit(X, Y, verbose=0)
    [source] = [each.source for each in ls.diagnose(tmp_path) if each.rule == rule]
    assert TEXT[int(source.rpartition(":")[2]) - 1].endswith(f"# {fault}")


def test_a_schedule_that_ignores_the_present_rate_sets_its_own():
    def fixed(epoch, rate):
        return 0.1

    assert not syntax.scope_of(fixed).reads("rate")
    assert syntax.scope_of(lambda epoch, rate: rate / 2).reads("rate")
