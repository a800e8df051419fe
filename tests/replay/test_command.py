import sys

import numpy as np
import pytest
from PIL import Image

import tb_layerstats as ls
from tb_layerstats import cli
from tests.replay import runs
from tests.support import run_python, start_python


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *args: (cli.main(["replay", *map(str, args)]), capsys.readouterr().err)


@pytest.mark.long
def test_a_new_process_animates_with_progress_and_names_a_damaged_snapshot(run, copy, tmp_path):
    (copy / "snapshots/step-000000006.weights.h5").write_bytes(b"")
    script = """
import sys, numpy, tb_layerstats.cli
assert tb_layerstats.cli.main(sys.argv[1:]) == 0
print(tb_layerstats.Replay(sys.argv[2]).model_at(12)(numpy.load("x.npy")).numpy().tobytes().hex())
"""
    np.save(tmp_path / "x.npy", runs.X)
    command = ["replay", copy, "--view=boundary", "--view=weights", "--dpi=50", "-o", "a.gif"]
    with start_python("-c", script, *command, cwd=tmp_path) as process:
        output, errors = process.communicate(timeout=300)
    assert output.strip() == run.predictions[12].tobytes().hex(), errors
    assert (
        f"tb-layerstats: warning: {copy}/snapshots/step-000000006.weights.h5 is damaged" in errors
    )
    assert "Drawing: " in errors and "tb-layerstats: wrote a.gif" in errors
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 3 and gif.width > 1.8 * gif.height


def test_mistakes_are_refused_without_loading_tensorflow(run, tmp_path):
    script = f"""
import sys
from tb_layerstats.cli import main
sys.stderr, run = sys.stdout, {str(run.path)!r}
for logdir, view, *rest in [
    (run, "boundry", "a.gif"), (run, "loss", "a.txt"), (run, "loss", "a.gif", "--step=6"),
    ("nowhere", "loss", "a.gif"), (run, "loss", "a.gif", "--data", run + "/snapshots/probe.h5"),
]:
    assert main(["replay", logdir, "--view", view, "-o", *rest]) == 2
assert "tensorflow" not in sys.modules
"""
    lines = run_python("-c", script, cwd=tmp_path).splitlines()
    causes = ["Did you mean", "must end in", "--step draws one", "does not exist", "numpy.savez"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


def test_own_layers_a_model_and_data_from_the_shell(call, tmp_path):
    (tmp_path / "own_parts.py").write_text("""
import keras

class Twice(keras.Layer):
    def call(self, x):
        return 2 * x

def build():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(3), Twice()])
""")
    namespace = {"__name__": "training"}
    exec((tmp_path / "own_parts.py").read_text(), namespace)
    ls.Recorder("run", namespace["build"](), snapshots=True).close()
    np.savez("data.npz", x=runs.X)
    command = ["run", "--view", "activations", "--step", 0, "--dpi", 30, "-o", "a.png"]
    for options, message in [
        ([], "--custom-objects and --model"),
        (["--model", "own_parts.py"], "must name a function"),
        (["--model", "own_parts.py:build"], "The views that fit: weights."),
    ]:
        status, errors = call(*command, *options)
        assert status == 2 and message in errors and not (tmp_path / "a.png").exists()
    assert call(*command, "--custom-objects", "own_parts", "--data", "data.npz")[0] == 0
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.format == "PNG"
