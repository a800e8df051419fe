"""Past the memory budget, windows hold sketches and step 0 is measured before the first update."""

import contextlib
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD, Adam, LossScaleOptimizer

import tb_layerstats as ls
from tb_layerstats import memory
from tb_layerstats.backends.keras.model.walk import KerasWeight
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe import scores
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.heads import KerasHead
from tb_layerstats.core import variables
from tb_layerstats.stats import variable_sketch
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.metadata import histogram_tag
from tb_layerstats.storage.read_back import read_back
from tests.backends.engines.test_on_device import reduced_on_the_device
from tests.backends.keras import by_hand
from tests.backends.keras.models import (
    LONG,
    LOSS,
    PADDED,
    Sampling,
    X,
    Y,
    assert_same_state,
    batches,
    fit,
    long_except_on,
    only_on,
    reset,
    stack,
)
from tests.support import Table, quiet, summaries

WIDE = ("wide", "kernel")


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    """A kernel of 700 × 800 then needs a sketch, in five pieces."""
    monkeypatch.setattr(memory, "LEAST", 8_000_000)
    monkeypatch.setattr(memory, "SHARE_OF_PEAK", 0)
    monkeypatch.setattr(memory, "host_usage", lambda: memory.Usage(10**9, 10**9))
    monkeypatch.setattr(variable_sketch, "_PIECES", (1 << 17, 1 << 17))
    monkeypatch.setattr(variable_sketch, "_SHIFTS", 1 << 16)


def wide(dtype=None, is_noisy=True, **options):
    hidden = [layers.Dense(700, "tanh"), layers.Dense(800, "tanh", name="wide", dtype=dtype)]
    return stack(*hidden, *[Sampling()] * is_noisy, **{"optimizer": Adam(1e-4)} | options)


def embedding(**options):
    hidden = [layers.Embedding(7000, 81, name="table"), layers.GlobalAveragePooling1D()]
    return stack(*hidden, shape=(7,), dtype="int32", optimizer=SGD(1.0), **options)


def trained(build, *callbacks, **arguments):
    reset()
    fit(model := build(), *callbacks, **{"epochs": 1} | arguments)
    return model


def notes(folder):
    return {note for each in read_back(str(folder / "train")).records for note in each.moment.notes}


CASES = {
    "dense": (wide, {}),
    "sparse": (embedding, {"x": PADDED * 350, "y": Y}),
    "scaled": (lambda: wide(optimizer=LossScaleOptimizer(Adam(1e-4))), {}),
    "accumulated": (lambda: wide(optimizer=SGD(0.1, gradient_accumulation_steps=3)), {}),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("dense", marks=long_except_on("tensorflow", "torch")),
        pytest.param("sparse", marks=[LONG, only_on("tensorflow")]),
        pytest.param("scaled", marks=LONG),
        pytest.param("accumulated", marks=LONG),
    ],
)
def test_sketches_give_the_numbers_by_hand_and_change_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(KerasWeight, "keep", None)
    (build, data), stacked = CASES[name], by_hand.Stacked()
    with quiet():
        model = trained(build, ls.LayerStats(tmp_path, write_graph=False), **data)
    assert_same_state(model, trained(build, stacked, **data))
    table, large = Table(tmp_path), ("table", "embeddings") if name == "sparse" else WIDE
    by_hand.assert_matches(table, stacked, rel=0.02)
    assert table.steps == [0, 6] and table.tensors("activation_mean", 0)
    assert table.tensors("grad_sketched") == [large]
    last = stacked.updates[large][-1][1]
    assert table[(6, *large, "grad_std")] == pytest.approx(last.std(), rel=1e-4)
    [(_, buckets)] = summaries(tmp_path)["train", histogram_tag("gradient", *large)]
    assert buckets[:, 2] == pytest.approx(np.histogram(last, 30)[0], abs=5)
    assert variables.SKETCHED in notes(tmp_path)


def assert_close(ours, exact, step=6):
    assert ours.tensors("grad_sketched", step) and not exact.tensors("grad_sketched", step)
    for key, value in exact.cells.items():
        if key[0] == step and key[3] != "noise_scale":
            assert ours[key] == pytest.approx(value, rel=0.02, abs=1e-6), key


@LONG
@pytest.mark.parametrize(
    "name",
    [
        "bfloat16",
        pytest.param("xla", marks=only_on("tensorflow")),
        pytest.param("sparse xla", marks=only_on("tensorflow")),
    ],
)
def test_one_trace_gives_sketches_and_copies(name, tmp_path, monkeypatch):
    """The budget is known only after the step has been traced."""
    build = {
        "bfloat16": lambda: wide("bfloat16", False, optimizer=SGD(0.1)),
        "xla": lambda: wide(None, False, jit_compile=True),
        "sparse xla": lambda: embedding(jit_compile=True),
    }[name]
    data = CASES["sparse"][1] if "sparse" in name else {}
    with quiet():
        trained(build, ls.LayerStats(tmp_path / "sketched", write_graph=False), **data)
        monkeypatch.setattr(memory, "SHARE_OF_PEAK", 1)
        trained(build, ls.LayerStats(tmp_path / "exact", write_graph=False), **data)
    exact = Table(tmp_path / "exact")
    assert_close(Table(tmp_path / "sketched"), exact)
    assert (WIDE in exact.tensors("lost_update_fraction")) == (name == "bfloat16")


