"""A TensorBoard that is already running follows a new run into a used directory."""

import pytest

from tb_layerstats.core.resume import TrainingState
from tests.core.numpy_backend import Model, Observed
from tests.plugin.server import LOADERS, eventually, tensorboard


def train(folder, steps, seed, logs=None, **options):
    observed = Observed(Model(seed), folder, **options)
    observed.run.on_train_begin(TrainingState())
    observed.steps(steps)
    observed.run.on_logs(logs or {})
    observed.steps(1)
    observed.close()


@pytest.mark.parametrize("loader", [pytest.param("rust", marks=pytest.mark.long), "python"])
def test_the_earlier_run_appears_whole_and_leaves_nothing_in_the_new_one(tmp_path, loader):
    train(tmp_path / "a", 69, 0, {"reward": 1.0})
    with tensorboard(tmp_path, LOADERS[loader]) as server:
        server.wait_for("a", 70)
        eventually(lambda: "reward" in server.fetch("summary", run="a")[1])
        train(tmp_path / "a", 4, 1, trace=False)
        server.wait_for("a", 5)
        server.wait_for("a/earlier-1", 70)
        assert server.get("run", run="a")["traced"] is None
        assert server.get("run", run="a/earlier-1")["traced"] == [1, 70]
        assert "reward" not in server.fetch("summary", run="a")[1]
