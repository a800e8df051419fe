"""`run` and `auto` with real frameworks, launchers and kernels."""

import os
from sys import executable as PYTHON

import pytest

import tb_layerstats as ls
from tests.attach.commands import PROGRAMS, RUN, finish, search_path

pytestmark = pytest.mark.long
pytest.importorskip("torch")
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]


def last_steps(folder):
    table = ls.read(folder)
    return {run: int(table["step"][table["run"] == run].max()) for run in set(table["run"])}


OBSERVED = """
import os, random, sys
early = {"numpy", "torch", "tb_layerstats"} & set(sys.modules)
os.environ["OMP_NUM_THREADS"] = "2"
random.seed(0)
import logging, warnings, small, torch
heavy = {"keras", "tensorflow", "jax", "tb_layerstats.stats"} & set(sys.modules)
print(early, heavy, type(torch.__loader__), type(torch.__spec__.loader), torch.get_num_threads())
print(warnings.filters, logging.root.handlers, logging.root.level)
print(small.train(), random.random())
"""


def test_the_program_runs_as_it_would_have(tmp_path):
    (tmp_path / "observed.py").write_text(OBSERVED)
    command = [PYTHON, "-m", "observed"]
    plain, watched = finish(command, tmp_path), finish([*RUN, "--", *command], tmp_path)
    assert watched.returncode == 0 and watched.stdout.startswith(plain.stdout), watched.stderr
    assert list(last_steps(tmp_path / "runs").values()) == [6]


@pytest.mark.parametrize("way", ["run", "auto"])
def test_each_child_that_trains_gets_a_finished_run(tmp_path, way):
    launcher = [*RUN, "--"] if way == "run" else []
    done = finish([*launcher, PYTHON, PROGRAMS / "children.py", way], tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert sorted(last_steps(tmp_path / "runs").values()) == [3, 4, 5, 6, 7, 8, 9, 10]
    if way == "auto":  # Its keyword has reached every child.
        assert not len(ls.read(tmp_path / "runs", trace=True)["step"])


def test_ranks_and_restarts_share_one_run(tmp_path):
    job = [*TORCHRUN, "--max-restarts", 1, PROGRAMS / "job.py", "restart"]
    done = finish([*RUN, "--name", "job", "--", *job], tmp_path)
    assert done.returncode == 0, done.stderr
    assert last_steps(tmp_path / "runs") == {"job": 12}


def test_steps_end_a_job_and_tell_its_findings_once(tmp_path):
    done = finish([*RUN, "--steps", 12, "--", *TORCHRUN, PROGRAMS / "job.py"], tmp_path)
    assert done.returncode == 1, done.stderr
    assert (done.stdout + done.stderr).count("error: output_mismatch") == 1
    assert done.stdout.count("begins") == 2 and "not checked" in done.stdout
    assert list(last_steps(tmp_path / "runs").values()) == [12]
    assert not (tmp_path / "saved").exists() and "Traceback" not in done.stderr


def test_a_notebook_reports_when_its_cell_ends(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", search_path())
    monkeypatch.setenv("PATH", os.path.dirname(PYTHON), os.pathsep)
    cells = [
        *["import tb_layerstats as ls; watching = ls.auto()"] * 2,
        "import small; small.train(steps=12, is_broken=True)",
        "print(ls.read('runs')['step'].max())",
        "small.train(steps=5)",
        "print(ls.read('runs', runs='*-run2')['step'].max())",
        "watching.close(); small.train(steps=7)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3")
    shown = ["".join(out.get("text", "") for out in cell.outputs) for cell in notebook.cells]
    assert "output_mismatch" in shown[2] and "".join(shown).count("error: output_mismatch") == 1
    assert (shown[3], shown[5]) == ("12\n", "5\n")
    assert sorted(last_steps(tmp_path / "runs").values()) == [5, 12]


KERAS = """
import os
os.environ["KERAS_BACKEND"] = "jax"
from tb_layerstats import LayerStats  # Keras is imported in the middle of one of our modules.
import keras, numpy as np
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.random.default_rng(0).standard_normal((4096, 4))
model.fit(x, np.sin(x).mean(1), epochs=100, verbose=0)
model.save("saved.keras")
"""


def test_steps_end_a_fit_on_the_back_end_that_the_program_chose(tmp_path):
    pytest.importorskip("jax")
    done = finish([*RUN, "--steps", 9, "--name", "a", "--", PYTHON, "-c", KERAS], tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert last_steps(tmp_path / "runs") == {"a/train": 9} and os.listdir(tmp_path) == ["runs"]
