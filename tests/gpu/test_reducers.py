"""The reducers for accelerators and shards agree with NumPy's."""

import numpy as np
import pytest
import torch

from tb_layerstats.backends.torch.tensors.ops import TorchOps, to_numpy
from tb_layerstats.stats import catalog
from tb_layerstats.stats.activations import ReducedActivation
from tb_layerstats.stats.device import activations, kernels, requests, shards, variables
from tb_layerstats.stats.device.sharded_rows import Layout
from tb_layerstats.stats.gradients import AdamState, GradientSums, reduce_gradient
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.stats.weights import reduce_weight
from tests.stats.arrays import of_several_lengths, spread_in_groups

DEVICE = "cuda"


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def spoilt(tensor):
    tensor.view(-1)[[1, 7, 8]] = torch.tensor([np.nan, np.inf, -np.inf], device=DEVICE)
    return tensor


def with_zero_rows(tensor):
    tensor[0], tensor[:, 1] = 0, 0
    return tensor


WEIGHTS = {
    "scalar": drawn(),
    "vector": drawn(9).relu(),
    "matrix": with_zero_rows(drawn(9, 5)),
    "kernel": with_zero_rows(drawn(5, 3, 2, 4)),
    "one unit": drawn(1, 5),
    "not finite": spoilt(drawn(9, 5)),
    "all NaN": drawn(3, 3) * np.nan,
    "constant": drawn(4, 3) * 0 + 0.1,
    "zeros": drawn(4, 3) * 0,
    "large mean": drawn(9, 5) + 1e5,
    "huge": drawn(9, 5) * 1e37,
    "tiny": drawn(9, 5) * 1e-30,
    "bfloat16": drawn(9, 5).bfloat16(),
    "float64": drawn(9, 5).double() * 1e100,
    "transposed": drawn(9, 5).T,
}
OUTPUTS = {
    "plain": lambda values: values,
    "not finite": spoilt,
    "huge": lambda values: values * 1e15,
    "tiny": lambda values: values * 1e-20,
    "large mean": lambda values: values + 1000,
    "zeros": torch.zeros_like,
    "constant": lambda values: values * 0 + 0.3,
    "bfloat16": torch.Tensor.bfloat16,
}


@pytest.fixture
def reducer():
    with np.errstate(all="ignore"):
        yield Reducer(TorchOps())


def assert_alike(ours, reference, *kinds):
    expected = catalog.evaluate(reference, *kinds)
    assert catalog.evaluate(ours, *kinds) == pytest.approx(expected, 2e-5, 0, nan_ok=True)


def in_shards(reducer, tensor, axis, along, ranks):
    layouts, packed = [Layout(tensor.shape, axis, along)], []
    pieces = tensor.tensor_split(ranks, along)
    asked = [requests.weight(reducer.queue, each, axis, False, "grid") for each in pieces]
    for position, (piece, part) in enumerate(zip(pieces, asked, strict=True)):
        table = shards.ShardTable(layouts, [(position, piece.numel())])
        table.set_weight(0, part())
        packed.append(table.pack())
    [whole] = shards.join(layouts, [*packed[::-1], packed[0]])  # The last is a replica.
    return whole.weight.reduced()


OF_ROWS = {"average_norm", "unit_spread", "zero_rows"}
WIDE = {
    "plain": (lambda w: w, set()),
    "zeros": (torch.zeros_like, set()),
    "equal units": (lambda w: w[:1].expand(w.shape), {"average_norm"}),
    "nearly equal units": (lambda w: 1 + w / 1000, {"unit_spread"}),
    "unused inputs": (lambda w: w * (torch.arange(300, device=DEVICE) % 299 > 0), set()),
    "one large column": (lambda w: w * (1 + 30 * (w[:1] == w[0, 7])), {"average_norm"}),
    "pruned": (lambda w: w * (w > 2), {"zero_rows", "unit_spread", "average_norm"}),
    "tiny": (lambda w: w.double() * 1e-60, {"unit_spread"}),
}


@pytest.mark.parametrize("name", WIDE)
def test_the_rows_of_a_wide_sharded_matrix_are_within_two_percent_or_absent(
    name, reducer, monkeypatch
):
    monkeypatch.setattr(shards, "MOST_BYTES", 0)
    change, absent = WIDE[name]
    tensor = change(drawn(1024, 300))
    found = catalog.evaluate(in_shards(reducer, tensor, 0, 0, 32), "weight")
    expected = catalog.evaluate(reduce_weight(to_numpy(tensor), 0, False), "weight")
    assert {each for each in OF_ROWS if np.isnan(found[each])} == absent
    for each in expected.keys() - absent:
        tolerance = 0.02 if each in OF_ROWS else 1e-4
        assert found[each] == pytest.approx(expected[each], tolerance, 0, nan_ok=True), each


