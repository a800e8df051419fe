"""On an accelerator, a measurement leaves it in one small transfer, and has NumPy's numbers.

Without a GPU, the CPU is taken for one.
"""

import contextlib
import functools

import numpy as np
import pytest
from keras import layers, ops

import tb_layerstats as ls
from tb_layerstats.backends.keras.engines.choice import keras_network
from tb_layerstats.backends.keras.primitives import compiled_ops, primitives
from tb_layerstats.core.options import Options
from tb_layerstats.stats import catalog
from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import variables
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.stats.weights import reduce_weight
from tests.backends.keras.models import (
    BACKEND,
    PADDED,
    N,
    X,
    Y,
    assert_same_state,
    fit,
    long_except_on,
    only_on,
    reset,
    stack,
)
from tests.stats.arrays import of_several_lengths, spread_in_groups
from tests.support import Table, quiet

WIDE = 7 * 1024


def drawn(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def spoilt(array):
    array.flat[[1, 7, 8]] = np.nan, np.inf, -np.inf
    return array


@contextlib.contextmanager
def reduced_on_the_device(is_on_device):
    with pytest.MonkeyPatch.context() as patch:
        if BACKEND == "torch":
            patch.setattr(
                primitives().ops, "device_of", lambda a: a.device if is_on_device else None
            )
        else:
            name = f"tb_layerstats.backends.keras.primitives.{BACKEND}.is_accelerator"
            patch.setattr(name, lambda _: is_on_device)
        yield patch


@pytest.fixture
def reducer():
    with reduced_on_the_device(True), np.errstate(all="ignore"):
        yield Reducer(primitives().ops)


def assert_alike(ours, reference, *kinds):
    expected = catalog.evaluate(reference, *kinds)
    assert catalog.evaluate(ours, *kinds) == pytest.approx(expected, 1e-4, 0, nan_ok=True)
    np.testing.assert_allclose(ours.histogram(), reference.histogram())


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        pytest.param("bfloat16", marks=pytest.mark.long),
        pytest.param("int8", marks=pytest.mark.long),
    ],
)
def test_weights(dtype, reducer):
    matrix = drawn(9, 5)
    cases = [matrix * 9, matrix * 0, matrix * 0 + 3]
    if dtype != "int8":
        cases += [spoilt(drawn(9, 5)), matrix * np.nan, matrix + 100, matrix * 1e37, matrix * 1e-30]
    cases = [each.astype(dtype) for each in cases]
    tensors = [ops.cast(ops.convert_to_tensor(each.astype("float32")), dtype) for each in cases]
    asked = [reducer.weight(tensor, -1, True) for tensor in tensors]
    for case, fetch in zip(cases, asked, strict=True):
        assert_alike(fetch(), reduce_weight(case, -1), "weight", "matrix")
    for case, tensor in zip(cases[:3], tensors, strict=False):  # Fingerprints are made of these.
        assert reducer.sample(tensor)().tobytes() == Reducer().sample(case)().tobytes()


