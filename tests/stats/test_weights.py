import ml_dtypes
import numpy as np
import pytest

from tb_layerstats.stats.gradients import (
    GradientSums,
    count_under_epsilon,
    reduce_gradient,
)
from tb_layerstats.stats.weights import reduce_weight
from tests.stats.arrays import awkward, present, spoiled, update_ratio


def measured(array, unit_axis=-1):
    return present(reduce_weight(array, unit_axis), "weight")


@pytest.mark.parametrize(("axes", "unit_axis"), [((3, 2, 0, 1), 0), ((2, 3, 0, 1), 1)])
def test_a_kernel_with_its_units_on_another_axis_has_the_same_statistics(axes, unit_axis):
    kernel = np.random.default_rng(0).normal(size=(3, 3, 4, 5))
    kernel[1] = 0
    assert measured(kernel.transpose(axes), unit_axis) == pytest.approx(measured(kernel))


@pytest.mark.parametrize("seed", range(30))
def test_statistics_follow_their_definitions(seed):
    array = awkward(seed)
    array[1::3] = 0
    w = np.float64(array)
    expected = {
        "weight_nonfinite": 0,
        "weight_norm": np.linalg.norm(w),
        "weight_mean": w.mean(),
        "weight_std": w.std(),
        "weight_abs_max": np.abs(w).max(),
        "zero_rows": sum(not row.any() for row in w),
        "average_norm": np.linalg.norm(w, axis=-1).mean() if w.ndim > 1 else np.abs(w).mean(),
    }
    if w.ndim > 1 and w.shape[-1] > 1:
        apart = w - w.mean(axis=-1, keepdims=True)
        expected["unit_spread"] = np.linalg.norm(apart) / np.linalg.norm(w)
    assert measured(array) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("seed", range(10))
def test_nan_and_inf_are_counted_and_left_out(seed):
    array, finite = spoiled(awkward(seed), seed)
    statistics = measured(array)
    assert statistics["weight_nonfinite"] == array.size - finite.size
    assert statistics["weight_std"] == pytest.approx(finite.std(), rel=1e-9, abs=0)
    assert statistics["weight_abs_max"] == np.abs(finite).max()
    assert np.isfinite(list(statistics.values())).all()


def test_an_array_of_nan_has_only_its_count():
    assert measured(np.full(3, np.nan)) == {"weight_nonfinite": 3}


def test_a_tiny_spread_survives_beside_a_large_mean():
    array = 1e9 + np.resize([-1e-3, 1e-3], 200_000)
    assert measured(array)["weight_std"] == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_update_ratio(seed):
    before = awkward(seed)
    after = (before * np.random.default_rng(seed).normal(1, 1e-3, before.shape)).astype(
        before.dtype
    )
    old, new = np.float64(before), np.float64(after)
    expected = np.linalg.norm(new - old) / np.linalg.norm(old)
    assert update_ratio(before, after) == pytest.approx(expected)
    assert np.isnan(update_ratio(0 * before, after))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_lost_updates_are_counted_among_entries_with_a_gradient(dtype):
    before, gradient = np.random.default_rng(0).normal(size=(2, 300))
    gradient[::3], gradient[1] = 0, np.nan
    before, after = before.astype(dtype), (before - 1e-3 * gradient).astype(dtype)
    sums = GradientSums(1, gradient, 1.0, 1.0, gradient, np.float32(before))
    stays = [old == new for old, new, g in zip(before, after, gradient, strict=True) if abs(g) > 0]
    found = present(reduce_gradient(sums, after), "update").get("lost_update_fraction")
    assert found == (None if dtype == np.float32 else np.mean(stays))


@pytest.mark.parametrize("limit", [0, 1e-30, 1e-8, 1e3])
def test_entries_under_epsilon_are_counted_among_those_that_had_a_gradient(limit):
    first = np.float32(10 ** np.random.default_rng(0).uniform(-30, 0, 400_000))
    first[:1000] = 0
    second = first * first  # Some squares are too small for float32.
    under = np.sqrt(np.float64(second[1000:])) < limit
    assert count_under_epsilon(second, first, limit) == (under.sum(), under.size)
