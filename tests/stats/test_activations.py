import numpy as np
import pytest

from tb_layerstats.estimators import Adaptive
from tb_layerstats.stats.activations import RANGES, ReducedActivation
from tb_layerstats.stats.labels import single_labels
from tb_layerstats.stats.sketch import WIDEST
from tests.stats.arrays import awkward, of_several_lengths, present, spread_in_groups


def kurtosis(values):
    gaps = np.float64(values) - np.float64(values).mean()
    return np.mean(gaps**4) / np.mean(gaps**2) ** 2


def spread(values):
    exact = np.float64(values)
    return exact.var(axis=0).sum() / np.mean(exact**2, axis=0).sum()


def reduced(values, whole, bounds=None):
    reducer = ReducedActivation(whole, bounds)
    for batch in np.array_split(values, 7):
        reducer.add(batch, len(batch))
    return reducer


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_statistics_over_batches_equal_those_of_the_whole(seed, whole):
    rng = np.random.default_rng(seed)
    values = np.tanh(2 * rng.normal(size=(70, *rng.integers(1, 9, seed % 3), 10))).astype("float32")
    values[..., :3] = 0
    values[-1, ..., 2] = 0.5  # alive on the last example only
    values[5, ..., 9] = np.nan
    finite = np.float64(values[np.isfinite(values)])
    reducer = reduced(values, whole, RANGES["tanh"])
    assert present(reducer, "activation") == pytest.approx(
        {
            "activation_nonfinite": values.size - finite.size,
            "activation_mean": finite.mean(),
            "activation_std": finite.std(),
            "activation_abs_max": np.abs(finite).max(),
            "activation_kurtosis": kurtosis(finite),
            "dead_fraction": 0.2,
            "saturated_fraction": np.mean(np.abs(finite) >= 0.98),
        }
    )
    assert reducer.histogram()[:, 2].sum() == finite.size


@pytest.mark.parametrize("offset", [0, 1, 1.7, 1e4])
@pytest.mark.parametrize("scale", [1, 1e-11, 1e11, 1e-25, 1e25])
def test_moments_summed_in_float32_keep_their_precision(scale, offset):
    rng = np.random.default_rng(0)
    values = (scale * (offset + rng.normal(size=(70, 32, 256)))).astype("float32")
    exact = np.float64(values)
    statistics = present(reduced(values, whole=True), "activation")
    assert statistics["activation_kurtosis"] == pytest.approx(kurtosis(exact), rel=1e-5)
    assert statistics["activation_spread"] == pytest.approx(spread(exact), rel=1e-4)
    error = 1e-6 * exact.std()
    assert statistics["activation_mean"] == pytest.approx(exact.mean(), rel=0, abs=error)
    assert statistics["activation_std"] == pytest.approx(exact.std(), rel=0, abs=error)


@pytest.mark.parametrize("seed", range(30))
def test_kurtosis_and_spread_of_awkward_values(seed):
    values = awkward(seed, dimensions=2 + seed % 2)
    values = np.concatenate([values, 3 * values[:7][::-1], values[:1].repeat(7, 0)])
    statistics = present(reduced(values, whole=seed % 4 > 1), "activation")
    assert statistics["activation_kurtosis"] == pytest.approx(kurtosis(values), rel=1e-5)
    assert statistics["activation_spread"] == pytest.approx(spread(values), rel=1e-4)


@pytest.mark.parametrize("noise", [0, 1e-6])
@pytest.mark.parametrize("width", [5, WIDEST + 1000])
def test_an_output_that_ignores_its_input_has_no_spread(width, noise):
    rng = np.random.default_rng(0)
    values = np.float32(rng.normal(size=width) + noise * rng.normal(size=(7, width)))
    found = reduced(values, whole=False).spread
    assert found == (pytest.approx(spread(values), rel=0.1) if noise else 0)


def test_a_folded_output_keeps_its_spread():
    rng = np.random.default_rng(0)
    values = np.float32(1 + rng.normal(size=(7, 1)) * rng.normal(size=2 * WIDEST + 5))
    assert reduced(values, whole=False).spread == pytest.approx(spread(values), rel=0.01)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("noise", [0, 1e-3, 1])
def test_examples_of_several_lengths_are_compared_with_their_neighbours_of_one_shape(noise, whole):
    batches, reducer = of_several_lengths(6, noise), ReducedActivation(whole)
    for batch in batches:
        reducer.add(batch, len(batch))
    assert reducer.spread == pytest.approx(spread_in_groups(batches), rel=1e-4, abs=0)
    assert reducer.matrix() is None


def test_what_is_undefined_is_absent():
    def names(*batches):
        reducer = ReducedActivation(whole=True)
        for batch in batches:
            reducer.add(np.float32(batch), len(batch))
        statistics = present(reducer, "activation")
        return [name for name in ("kurtosis", "spread") if f"activation_{name}" in statistics]

    assert names(np.eye(3)) == ["kurtosis", "spread"]
    assert names(np.full((3, 2), 0.1)) == names(np.zeros((3, 2))) == ["spread"]
    assert names(np.eye(3)[:1]) == names(np.eye(3)[:1], np.eye(4)[:1]) == ["kurtosis"]
    assert names(np.zeros((3, 0))) == names(np.full((3, 2), np.nan)) == []


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_sketch_shows_which_examples_were_not_finite(bad):
    values = np.random.default_rng(0).normal(size=(14, 2000)).astype("float32")
    values[[0, 9], [5, 1999]] = bad
    with np.errstate(all="ignore"):
        finite = np.isfinite(reduced(values, whole=False).matrix()).all(axis=1)
    assert np.flatnonzero(~finite).tolist() == [0, 9]


def test_a_sketch_of_a_wide_layer_keeps_the_information():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, 600)
    codes = 1.5 * np.eye(5, 12)[labels] * 2 + rng.normal(size=(600, 12))
    values = np.maximum(codes @ rng.normal(size=(12, 4096)), 0).astype("float32")
    sketched = reduced(values.reshape(600, 16, 16, 16), whole=False).matrix()
    assert sketched.shape == (600, 509)
    assert Adaptive()(sketched, labels) == pytest.approx(Adaptive()(values, labels), abs=0.08)


def test_numeric_targets_are_cut_into_ten_equal_classes():
    labels = single_labels(np.random.default_rng(0).exponential(size=(500, 1)), "regression")
    assert np.bincount(labels).tolist() == [50] * 10


@pytest.mark.parametrize(
    ("targets", "task", "expected"),
    [
        ([[0, 1], [1, 0]], None, [1, 0]),
        ([[0.1, 0.9], [0.9, 0.1]], "multiclass", [1, 0]),
        ([7, 3], "multiclass", [1, 0]),
        ([[1, 1], [1, 0]], "multilabel", None),
        ([[0.3, 2.0], [1.0, 0.5]], "regression", None),
        ([[1, 2, 0], [0, 2, 2]], "multiclass", None),
    ],
)
def test_an_example_has_one_label_or_none(targets, task, expected):
    labels = single_labels(np.array(targets), task)
    assert (labels if labels is None else labels.tolist()) == expected
