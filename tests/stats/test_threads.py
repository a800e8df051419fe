"""Large arrays are reduced in parts, in float32 where that is exact enough."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from tb_layerstats.stats import threads
from tb_layerstats.stats.gradients import count_under_epsilon
from tb_layerstats.stats.weights import abs_sum, reduce_weight
from tests.stats.arrays import update_ratio

CHANGES = {
    "plain": lambda values: values,
    "equal units": lambda values: values[:, :1] + values / 1000,
    "large mean": lambda values: values + 1000,
    "tiny": lambda values: values * 1e-25,
    "huge": lambda values: values * 1e25,
}


@pytest.mark.parametrize("columns", [100, 5000])
@pytest.mark.parametrize("name", CHANGES)
def test_a_large_variable_agrees_with_float64(name, columns, monkeypatch):
    monkeypatch.setattr(threads, "PART", 540_000)
    rng = np.random.default_rng(0)
    value = CHANGES[name](rng.standard_normal((1_200_000 // columns, columns), np.float32))
    after = value * (1 + rng.standard_normal(value.shape, np.float32) / 1000)
    exact, reduced = value.astype(np.float64), reduce_weight(value)
    norm = np.linalg.norm(exact)
    with np.errstate(all="ignore"):
        pairs = [
            (reduced.moments.std, exact.std()),
            (reduced.moments.norm, norm),
            (reduced.average_norm, np.linalg.norm(exact, axis=1).mean()),
            (reduced.unit_spread, np.linalg.norm(exact - exact.mean(1, keepdims=True)) / norm),
            (abs_sum(value, reduced.moments), np.abs(exact).sum()),
            (update_ratio(value, after), np.linalg.norm(after - exact) / norm),
        ]
    np.testing.assert_allclose(*zip(*pairs, strict=True), 1e-6)
    assert reduced.spectral_norm == pytest.approx(np.linalg.norm(exact, 2), rel=1e-3)
    assert reduced.histogram()[:, 2].tolist() == np.histogram(exact, 30)[0].tolist()
    second, limit = np.abs(value), float(np.sqrt(np.median(np.abs(exact))))
    under = np.count_nonzero(np.sqrt(np.abs(exact)) < limit)
    assert count_under_epsilon(second, value, limit) == pytest.approx((under, value.size), abs=50)


@pytest.mark.parametrize("allowed", [0, 1])
def test_each_item_is_done_once_where_threads_cannot_start(allowed, monkeypatch):
    start, started, done = threading.Thread.start, [], []

    def start_or_refuse(thread):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert threads.mapped(lambda n: done.append(n) or -n, range(50)) == [-n for n in range(50)]
    assert sorted(done) == list(range(50))


def test_the_work_is_done_in_a_forked_child_and_while_the_interpreter_exits():
    program = """
import atexit, os
from tb_layerstats.stats.threads import mapped
def show(): print(mapped(abs, [-1, -2, -3]), flush=True)
show()
if hasattr(os, "fork") and os.fork():
    os.wait()
atexit.register(show)
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines == ["[1, 2, 3]"] * (2 + hasattr(os, "fork"))


def test_a_fault_reaches_the_caller_and_leaves_no_thread():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        threads.mapped(lambda each: 1 / each, [1, 0, 2, 0])
    assert threading.active_count() == before
