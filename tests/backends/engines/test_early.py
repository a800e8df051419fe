"""Every Keras engine announces what is certain in the first steps, and keeps to a limit."""

import keras
import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.core.limit import StepLimit
from tests.core.test_ending import texts
from tests.support import Table


class Stopped(BaseException):
    pass


def stop():
    raise Stopped


def test_a_finding_comes_in_the_first_steps_and_the_run_ends_at_its_limit(tmp_path, capsys):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "softmax", name="out")])
    model.compile("sgd", "mse", steps_per_execution=2)
    x, heard = np.random.default_rng(0).normal(size=(640, 4)).astype("float32"), []
    callback = ls.LayerStats(tmp_path, on_finding=lambda finding: heard.append(finding.rule))
    callback._limit = StepLimit(9, stop)
    with pytest.raises(Stopped):
        model.fit(x, x[:, :1] > 0, batch_size=16, epochs=2, verbose=0, callbacks=[callback])
    (first, early), (last, late) = texts(tmp_path / "train")
    assert heard == ["output_mismatch"] and first <= 3 and last == 9
    assert "output_mismatch in out (Dense)" in early and "Found 1 error" in late
    assert Table(tmp_path).steps == [0, 3, 6, 9]
    assert capsys.readouterr().err.count("tb_layerstats: Recorded 9 steps") == 1
