"""Runs the tests beside this file on JAX or PyTorch, since a process has only one back end."""

import importlib.util
from pathlib import Path

import pytest

from tests.backends.engines.test_features import recorded
from tests.support import ROOT, Table, run_python, start_python, summaries, traced

HERE = Path(__file__).parent
PROGRAMS = HERE / "programs"


def environment(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    # Most of JAX's time would go into tuning the machine code of tiny models.
    return {"KERAS_BACKEND": backend, "XLA_FLAGS": "--xla_backend_optimization_level=0"}


def assert_same_numbers(one, other, only=lambda key: True):
    one, other = ({k: v for k, v in Table(run).cells.items() if only(k)} for run in (one, other))
    assert one and one == pytest.approx(other, rel=2e-3, abs=1e-5)


def assert_same_trace(one, other, *statistics):
    for name in statistics:
        assert len(traced(one, name)) == 12
        assert traced(one, name) == pytest.approx(traced(other, name), rel=1e-4)


def assert_tests_pass(backend, marks, folder):
    """Runs the tests with these marks where TensorFlow cannot be imported."""
    files = [
        path for path in sorted(HERE.glob("test_*.py")) if not path.name.startswith("test_with_")
    ]
    options = ["-q", "-m", marks, "--basetemp", folder / "temp"]
    env = environment(backend) | {"ENGINE_RUN": str(folder / backend)}
    env["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")  # Many tests share a model.
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    program = PROGRAMS / "without_tensorflow.py"
    with start_python(program, *files, *options, env=env, cwd=ROOT) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, output[-6000:] + errors[-2000:]


def assert_same_as_on_tensorflow(backend, folder):
    """Compares the run that `recorded` has written on `backend` with one of this process."""
    theirs, ours = folder / backend, recorded(folder / "tensorflow")
    assert_same_numbers(theirs, ours)
    assert_same_trace(theirs, ours, "loss", "grad_global_norm", "learning_rate")
    assert summaries(theirs).keys() == summaries(ours).keys()


def record_beside_tensorflow(backend, folder):
    program = "import sys, tests.backends.engines.test_features as t; t.recorded(sys.argv[1])"
    run_python("-c", program, folder / backend, env=environment(backend))
