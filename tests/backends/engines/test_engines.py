"""Runs the tests beside this file on JAX and on PyTorch, as one process has only one back end."""

import importlib.util
from pathlib import Path

import pytest

from tests.backends.engines.cases import only_on, rare
from tests.backends.engines.test_features import recorded
from tests.support import OLD_KERAS, ROOT, Table, run_python, start_python, summaries, traced

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, only_on("tensorflow")]


def environment(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    return {"KERAS_BACKEND": backend}


def assert_same_numbers(one, other, only=lambda key: True):
    one, other = ({k: v for k, v in Table(run).cells.items() if only(k)} for run in (one, other))
    assert one and one == pytest.approx(other, rel=2e-3, abs=1e-5)


def assert_same_trace(one, other, *statistics):
    for name in statistics:
        assert len(traced(one, name)) == 8
        assert traced(one, name) == pytest.approx(traced(other, name), rel=1e-4)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_without_tensorflow_the_tests_pass_and_the_numbers_are_the_same(backend, tmp_path, request):
    names = "models features private trace statistics bugs probe_size on_device"
    files = [HERE / f"test_{name}.py" for name in names.split()]
    options = ["-q", "-m", request.config.option.markexpr, "--basetemp", tmp_path / "temp"]
    env = environment(backend) | {"ENGINE_RUN": str(tmp_path / backend)}
    env["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "compiled")  # Many tests share a model.
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    program = HERE / "programs/without_tensorflow.py"
    with start_python(program, *files, *options, env=env, cwd=ROOT) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, output[-6000:] + errors[-2000:]
    ours = recorded(tmp_path / "tensorflow")
    assert_same_numbers(tmp_path / backend, ours)
    assert_same_trace(tmp_path / backend, ours, "loss", "grad_global_norm", "learning_rate")
    assert summaries(tmp_path / backend).keys() == summaries(ours).keys()


@rare
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_with_tensorflow_beside_them(backend, tmp_path):
    program = (
        f"from tests.backends.engines.test_features import recorded; recorded({str(tmp_path)!r})"
    )
    run_python("-c", program, env=environment(backend))
    assert_same_numbers(tmp_path, ours := recorded(tmp_path.with_name(f"{backend}-twin")))
    assert summaries(tmp_path).keys() == summaries(ours).keys()


@rare
@pytest.mark.parametrize("kind", ["DataParallel", "ModelParallel"])
def test_two_jax_devices_give_the_numbers_of_one(kind, tmp_path):
    run_python(HERE / "programs/devices.py", tmp_path, kind, env=environment("jax"))
    assert_same_numbers(tmp_path / "two", tmp_path / "one")
    assert_same_trace(tmp_path / "two", tmp_path / "one", "loss", "grad_global_norm")


@rare
@pytest.mark.skipif(OLD_KERAS, reason="its fit() does not reduce gradients over processes")
def test_two_pytorch_processes_give_the_gradients_of_one(tmp_path):
    program, env = HERE / "programs/ranks.py", environment("torch")
    with start_python(program, tmp_path, 1, 2, env=env) as second:
        try:
            run_python(program, tmp_path, 0, 2, env=env)
            assert second.wait(60) == 0
        finally:
            second.kill()
    run_python(program, tmp_path, 0, 1, env=env)
    assert_same_numbers(tmp_path / "2", tmp_path / "1", lambda key: key[3].startswith("grad"))
    assert_same_trace(tmp_path / "2", tmp_path / "1", "grad_global_norm", "learning_rate")
    assert not traced(tmp_path / "2", "loss")
