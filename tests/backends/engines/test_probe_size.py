"""A probe does no more work than its model's shapes allow, and than its scores are good for."""

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerstats as ls
from tb_layerstats.backends.keras.probe import heads
from tb_layerstats.backends.keras.probe.examples import TensorExamples
from tb_layerstats.core import examples
from tb_layerstats.storage.logdir import load_folder
from tests.backends.keras.models import BATCH, LOSS, N, X, Y, fit, long_except_on, only_on, stack
from tests.support import Table, quiet

VALUES = 8 + 3
"""Of one example in `stack()`."""
ORDER = np.argsort(Y)
SIZES = {
    "what is affordable": (40, {"exclude": "hidden"}, 40),
    "as asked": (1, {"probe_size": 50}, 50),
    "ten a class": (1, {}, 30),
    "one batch": (1, {"task": "regression"}, BATCH),
}


@pytest.mark.parametrize(
    "case",
    [
        "what is affordable",
        pytest.param("as asked", marks=long_except_on("tensorflow")),
        pytest.param("ten a class", marks=pytest.mark.long),
        pytest.param("one batch", marks=pytest.mark.long),
    ],
)
def test_the_size_follows_from_the_shapes(case, tmp_path, monkeypatch):
    affordable, options, size = SIZES[case]
    monkeypatch.setattr(examples, "_VALUES", affordable * VALUES)
    model = stack()
    with quiet():
        fit(model, ls.LayerStats(tmp_path, write_graph=False, **options), epochs=1)
    table = Table(tmp_path)
    assert table.over_time("probe_size") == {0: size, 6: size}
    right = model.predict_on_batch(X[:size]).std()
    assert table[6, "out", "output", "activation_std"] == pytest.approx(right, 1e-4)


@pytest.mark.parametrize("labels", [np.arange(600) // 200, np.arange(600) % 3])
def test_a_part_of_the_given_data_has_every_class(labels):
    [chosen] = TensorExamples.read((np.zeros((600, 1)), labels), 1024).subset(100).batches
    assert chosen.size == 100 and np.bincount(chosen.y, minlength=3).min() > 20


@only_on("tensorflow")
def test_replay_measures_the_examples_that_training_did(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_VALUES", 40 * VALUES)
    callback = ls.LayerStats(tmp_path / "live", data=(X[ORDER], Y[ORDER]), snapshots=True)
    with quiet():
        fit(stack(), callback, epochs=1)
        monkeypatch.undo()
        ls.Replay(tmp_path / "live").measure(tmp_path / "again")
    live, again = Table(tmp_path / "live"), Table(tmp_path / "again")
    assert again.over_time("probe_size") == {0: 40, 6: 40}
    for statistic in ("activation_std", "info_xt", "info_ty"):
        series = live.over_time(statistic, "hidden", "output")
        assert again.over_time(statistic, "hidden", "output") == series != {}


@long_except_on("tensorflow")
def test_scores_that_are_too_many_to_rank_stay_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "MAX_CLASSES", 10)
    monkeypatch.setattr(heads, "EXACT_SCORES", 1000)
    monkeypatch.setattr("tb_layerstats.backends.keras.probe.scores.MOST_VALUES", 200)
    fetched, scored = [], heads.KerasHead.scored
    monkeypatch.setattr(
        heads.KerasHead,
        "scored",
        lambda head, *parts: fetched.append(parts[2].shape[0]) or scored(head, *parts),
    )
    ids = np.random.default_rng(0).integers(20, size=(N, 5))
    hidden = [layers.Embedding(20, 4), layers.Dense(20, "softmax", name="out")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *hidden])
    model.compile("sgd", LOSS)
    with quiet():
        callback = ls.LayerStats(tmp_path, write_graph=False)
        fit(model, callback, x=ids, y=ids, epochs=1, validation_data=(ids, ids))
    table = Table(tmp_path)
    assert fetched == [2] * 3  # The study of the task reads these, in its preview and each record.
    assert not table.tensors("average_precision") + table.tensors("val_average_precision")
    assert (6, "out", "output", "activation_std") in table
    notes = load_folder(str(tmp_path / "train")).moments[-1].notes
    assert sum(note.startswith("Precision-recall is absent") for note in notes) == 1