@LONG
def test_a_measurement_that_was_not_foreseen_has_the_last_gradients_norm(tmp_path):
    stacked = by_hand.Stacked()
    trained(wide, stacked, ls.LayerStats(tmp_path, write_graph=False), x=(b for b in batches()))
    table, gradients = Table(tmp_path), [each[1] for each in stacked.updates[WIDE]]
    expected = by_hand.gradient_statistics(gradients)
    for statistic in ("grad_norm", "grad_mean_norm", "grad_snr"):
        assert table[(6, *WIDE, statistic)] == pytest.approx(expected[statistic], rel=0.02)
    assert WIDE not in table.tensors("grad_std") + table.tensors("update_ratio")
    assert variables.NOT_FORESEEN in notes(tmp_path)


@LONG
@pytest.mark.parametrize("free", [0, 10**9])
def test_an_accelerator_has_room_only_once_an_update_has_shown_it(free, tmp_path):
    stacked = by_hand.Stacked()
    with reduced_on_the_device(True) as patch, quiet():
        patch.setattr(type(primitives().ops), "usage", lambda *_: memory.Usage(0, 10**8, free))
        callback = ls.LayerStats(tmp_path, write_graph=False, include=["wide/kernel", "out/bias"])
        trained(wide, stacked, callback)
    table, gradients = Table(tmp_path), [each[1] for each in stacked.updates[WIDE]]
    expected = by_hand.gradient_statistics(gradients[1:])
    assert table[6, "", "", "window"] == 5
    assert table[(6, *WIDE, "grad_norm")] == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert (variables.NO_ROOM in notes(tmp_path)) == (not free)
    if free:
        assert table[(6, *WIDE, "grad_snr")] == pytest.approx(expected["grad_snr"], rel=0.02)
        before, after = (stacked.weights[step][WIDE] for step in (5, 6))
        ratio = np.linalg.norm(after - before) / np.linalg.norm(before)
        assert table[(6, *WIDE, "update_ratio")] == pytest.approx(ratio, rel=0.02)
    else:
        assert not table.tensors("grad_snr")


class BuiltLate(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.chain = [layers.Dense(700), layers.Dense(800, name="wide"), Sampling()]
        self.chain += [layers.BatchNormalization(name="norm"), layers.Dense(3, "softmax")]

    def call(self, x, training=False):
        for layer in self.chain:
            x = layer(x)
        return x


def built_late():
    model = BuiltLate()
    model.compile("sgd", LOSS)
    return model


def own_loop(folder):
    import tensorflow as tf

    reset()
    model, recorder = built_late(), None
    if folder:
        recorder = ls.Recorder(folder, model, data=(X[:16], Y[:16]))

    @tf.function(autograph=False)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)
        if recorder:
            recorder.observe(gradients, model.trainable_weights, model.optimizer)
        model.optimizer.apply(gradients, model.trainable_weights)

    with recorder or contextlib.nullcontext():
        for x, y in batches():
            step(x, y)
            if recorder:
                recorder.step()
    return model


@LONG
@pytest.mark.parametrize("loop", ["fit", pytest.param("own", marks=only_on("tensorflow"))])
def test_step_0_of_a_model_that_is_built_late(loop, tmp_path):
    def train(folder):
        if loop == "own":
            return own_loop(folder)
        return trained(built_late, *([ls.LayerStats(folder, write_graph=False)] if folder else []))

    with quiet():
        assert_same_state(train(tmp_path), train(None))
    reset()
    (model := BuiltLate())(X[:16])
    table, kernel = Table(tmp_path), model.chain[1].get_weights()[0]
    assert table[(0, *WIDE, "weight_norm")] == pytest.approx(np.linalg.norm(kernel), rel=1e-5)
    assert table[0, "norm", "moving_mean", "weight_norm"] == 0
    outputs = keras.ops.convert_to_numpy(model.chain[1](model.chain[0](X[:16])))
    assert table[0, "wide", "output", "activation_std"] == pytest.approx(outputs.std(), rel=1e-4)
    assert table[0, "", "", "probe_size"] == 16 and table.tensors("grad_sketched") == [WIDE]


def test_of_huge_scores_the_study_gets_some_positions(monkeypatch):
    monkeypatch.setattr(scores, "MOST_VALUES", 40_000)
    values = np.random.default_rng(0).random((2, 12, 10_000), np.float32)
    targets = np.arange(24).reshape(2, 12)
    output = SimpleNamespace(shape=values.shape[1:])
    head = KerasHead(output, "multiclass", True, None, False, 0, 0, -1)
    asking = scores.ProbeScores(Reducer(), examples=1000, takes_all=False)
    found = asking.ask(head, Batch(targets, targets), values, None)()
    assert found.is_partial and found.targets.tolist() == [[0, 3, 6, 9]]
    np.testing.assert_array_equal(found.scores, values[:1, ::3])
