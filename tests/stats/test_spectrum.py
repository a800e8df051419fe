import ml_dtypes
import numpy as np
import pytest

from tb_layerstats.stats import spectrum
from tb_layerstats.stats.weights import reduce_weight
from tests.stats.arrays import awkward, present


def assert_as_by_svd(array, unit_axis=-1):
    matrix = np.moveaxis(np.float64(array), unit_axis, 0).reshape(array.shape[unit_axis], -1)
    values = np.linalg.svd(matrix, compute_uv=False)
    expected = {"spectral_norm": values[0], "stable_rank": np.sum((values / values[0]) ** 2)}
    found = present(reduce_weight(array, unit_axis), "matrix")
    assert found == pytest.approx(expected, rel=5e-3, abs=0)


@pytest.fixture(params=[0, spectrum.GRAM], ids=["passes", "gram"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(spectrum, "GRAM", request.param)


@pytest.mark.parametrize("seed", range(20))
def test_awkward_kernels(seed, either_way):
    assert_as_by_svd(awkward(seed, dimensions=2 + seed % 3), unit_axis=[0, 1, -1, -1][seed % 4])


@pytest.mark.parametrize("bulk", ["gaussian", "orthogonal", "even", "rank one"])
@pytest.mark.parametrize("lead", [1, 1.015])
def test_a_value_just_above_the_others_is_found(bulk, lead, either_way):
    left, values, right = np.linalg.svd(np.random.default_rng(0).normal(size=(300, 300)))
    others = {"orthogonal": values**0, "even": np.linspace(1, 0, 300), "rank one": np.eye(300)[0]}
    values = others.get(bulk, values)
    values[0] *= lead
    assert_as_by_svd(np.float32(left * values @ right))


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [(1e37, "f4"), (1e-40, "f4"), (1e100, "f8"), (100, "f2"), (1, ml_dtypes.bfloat16), (9, "i1")],
)
def test_any_scale_and_number_format(scale, dtype, either_way):
    assert_as_by_svd((scale * np.random.default_rng(0).normal(size=(70, 60))).astype(dtype))


def test_matrices_without_a_spectrum():
    def measured(array):
        return present(reduce_weight(array), "matrix")

    assert measured(np.zeros((3, 4))) == {"spectral_norm": 0}
    assert measured(np.zeros((0, 4))) == measured(np.diag([1, np.inf])) == {}
    assert measured(np.ones((90, 90))) == pytest.approx({"spectral_norm": 90, "stable_rank": 1})
