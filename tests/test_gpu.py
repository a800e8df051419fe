"""Runs the tests in gpu/, which need a process of their own."""

import importlib.util

import pytest

from tests.support import ROOT, start_python

pytestmark = pytest.mark.early


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_the_tests_pass_on_a_gpu(marks, tmp_path):
    options = ["-q", "-m", marks, "--basetemp", tmp_path / "temp"]
    with start_python("-m", "pytest", "tests/gpu", *options, cwd=ROOT) as process:
        output, errors = process.communicate()
    if process.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip(errors.strip())
    assert process.returncode == 0, output[-6000:] + errors[-2000:]