@pytest.mark.long
def test_the_spectrum_of_a_large_kernel(reducer, monkeypatch):
    monkeypatch.setattr(variables, "GRAM", 0)
    kernel = drawn(2, 2, 2, 40, 260) + 0.1
    found = reducer.weight(ops.convert_to_tensor(kernel), -1, True)().spectral_norm
    assert found == pytest.approx(np.linalg.norm(kernel.reshape(-1, 260), 2), rel=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("spoil", [spoilt, lambda values: values * 1e15, np.zeros_like])
def test_an_unusual_output(spoil, reducer):
    values, reference = spoil(np.tanh(3 * drawn(8, 4, 300))), ReducedActivation(False, (-1, 1), 0)
    for is_careful in (False, True):
        ours = reducer.activation(ops.convert_to_tensor(values), False, (-1, 1), 0, is_careful)
        for batch in np.split(values, 2):
            ours.add(ops.convert_to_tensor(batch), 4)
        if ours.finish():
            break
    for batch in np.split(values, 2):
        reference.add(batch, 4)
    assert reference.finish()
    assert_alike(ours, reference, "activation")


@long_except_on("tensorflow", "torch")
def test_the_spread_of_examples_of_several_lengths(reducer):
    batches = of_several_lengths(200)[:3]  # Each shape is compiled anew.
    ours = reducer.activation(ops.ones(1), False, None, -1)
    for batch in batches:
        ours.add(ops.convert_to_tensor(batch), len(batch))
    assert ours.finish()
    assert ours.spread == pytest.approx(spread_in_groups(batches), rel=1e-4)


def test_arrays_of_any_type_come_back_as_they_were(reducer, monkeypatch):
    monkeypatch.setattr(compiled_ops, "_MOST_JOINED", 2)
    arrays = [drawn(3) > 0, drawn(2, 3), np.array(7, np.int32), drawn(0, 2), np.float16([1, 2])]
    fetched = primitives().ops.fetch(list(map(ops.convert_to_tensor, arrays)))
    for array, values in zip(arrays, fetched, strict=True):
        np.testing.assert_array_equal(values, array, strict=True)


@only_on("tensorflow")
@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_wide_output_calls_the_host_only_on_a_cpu(is_on_device):
    network = keras_network(stack(layers.Dense(2000)))
    with reduced_on_the_device(is_on_device):
        probe = network.probe(network.nodes()[0], network.read_examples(X, 8, None), Options())
    kinds = {op.type for op in probe._function.trace.graph.get_operations()}
    assert any("PyFunc" in kind for kind in kinds) != is_on_device


def trained(*callbacks):
    reset()
    hidden = [layers.Embedding(20, 1024, name="table"), layers.GlobalAveragePooling1D(name="pool")]
    model = stack(*hidden, shape=(7,), dtype="int32", optimizer="adam")
    fit(model, *callbacks, x=PADDED, y=Y, epochs=1)
    return model


@long_except_on("tensorflow")
def test_a_fit_has_the_same_numbers_and_one_transfer_a_measurement(tmp_path):
    callback = functools.partial(
        ls.LayerStats, write_graph=False, exclude="pool", gradient_window=4
    )
    with reduced_on_the_device(False), quiet():
        model = trained(callback(tmp_path / "host"))
    transfers, fetch = [], primitives().ops.fetch

    def counted(arrays):
        found = fetch(arrays)
        transfers.append(sum(each.nbytes for each in found))
        return found

    with reduced_on_the_device(True) as patch, quiet():
        patch.setattr(primitives().ops, "fetch", counted)
        patch.setattr(Reducer, "_in_numpy", None)
        other = trained(callback(tmp_path / "device"))
    assert_same_state(model, other, 0 if primitives().ops.device_of(ops.ones(1)) is None else 1e-5)
    expected = Table(tmp_path / "host").cells
    assert {"epsilon_fraction", "info_ty", "average_precision"} <= {key[3] for key in expected}
    assert Table(tmp_path / "device").cells == pytest.approx(expected, 2e-3, 1e-6)
    # The wide output alone has 4 × N × WIDE bytes. Most of what comes back is its sketch.
    assert 4 * N * 500 < max(transfers) < 4 * N * WIDE / 10
    # The third step's look fetches one batch's scores, and each of the two rounds of experiments
    # a few from its two passes.
    assert [size > 1000 for size in transfers] == [False] * 3 + [True] * 2 + [False] * 2


@only_on("jax")
@pytest.mark.parametrize("alike", [2, 5])
def test_each_gradient_has_its_own_norm_whether_it_is_stacked_or_not(alike):
    from tb_layerstats.backends.keras.engines.jax.bundles import squared_norms

    shapes = [shape for at in range(alike) for shape in ((3,), (at + 1, 2))]
    gradients = [ops.full(shape, at + 1.0) for at, shape in enumerate(shapes)]
    expected = [np.prod(shape) * (at + 1) ** 2 for at, shape in enumerate(shapes)]
    assert squared_norms(gradients).tolist() == expected


@pytest.mark.long
def test_snapshots_and_replay_take_their_weights_on_the_host(tmp_path):
    reset()
    model = stack(layers.Dense(4, name="hidden", lora_rank=2))
    with reduced_on_the_device(True), quiet():
        fit(model, ls.LayerStats(tmp_path, snapshots=True, write_graph=False), epochs=1)
        replay = ls.Replay(tmp_path, model=model)
        assert replay.steps == Table(tmp_path).steps
        assert any(axes.has_data() for axes in replay.draw(["weights"]).axes)
