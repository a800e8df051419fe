"""The −inf of a mask under `fit()`. tests/backends/torch/test_masks.py tries the rule further."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import tb_layerstats as ls
from tests.backends.keras.models import X, Y, long_except_on, reset
from tests.support import Table, our_warnings, quiet


def cross_entropy(y, scores):
    """On JAX, Keras's own multiplies −inf by 0."""
    chosen = ops.reshape(ops.cast(y, "int32"), (-1, 1))
    return -ops.take_along_axis(ops.log_softmax(scores), chosen, axis=1)


def fitted(log_dir, *ending, y=Y):
    reset()
    mask = layers.Lambda(lambda x: ops.add(x, np.array([0, 0, 0, -np.inf], "f4")), name="mask")
    model = keras.Sequential([keras.Input((6,)), layers.Dense(4, name="dense"), mask, *ending])
    model.compile("adam", cross_entropy)
    callback = ls.LayerStats(log_dir, check_numerics=True)
    model.fit(X, y, batch_size=16, shuffle=False, callbacks=[callback], verbose=0)
    return [(finding.rule, finding.layer) for finding in ls.diagnose(log_dir)]


@long_except_on("tensorflow")
def test_masked_classes_are_healthy(tmp_path, capsys):
    with quiet():
        assert fitted(tmp_path) == []
    assert "NaN or Inf" not in "".join(capsys.readouterr())
    assert Table(tmp_path).layers("average_precision") == ["mask"]


@pytest.mark.long
def test_a_mask_is_not_blamed_for_a_later_layers_nan(tmp_path):
    root = layers.Lambda(lambda x: ops.sqrt(x - 2), name="root")
    with our_warnings() as said:
        assert fitted(tmp_path, layers.Softmax(), root) == [("nonfinite", "root")]
    assert "It arose in root/output" in said[0]
