import numpy as np
import pytest

from tb_layerstats.stats.gradients import (
    GradientSums,
    noise_scale,
    reduce_gradient,
    snr_noise_floor,
)
from tests.stats.arrays import present


def window(gradients):
    """Sums in the gradients' own precision, as the tap does."""
    total = np.zeros_like(gradients[0])
    for gradient in gradients:
        total += gradient
    sums = GradientSums(len(gradients), total, sum(float((g * g).sum()) for g in gradients))
    reduced = reduce_gradient(sums, total)
    return present(reduced, "gradient"), reduced.norms


@pytest.mark.parametrize("seed", range(60))
def test_the_snr_is_within_one_percent_or_absent(seed):
    rng = np.random.default_rng(seed)
    snr, count, size = 10.0 ** (seed / 8 - 2), rng.integers(2, 300), rng.integers(1, 500)
    noise = rng.normal(size=(count, size))
    gradients = np.float32((snr * rng.normal(size=size) + noise) * 10.0 ** rng.integers(-9, 9))
    exact = np.float64(gradients)
    expected = np.linalg.norm(exact.mean(axis=0)) / np.linalg.norm(exact.std(axis=0))
    statistics, _ = window(gradients)
    if expected <= 10:
        assert statistics["grad_snr"] == pytest.approx(expected, rel=1e-4)
    elif expected > 3000:
        assert "grad_snr" not in statistics
    else:
        assert statistics.get("grad_snr", expected) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("gradients", [np.ones((1, 4)), np.zeros((5, 4))])
def test_one_step_or_no_gradient_has_no_snr(gradients):
    statistics, _ = window(np.float32(gradients))
    assert "grad_snr" not in statistics
    assert statistics["grad_std_norm"] == 0


@pytest.mark.parametrize("population", [0, 40])
def test_pure_noise_sits_on_the_noise_floor(population):
    noise = np.random.default_rng(0).normal(size=(40, 20_000))
    noise -= noise.mean(axis=0) if population else 0  # the whole epoch's gradient is zero
    floor = snr_noise_floor(np.array(32), np.array(population))
    assert window(noise[:32])[0]["grad_snr"] == pytest.approx(floor, rel=0.02)


@pytest.mark.parametrize("population", [0, 50])
def test_the_noise_scale_is_the_examples_variance_over_the_squared_mean(population):
    rng = np.random.default_rng(0)
    examples = rng.normal(size=(50 * 8, 5_000))
    examples -= examples.mean(axis=0) if population else 0
    batches = (0.2 + examples).reshape(50, 8, -1).mean(axis=1)[:32]
    powers = [window(part)[1] for part in np.split(batches, [1_000], axis=1)]
    assert noise_scale(powers, 8, population) == pytest.approx(1 / 0.2**2, rel=0.02)


def test_the_noise_scale_is_absent_without_a_clear_signal_or_a_batch_size():
    noise = np.random.default_rng(0).normal(size=(32, 5_000))
    assert np.isnan(noise_scale([window(noise)[1]], 8, 0))
    assert np.isnan(noise_scale([window(noise + 1)[1]], 0, 0))
