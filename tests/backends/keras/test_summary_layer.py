import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tb_layerstats as ls
from tests.backends.keras.models import LONG, PADDED, X, Y, assert_same_state, fit, reset, stack
from tests.backends.tensorflow.models import make_step, run_loop
from tests.support import Table, quiet, summaries


def watched(**options):
    reset()
    return stack(ls.SummaryLayer(name="seen"), layers.Dense(4), **options)


@pytest.mark.parametrize(
    "how",
    [
        "fit",
        pytest.param("xla", marks=LONG),
        pytest.param("eager fit", marks=LONG),
        "eager loop",
        "traced loop",
    ],
)
def test_it_logs_trainings_own_last_batch(how, tmp_path):
    model = watched(jit_compile=how == "xla", run_eagerly=how == "eager fit")
    with quiet():
        if how.endswith("loop"):
            with ls.Recorder(tmp_path / "train", model) as recorder:
                step = make_step(model, recorder)
                run_loop(tf.function(step) if how == "traced loop" else step, recorder)
        else:
            fit(model, ls.LayerStats(tmp_path), validation_data=(-X, Y))
    written, batch = summaries(tmp_path), np.float64(X[-16:])
    means = dict(written["train", "seen/mean"])
    assert means == pytest.approx({6: batch.mean(), 12: batch.mean()})
    assert Table(tmp_path)[12, "seen", "output", "training_mean"] == pytest.approx(batch.mean())
    counts = written["train", "seen/histogram"][-1][1][:, 2]
    np.testing.assert_array_equal(counts, np.histogram(batch, 30)[0])


def test_it_changes_no_weight(tmp_path):
    model = watched()
    fit(model, ls.LayerStats(tmp_path))
    reset()
    plain = stack(layers.Dense(4))
    fit(plain)
    assert_same_state(model, plain)


def test_it_is_an_identity_that_keeps_masks_and_structure():
    layer, embedded = ls.SummaryLayer(), layers.Embedding(20, 2, mask_zero=True)(PADDED)
    np.testing.assert_array_equal(layer(embedded)._keras_mask, PADDED != 0)
    pair = layer({"a": tf.constant([1.5], tf.float64), "b": tf.constant([2])})
    assert (pair["a"].dtype, pair["b"].dtype, layer.weights) == (tf.float64, tf.int32, [])


def test_it_saves_loads_and_exports(tmp_path):
    model = watched()
    fit(model, ls.LayerStats(tmp_path / "logs"), epochs=1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert isinstance(loaded.get_layer("seen"), ls.SummaryLayer)
    model.export(str(tmp_path / "exported"), verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    np.testing.assert_allclose(exported.serve(X), loaded(X), rtol=1e-6)
