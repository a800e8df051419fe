"""Keras on JAX, in processes of its own."""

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
from tests.support import run_python


def test_the_tests_pass_without_tensorflow_and_give_its_numbers(tmp_path):
    assert_tests_pass("jax", "not long", tmp_path)
    assert_same_as_on_tensorflow("jax", tmp_path)


@pytest.mark.long
def test_the_long_tests_pass_without_tensorflow(tmp_path):
    assert_tests_pass("jax", "long", tmp_path)


@pytest.mark.long
def test_with_tensorflow_installed(tmp_path):
    record_beside_tensorflow("jax", tmp_path)
    assert_same_as_on_tensorflow("jax", tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["DataParallel", "ModelParallel"])
def test_two_jax_devices_give_the_numbers_of_one(kind, tmp_path):
    run_python(PROGRAMS / "devices.py", tmp_path, kind, env=environment("jax"))
    assert_same_numbers(tmp_path / "two", tmp_path / "one")
    assert_same_trace(tmp_path / "two", tmp_path / "one", "loss", "grad_global_norm")
