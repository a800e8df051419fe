"""Large arrays are reduced in parts, in float32 where that is exact enough."""

import threading

import numpy as np
import pytest

from tb_layerstats.stats import threads
from tb_layerstats.stats.gradients import count_under_epsilon, update_ratio
from tb_layerstats.stats.weights import ReducedWeight, abs_mean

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
    exact, reduced = value.astype(np.float64), ReducedWeight(value)
    norm = np.linalg.norm(exact)
    with np.errstate(all="ignore"):
        pairs = [
            (reduced.moments.std, exact.std()),
            (reduced.moments.norm, norm),
            (reduced.average_norm, np.linalg.norm(exact, axis=1).mean()),
            (reduced.unit_spread, np.linalg.norm(exact - exact.mean(1, keepdims=True)) / norm),
            (abs_mean(value, reduced.moments), np.abs(exact).mean()),
            (update_ratio(value, after), np.linalg.norm(after - exact) / norm),
        ]
    np.testing.assert_allclose(*zip(*pairs, strict=True), 1e-6)
    assert reduced.spectral_norm == pytest.approx(np.linalg.norm(exact, 2), rel=1e-3)
    assert reduced.histogram()[:, 2].tolist() == np.histogram(exact, 30)[0].tolist()
    second, limit = np.abs(value), float(np.sqrt(np.median(np.abs(exact))))
    under = np.count_nonzero(np.sqrt(np.abs(exact)) < limit)
    assert count_under_epsilon(second, value, limit) == pytest.approx((under, value.size), abs=50)


def test_the_work_is_done_where_no_thread_starts(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert threads.mapped(abs, [-1, -2, -3]) == [1, 2, 3]


def test_a_fault_reaches_the_caller_and_leaves_no_thread():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        threads.mapped(lambda each: 1 / each, [1, 0, 2, 0])
    assert threading.active_count() == before
