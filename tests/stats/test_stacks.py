"""Small arrays that are reduced together must give what each gives by itself."""

import numpy as np
import pytest

from tb_layerstats.core.information import estimate
from tb_layerstats.estimators import Adaptive
from tb_layerstats.stats import catalog, stacks
from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.gradients import AdamState, GradientSums, reduce_gradient
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.stats.weights import reduce_weight


def varied(shape, seed=0):
    """Arrays of one shape: plain, tiny, huge, offset, sparse, constant, zero, and not finite."""
    x = np.random.default_rng(seed).normal(size=shape)
    holes = [np.where(x == np.max(x), bad, x) for bad in (np.nan, -np.inf)]
    kinds = [x, 1e-25 * x, 1e25 * x, 100 + x, x * (x > 1), 0 * x + 0.3, 0 * x, *holes]
    return [np.asarray(each, np.float32) for each in kinds] + [np.asarray(x)]


def assert_alike(together, alone, *kinds):
    expected = catalog.evaluate(alone, *kinds)
    assert catalog.evaluate(together, *kinds) == pytest.approx(expected, 2e-5, 0, nan_ok=True)
    np.testing.assert_array_equal(together.histogram(), alone.histogram())


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (7,), (5, 9), (6, 1), (4, 3, 2, 5)])
def test_weights(shape, axis):
    reducer, values, is_matrix = Reducer(), varied(shape), len(shape) > 1
    asked = [reducer.weight(value, axis, is_matrix) for value in values]
    for value, result in zip(values, asked, strict=True):
        with np.errstate(all="ignore"):
            alone = reduce_weight(value, axis, is_matrix)
        assert_alike(result(), alone, "weight", *["matrix"] * is_matrix)


@pytest.mark.parametrize("has_adam", [False, True])
def test_gradients(has_adam):
    reducer, cases = Reducer(), []
    for total, last, before, after in zip(*(varied((6, 5), n) for n in range(4)), strict=True):
        adam = AdamState(np.abs(last), last, 0.5) if has_adam else None
        squares = float(np.square(total, dtype=np.float64).sum())
        cases.append((GradientSums(4, total, squares, 1.0, last, before, adam), after))
    for case, result in zip(cases, [reducer.gradient(*case) for case in cases], strict=True):
        with np.errstate(all="ignore"):
            assert_alike(result(), reduce_gradient(*case), "gradient", "update")


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("shape", [(12,), (12, 5), (12, 3, 4)])
def test_outputs(shape, axis):
    outputs = [np.split(values, [8]) for values in varied(shape)]
    outputs.append([outputs[0][0], outputs[0][1][..., :2]])
    reducer, pairs = Reducer(), []
    for batches in outputs:
        pair = reducer.activation(batches[0], True, (-1, 1), axis)
        pairs.append((pair, ReducedActivation(True, (-1, 1), axis)))
        for each in pairs[-1]:
            each.add(batches[0], 8)
            each.add(batches[1], 4)
    for together, alone in pairs:
        assert isinstance(together, stacks.SmallActivation) and together.finish()
        assert_alike(together, alone, "activation")
        np.testing.assert_array_equal(together.matrix(), alone.matrix())


@pytest.mark.parametrize("examples", [40, 150])
@pytest.mark.parametrize("layers", [7, 9])
def test_information(examples, layers):
    stack, labels = np.stack(varied((examples, 6))[:layers]), np.arange(examples) % 4 - 1
    with np.errstate(all="ignore"):
        together = estimate(Adaptive(), stack, labels)
        alone = [estimate(Adaptive(), matrix[None], labels)[0] for matrix in stack]
    assert together == alone and together[0].statistics.keys() > {"info_xt", "info_ty"}


def test_a_hundred_small_variables_take_one_call():
    calls, pool = [], stacks.Stacks()

    def doubled(items):
        calls.append(len(items))
        return [2 * item for item in items]

    asked = [pool.add(doubled, number) for number in range(100)]
    assert [result() for result in asked] == list(range(0, 200, 2))
    assert pool.add(doubled, 7)() == 14 and calls == [100, 1]
