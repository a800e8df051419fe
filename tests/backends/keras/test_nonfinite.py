"""NaN and Inf are counted and traced to their source, and training goes on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tests.backends.keras.models import LONG, X, Y, assert_same_state, fit, reset, stack
from tests.support import Table, our_warnings, quiet, summaries


def test_one_nan_in_a_weight(tmp_path, capsys):
    model = stack()
    kernel = model.layers[0].kernel.numpy()
    kernel[0, 0] = np.nan
    model.layers[0].kernel.assign(kernel)
    with quiet():
        fit(model, ls.LayerStats(tmp_path))
    table = Table(tmp_path)
    assert table.steps == [0, 6, 12]
    assert table[0, "hidden", "kernel", "weight_nonfinite"] == 1
    assert table[0, "hidden", "kernel", "weight_std"] == pytest.approx(np.nanstd(kernel))
    assert table[0, "hidden", "output", "activation_nonfinite"] == len(X)
    assert summaries(tmp_path)["train", "weights/hidden/kernel"][0][1][:, 2].sum() == 47
    assert capsys.readouterr().out.count("NaN or Inf in hidden/kernel (Dense) at step 0") == 1


def test_one_nan_in_a_probe_example(tmp_path):
    x = X.copy()
    x[3, 0] = np.nan
    model = stack()
    with quiet():
        fit(model, ls.LayerStats(tmp_path, data=(x, Y)))
    table, rest = Table(tmp_path), np.delete(np.arange(len(X)), 3)
    hidden = model.layers[0](X[rest]).numpy()
    assert table[12, "hidden", "output", "activation_nonfinite"] == 8
    assert table[12, "hidden", "output", "activation_std"] == pytest.approx(hidden.std())
    expected = ls.estimators.Adaptive()(hidden, Y[rest])[0]
    assert table[12, "hidden", "output", "info_xt"] == pytest.approx(expected, abs=1e-4)


class Root(layers.Layer):
    """At zero its value is finite and its gradient is not."""

    def build(self, shape):
        self.square = self.add_weight(shape=(3,), initializer="ones", name="square")

    def call(self, x):
        return x + tf.reduce_sum(tf.sqrt(self.square))


def test_one_inf_in_a_gradient(tmp_path):
    model = stack(Root(name="root"))
    model.layers[0].square.assign([1, 0, 1])
    with quiet():
        fit(model, ls.LayerStats(tmp_path), batch_size=len(X), epochs=1)
    table = Table(tmp_path)
    assert table[1, "root", "square", "grad_nonfinite"] == 1
    assert table[1, "out", "kernel", "grad_nonfinite"] == 0
    assert summaries(tmp_path)["train", "gradients/root/square"][0][1][:, 2].sum() == 2


MARKED = X.copy()
MARKED[70, 0] = 1234  # in the fifth batch


class Overflows(layers.Layer):
    def call(self, x):
        return x * tf.exp(x / 2)


class BreaksBackward(layers.Layer):
    def call(self, x):
        @tf.custom_gradient
        def identity(x):
            return x, lambda up: up * tf.where(tf.reduce_max(tf.abs(x)) > 100, np.nan, 1.0)

        return identity(x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"jit_compile": True}, marks=LONG),
        pytest.param({"steps_per_execution": 4}, marks=LONG),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("middle", "x", "where"),
    [
        (Overflows, MARKED, "middle/output"),
        (BreaksBackward, MARKED, "first/"),
        pytest.param(
            layers.Identity, np.where(MARKED == 1234, np.nan, X), "the input batch", marks=LONG
        ),
    ],
    ids=["forward", "backward", "input"],
)
def test_check_numerics_names_the_step_and_the_source(middle, x, where, options, tmp_path):
    def train(*callbacks):
        reset()
        first = layers.Dense(6, kernel_initializer="identity", name="first")
        model = stack(first, middle(name="middle"), layers.Dense(4, name="last"), **options)
        fit(model, *callbacks, x=x, y=Y)
        return model

    with our_warnings() as said:
        model = train(ls.LayerStats(tmp_path, check_numerics=True, data=(X, Y)))
    (message,) = said
    assert f"step 5 has a non-finite gradient. It arose in {where}" in message
    table = Table(tmp_path)
    assert table.steps == [0, 5, 6, 12]
    layer = where.partition("/")[0] if "/" in where else ""
    assert table.layers("first_nonfinite_step") == [layer]
    (finding,) = ls.diagnose(tmp_path)
    assert (finding.rule, finding.layer, finding.step) == ("nonfinite", layer, 5)
    if not options:
        assert_same_state(model, train())


def test_terminate_on_nan_still_gets_its_record(tmp_path):
    x = np.where(MARKED == 1234, np.nan, X)
    callbacks = [ls.LayerStats(tmp_path), keras.callbacks.TerminateOnNaN()]
    with quiet():
        fit(stack(), *callbacks, x=x, y=Y)
    table = Table(tmp_path)
    assert table[table.steps[-1], "hidden", "kernel", "weight_nonfinite"] > 0
    assert table.steps[-1] in (5, 6)


def test_gradients_that_are_all_nan_have_no_global_norm(tmp_path):
    with our_warnings():
        fit(stack(), ls.LayerStats(tmp_path), x=X * np.nan, y=Y)
    table = Table(tmp_path)
    assert table[12, "hidden", "kernel", "grad_nonfinite"] == 48
    assert table.over_time("grad_global_norm") == {}
