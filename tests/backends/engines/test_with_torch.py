"""Keras on PyTorch, in processes of its own."""

import pytest

from tests.backends.engines.other_engines import (
    PROGRAMS,
    assert_same_as_on_tensorflow,
    assert_same_numbers,
    assert_same_trace,
    assert_tests_pass,
    environment,
    record_beside_tensorflow,
)
from tests.support import OLD_KERAS, run_python, start_python, traced


def test_the_tests_pass_without_tensorflow_and_give_its_numbers(tmp_path):
    assert_tests_pass("torch", "not long", tmp_path)
    assert_same_as_on_tensorflow("torch", tmp_path)


@pytest.mark.long
def test_the_long_tests_pass_without_tensorflow(tmp_path):
    assert_tests_pass("torch", "long", tmp_path)


@pytest.mark.long
def test_with_tensorflow_installed(tmp_path):
    record_beside_tensorflow("torch", tmp_path)
    assert_same_as_on_tensorflow("torch", tmp_path)


@pytest.mark.long
@pytest.mark.skipif(OLD_KERAS, reason="its fit() does not reduce gradients over processes")
def test_two_pytorch_processes_give_the_gradients_of_one(tmp_path):
    program, env = PROGRAMS / "ranks.py", environment("torch")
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
