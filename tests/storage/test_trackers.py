"""W&B follows our event files as it does the stock callback's. Its client stays offline."""

import importlib.util
from pathlib import Path

import pytest

from tests.support import ROOT, run_python

TAGS = {
    "fit": ["train/epoch_loss", "validation/epoch_loss", "train/pr_curve/fitted"],
    "recorder": ["recorder/weights/recorded/kernel"],
    "watch": ["watch/weights/watched/weight"],
}


@pytest.mark.parametrize(
    ("backend", "ways"),
    [
        ("tensorflow", ["fit", "recorder"]),
        pytest.param("jax", ["fit"], marks=pytest.mark.long),
        pytest.param("torch", ["fit", "watch"], marks=pytest.mark.long),
    ],
)
def test_wandb_gets_the_summaries_and_the_files(tmp_path, backend, ways):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    env = {"KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT)}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    run_python(Path(__file__).parent / "programs/tracked.py", *ways, env=env, cwd=tmp_path)

    [run] = tmp_path.glob("wandb/offline-run-*")
    received = next(run.glob("*.wandb")).read_bytes()
    assert [tag for way in ways for tag in TAGS[way] if tag.encode() not in received] == []
    ours, theirs = (
        {path.relative_to(folder) for path in folder.rglob("*tfevents*")}
        for folder in (tmp_path / "logs", run / "files")
    )
    assert ours == theirs and all(".layerstats." in path.name for path in ours)