@pytest.mark.parametrize("block", [16, 1024])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_weights_whole_and_in_shards(axis, block, reducer, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", block)
    axes = {name: axis if tensor.ndim > 1 else -1 for name, tensor in WEIGHTS.items()}
    asked = {name: reducer.weight(t, axes[name], t.ndim > 1) for name, t in WEIGHTS.items()}
    for name, tensor in WEIGHTS.items():
        reference, ours = reduce_weight(to_numpy(tensor), axes[name]), asked[name]()
        assert_alike(ours, reference, "weight", *["matrix"] * (tensor.ndim > 1))
        np.testing.assert_allclose(ours.histogram(), reference.histogram(), err_msg=name)
        for along in range(min(tensor.ndim, 2)):
            joined = in_shards(reducer, tensor, axes[name], along, 3)
            assert_alike(joined, reference, "weight")
            buckets, values = joined.histogram(), to_numpy(tensor[tensor.isfinite()]).astype(float)
            if len(set(values)) > 1:
                edges = [*buckets[:, 0], buckets[-1, 1]]
                assert buckets[:, 2].tolist() == np.histogram(values, edges)[0].tolist()


@pytest.mark.parametrize("gram", [0, 1024])
@pytest.mark.parametrize(
    "shaped",
    [
        lambda matrix: matrix,
        lambda matrix: matrix + 0.1,
        lambda matrix: torch.linalg.qr(matrix).Q,
        lambda matrix: matrix[:, :1] * matrix[:1],
    ],
    ids=["random", "one stands out", "orthogonal", "rank one"],
)
def test_a_large_matrix_under_autocast(shaped, gram, reducer, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 1 << 15)
    monkeypatch.setattr(variables, "GRAM", gram)
    tensor = shaped(drawn(300, 260))
    with torch.autocast(DEVICE):
        found = reducer.weight(tensor, 0, True)().spectral_norm
    assert found == pytest.approx(torch.linalg.matrix_norm(tensor, 2).item(), rel=1e-3)


@pytest.mark.parametrize("spoil", [lambda tensor: tensor, spoilt])
@pytest.mark.parametrize("keeps_before", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient(spoil, keeps_before, dtype, reducer, monkeypatch):
    monkeypatch.setattr(kernels, "BLOCK", 16)
    window, weight = drawn(3, 9, 5).relu(), spoil(drawn(9, 5, seed=1)).to(dtype)
    before = (drawn(9, 5, seed=1) + drawn(9, 5, seed=2) / 300).to(dtype)
    arrays = window.sum(0), spoil(window[-1]), before if keeps_before else None
    squares, moments = window.square().sum().item(), (window[0] ** 2, window[1])
    sums = GradientSums(3, arrays[0], squares, 1.0, *arrays[1:], AdamState(*moments, 0.5))
    host = [None if each is None else to_numpy(each) for each in (*arrays, *moments)]
    on_host = GradientSums(3, host[0], squares, 1.0, *host[1:3], AdamState(*host[3:], 0.5))
    reference = reduce_gradient(on_host, to_numpy(weight), widened=dtype.itemsize < 4)
    ours = reducer.gradient(sums, weight)()
    assert_alike(ours, reference, "gradient", "update")
    np.testing.assert_allclose(ours.histogram(), reference.histogram())


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize(("axis", "width"), [(0, 300), (-1, 300), (-1, 40_000)])
def test_a_wide_output(name, axis, width, reducer, monkeypatch):
    monkeypatch.setattr(activations, "LARGEST_PIECE", 12 * width)
    values = drawn(10, 4, width).mul(3).tanh()
    values[:, 2], values[..., 50:80] = 0, 0
    values, reference = OUTPUTS[name](values), ReducedActivation(False, (-1, 1), axis)
    for batch in values.split(4):
        reference.add(to_numpy(batch), len(batch))
    for is_careful in (False, True):
        ours = reducer.activation(values, False, (-1, 1), axis, is_careful)
        for batch in values.split(4):
            ours.add(batch, len(batch))
        if ours.finish():
            break
    assert is_careful == (name in ("not finite", "huge", "tiny"))
    expected = catalog.evaluate(reference, "activation")
    noise = 1e-7 * reference.moments.abs_max
    assert catalog.evaluate(ours, "activation") == pytest.approx(expected, 1e-4, noise, nan_ok=True)
    np.testing.assert_allclose(ours.histogram(), reference.histogram())
    one, other = (
        torch.pdist(torch.tensor(each.matrix()[1:]).double()) for each in (ours, reference)
    )
    np.testing.assert_allclose(one, other, 1e-3)


@pytest.mark.parametrize(("noise", "scale"), [(0, 1), (1e-3, 1), (1, 1), (1, 1e15)])
@pytest.mark.parametrize("whole", [True, False])
def test_the_spread_of_examples_of_several_lengths(whole, noise, scale, reducer, monkeypatch):
    monkeypatch.setattr(activations, "LARGEST_PIECE", 2 * 3 * 200)
    batches = [scale * batch for batch in of_several_lengths(200, noise)]
    ours = reducer.activation(drawn(), whole, None, -1, is_extreme=scale > 1)
    for batch in batches:
        ours.add(torch.from_numpy(batch).to(DEVICE), len(batch))
    assert ours.finish()
    assert ours.spread == pytest.approx(spread_in_groups(batches), rel=1e-4, abs=0)
