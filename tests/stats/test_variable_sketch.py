import math

import numpy as np
import pytest

from tb_layerstats.stats import variable_sketch
from tb_layerstats.stats.gradients import GradientSums, noise_scale
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.stats.variable_sketch import SIZES, Sketcher, plan

torch = pytest.importorskip("torch")
from tb_layerstats.backends.torch.tensors.ops import TorchOps  # noqa: E402

OPS, SKETCHER, SIDE = TorchOps(), Sketcher.of(SIZES[-1]), 1024
SIGNS = torch.from_numpy(SKETCHER.signs())
SHAPES = {
    "dense": lambda: torch.randn(SIDE, SIDE),
    "constant": lambda: torch.ones(SIDE, SIDE) * torch.randn(()),
    "rank one": lambda: torch.randn(SIDE, 1) * torch.randn(SIDE),
    "a few rows": lambda: torch.randn(SIDE, SIDE) * (torch.arange(SIDE) % 128 == 0)[:, None],
    "one column": lambda: torch.randn(SIDE, SIDE) * (torch.arange(SIDE) == 7),
    "heavy tails": lambda: torch.empty(SIDE, SIDE).cauchy_(),
}


def estimate(window, weight=None, before=None):
    sketches = torch.stack([SKETCHER.sketch(OPS, each, SIGNS) for each in window])
    squares, sketch_squares = (each.double().square().sum().item() for each in (window, sketches))
    sums = GradientSums(len(window), sketches.sum(0), squares, is_whole=False)
    sums.sketch_squares, sums.sketched_before = sketch_squares, before
    return Reducer(OPS).gradient(sums, window[0] if weight is None else weight)()


@pytest.mark.parametrize("signal", [0.1, 30])
@pytest.mark.parametrize("shape", SHAPES)
def test_signal_and_noise_are_within_two_percent(shape, signal):
    torch.manual_seed(0)
    window = signal * SHAPES[shape]() + torch.stack([SHAPES[shape]() for _ in range(3)])
    mean, std = (
        each.norm().item()
        for each in (window.double().mean(0), window.double().std(0, correction=0))
    )
    found = estimate(window)
    assert [found.mean_norm, found.std_norm, found.snr] == pytest.approx(
        [mean, std, mean / std], rel=0.02
    )


def test_large_entries_that_meet_in_one_sum_make_the_estimate_absent():
    window = torch.randn(2, SIDE * SIDE) * 1e-6
    window[:, [5, 5 + SKETCHER.size]] = 1
    found = estimate(window)
    assert math.isnan(found.mean_norm) and math.isnan(found.std_norm)


def test_a_noise_scale_is_absent_unless_enough_sketches_average_their_errors():
    torch.manual_seed(0)
    windows = torch.randn(16, 1, 200, 200) + torch.randn(16, 3, 200, 200)
    norms = [estimate(window).norms for window in windows]
    variance = windows.double().var(1).sum().item()
    expected = 8 * variance / (windows.double().mean(1).square().sum().item() - variance / 3)
    assert noise_scale(norms, 8, 0) == pytest.approx(expected, rel=0.02)
    assert math.isnan(noise_scale(norms[:1], 8, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0, 1e-7, 3e-3])
def test_an_update(rate, dtype):
    torch.manual_seed(0)
    weight, gradient = torch.randn(SIDE, 300).to(dtype).T, torch.randn(300, SIDE).relu()
    before = SKETCHER.before_update(OPS, weight, gradient, SIGNS)
    after = (weight - rate * gradient).to(dtype)
    found = estimate(gradient[None], after, before)
    ratio = (after.double() - weight.double()).norm() / weight.double().norm()
    assert found.update_ratio == pytest.approx(ratio.item(), rel=0.02)
    lost = (after == weight)[gradient != 0].double().mean().item()
    expected = lost if dtype == torch.bfloat16 else math.nan
    assert found.lost_update_fraction == pytest.approx(expected, rel=0.02, nan_ok=True)


def test_a_tiny_update_is_absent_on_a_device_without_float64():
    fetched = {"change": np.float32(1e-12), "size": np.float32(1)}
    assert math.isnan(variable_sketch.read_update(fetched, SIDE)["size"])


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_keeps_to_its_budget(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(enumerate((4 * 10 ** rng.uniform(0, 7, 40)).astype(int).tolist()))
    budget = int(10 ** rng.uniform(5, 9))
    found = plan(sizes, budget)
    held = sum(sizes[key] for key in found.exact) + 4 * found.size * len(found.sketched)
    assert variable_sketch.COPIES * held <= found.bytes <= budget
    assert found.is_complete == (found.exact | found.sketched == set(sizes))
