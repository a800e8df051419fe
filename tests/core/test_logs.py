"""Numbers that are logged at steps without a measurement."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tb_layerstats as ls
from tb_layerstats.cli import main
from tb_layerstats.comparison.summary import metrics_of
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.storage.logdir import load_folder
from tests.core.numpy_backend import Model, Observed
from tests.support import summaries


class OnDevice:
    def __init__(self, value, reads):
        self.value, self.reads = value, reads

    def __array__(self, dtype=None, copy=None):
        self.reads.append(self.value)
        return np.asarray(self.value)


def begun(folder, step=0, **options):
    observed = Observed(Model(), folder, schedule=ls.schedule.steps(50), **options)
    observed.run.on_train_begin(TrainingState(step))
    return observed


def logged(folder, name):
    table = ls.read(folder, statistics=f"logs/{name}")
    return list(zip(table["step"].tolist(), table["value"].tolist(), strict=True))


@pytest.mark.parametrize("trace", [True, False])
def test_every_step_comes_back_once_and_goes_to_the_scalars_dashboard(tmp_path, trace):
    observed, reads = begun(tmp_path, trace=trace), []
    for step in range(1, 61):
        observed.steps(1)
        observed.run.on_logs({"reward": -1.0, "text": "no number"})
        observed.run.on_logs({"reward": OnDevice(step / 4, reads)})
        observed.run.on_logs({"rare": step}, only_if_measured=True)
        assert step > 20 or not reads
    observed.close()
    expected = [(step, step / 4) for step in range(1, 61)]
    assert logged(tmp_path, "reward") == expected
    assert logged(tmp_path, "rare") == [(50, 50), (60, 60)]
    assert (np.diff(ls.read(tmp_path)["step"]) >= 0).all()
    assert summaries(tmp_path)[".", "logs/reward"] == expected
    loader = EventAccumulator(str(tmp_path)).Reload()
    assert list(loader.PluginTagToContent("scalars")) == ["logs/reward"]
    main(["export", str(tmp_path), "-o", str(tmp_path / "all.csv")])
    with open(tmp_path / "all.csv") as rows:
        assert sum(row["statistic"] == "logs/reward" for row in csv.DictReader(rows)) == 60


def test_a_resume_replaces_what_it_overlaps(tmp_path):
    first = begun(tmp_path)
    for step in range(1, 10):
        first.steps(1)
        first.run.on_logs({"a": step})
    first.close()
    second = begun(tmp_path, 3)
    second.run.on_logs({"val_loss": 0.5})
    second.steps(2)
    second.run.on_logs({"a": 50, "val_loss": 0.25})
    second.steps(1)
    second.close()
    assert logged(tmp_path, "a") == [(1, 1), (2, 2), (3, 3), (5, 50)]
    assert metrics_of(load_folder(str(tmp_path)))["val_loss"] == (0.25, 0.25, "min")


def test_the_first_format_opens():
    found = logged(Path(__file__).parents[1] / "fixtures" / "logs-1", "reward")
    assert found[:2] == [(1, 0.1), (2, -2.0)] and found[2][0] == 3 and math.isnan(found[2][1])
