"""`Recorder.log` is the same for every back end. This tries it on TensorFlow's."""

import pytest

import tb_layerstats as ls
from tests.support import Table


def test_a_step_records_the_mean_of_its_logged_losses(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with ls.Recorder(tmp_path, [tf.Variable([1.0])], schedule=ls.schedule.steps(1)) as recorder:
        recorder.log(loss=tf.constant([1.0, 3.0]))
        recorder.log(loss=4)
        recorder.step()
        recorder.step()
        recorder.log(loss=0.5)
        recorder.step()
        recorder.end_epoch({"accuracy": 1})
        with pytest.raises(TypeError, match="a number or a tensor"):
            recorder.log(loss="0.5")
    assert Table(tmp_path).over_time("logs/loss") == {1: 3, 3: 0.5}


def test_any_name_is_recorded_and_validation_belongs_to_the_step_before_it(tmp_path):
    tf = pytest.importorskip("tensorflow")
    with ls.Recorder(tmp_path, [tf.Variable([1.0])]) as recorder:
        for step in (1, 2, 3):
            recorder.log(accuracy=tf.constant(step / 4))
            recorder.step()
            recorder.log(val_loss=step)
    assert Table(tmp_path).over_time("logs/accuracy") == {1: 0.25, 2: 0.5, 3: 0.75}
    assert Table(tmp_path).over_time("logs/val_loss") == {1: 1, 2: 2, 3: 3}
