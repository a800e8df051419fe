"""The trace on every back end of Keras. `assert_matches` checks its norms in all other cases."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerstats as ls
from tests.backends.keras.models import (
    BATCH,
    Classifier,
    X,
    Y,
    fit,
    long_except_on,
    only_on,
    reset,
    stack,
)
from tests.support import Table, quiet, summaries, traced


class OwnLosses(keras.callbacks.Callback):
    """Undoes the running mean, over batches of one size."""

    def __init__(self):
        super().__init__()
        self.losses = {}

    def on_train_batch_end(self, batch, logs=None):
        total = logs["loss"] * (batch + 1)
        self.losses[len(self.losses) + 1] = total - (self.total if batch else 0)
        self.total = total


def scheduled(**options):
    reset()
    rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.9)
    return stack(optimizer=keras.optimizers.SGD(rate), **options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.long),
        {"steps_per_execution": 3},
        pytest.param({"jit_compile": "xla", "steps_per_execution": 2}, marks=pytest.mark.long),
    ],
)
def test_each_step_has_its_own_loss_and_rate_also_after_a_second_fit(options, tmp_path):
    if options.get("jit_compile"):
        options = options | {"jit_compile": keras.backend.backend() != "torch"}
    truth, model = OwnLosses(), scheduled(**options)
    callback = ls.LayerStats(tmp_path, gradient_window=2, schedule=ls.schedule.epochs(4))
    with quiet():
        fit(model, callback, epochs=7)
        fit(model, callback, epochs=1)
    fit(scheduled(), truth, epochs=8)
    assert traced(tmp_path, "loss") == pytest.approx(truth.losses, rel=1e-4)
    rates = {step: 0.5 * 0.9 ** (step - 1) for step in truth.losses}
    assert traced(tmp_path, "learning_rate") == pytest.approx(rates, rel=1e-5)
    norms = traced(tmp_path, "grad_global_norm")
    measured = Table(tmp_path).over_time("grad_global_norm")
    assert list(norms) == list(rates) and len(measured) == 3
    assert {step: norms[step] for step in measured} == pytest.approx(measured, rel=1e-5)


@long_except_on("tensorflow")
def test_a_step_that_returns_its_own_loss_is_believed(tmp_path):
    reset()
    model = Classifier()
    first = keras.losses.sparse_categorical_crossentropy(Y[:BATCH], model(X[:BATCH]))
    fit(model, ls.LayerStats(tmp_path), epochs=1)
    assert traced(tmp_path, "loss")[1] == pytest.approx(
        ops.convert_to_numpy(first).mean(), rel=1e-5
    )


@only_on("tensorflow")
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_running_mean_under_another_name_is_undone_or_left_out(is_mixed, tmp_path):
    class Tracked(Classifier):
        def train_step(self, data):
            self.own.append(super().train_step(data)["loss"])
            self.tracker.update_state(self.own[-1])
            return {"loss": self.tracker.result() + 1 if is_mixed else self.tracker.result()}

    model = Tracked()
    vars(model).update(own=[], tracker=keras.metrics.Mean("elbo_loss"))
    model.run_eagerly = True
    fit(model, ls.LayerStats(tmp_path), epochs=1)
    expected = {} if is_mixed else dict(enumerate(map(float, model.own), 1))
    assert traced(tmp_path, "loss") == pytest.approx(expected)


@long_except_on("tensorflow", "jax")
def test_corrupt_batches_between_measurements_are_seen_and_measured(tmp_path):
    reset()
    x = np.random.default_rng(0).normal(size=(760 * BATCH, 6)).astype("float32")
    y = x[:, :3].argmax(axis=1)
    spoilt = slice(600 * BATCH, 603 * BATCH)
    x[spoilt], y[spoilt] = 20 * x[spoilt], (y[spoilt] + 1) % 3
    model = stack(layers.Dense(8, "relu", name="hidden"), optimizer=keras.optimizers.Adam(1e-2))
    with quiet():
        fit(model, ls.LayerStats(tmp_path), x=x, y=y, epochs=1)
    [found] = ls.diagnose(tmp_path)
    assert (found.rule, found.step) == ("spike", 601) and "bad batch" in found.evidence
    windows = Table(tmp_path).over_time("window")
    assert [step for step in windows if step > 512] == [672, 760]
    assert set(windows.values()) == {32}
    steps = range(601 - 48, 601 + 33)
    by_layer = [traced(tmp_path, "grad_norm", layer) for layer in ("hidden", "out")]
    whole = traced(tmp_path, "grad_global_norm")
    expected = [whole[step] for step in steps]
    assert [np.hypot(*(each[s] for each in by_layer)) for s in steps] == pytest.approx(
        expected, 1e-5
    )


@long_except_on("tensorflow")
def test_without_the_trace_nothing_of_it_is_written_or_left_from_an_earlier_run(tmp_path):
    fit(stack(), ls.LayerStats(tmp_path / "off", trace=False), epochs=1)
    assert ("train", "layerstats/trace") not in summaries(tmp_path / "off")
    for trace in (True, False):
        fit(stack(), ls.LayerStats(tmp_path / "both", trace=trace), epochs=1)
        assert len(traced(tmp_path / "both/train", "loss")) == 6 * trace
    assert len(traced(tmp_path / "both/earlier-1", "loss")) == 6


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_reported_loss_that_is_made_from_the_running_mean_is_absent(tmp_path, eager):
    class Doubling(keras.Sequential):
        def compute_metrics(self, *args, **kwargs):
            return {"loss": 2 * super().compute_metrics(*args, **kwargs)["loss"]}

    model = Doubling([keras.Input((6,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=eager)
    fit(model, ls.LayerStats(tmp_path), epochs=1)
    assert traced(tmp_path, "grad_global_norm") and not traced(tmp_path, "loss")
