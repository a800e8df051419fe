"""What would harm a run only on a GPU: a bad index, a collective, a generator that is set, and the
operations that deterministic mode refuses or slows down."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn import functional as F

from tb_layerstats.backends.torch.model.own_calls import is_isolated
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tests.backends.torch import loops
from tests.backends.torch.loops import BATCH, mlp
from tests.backends.torch.test_models import Case, Net, ids
from tests.gpu.promises import assert_harmless, assert_promises, counting, needs_simulation
from tests.gpu.test_traffic import wide

long = pytest.mark.long


@contextlib.contextmanager
def first_of_two_ranks():
    """The other rank does not exist, and collectives leave their tensors as they are."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake", rank=0, world_size=2, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@needs_simulation
def test_the_device_notices_each_hazard(deterministic):
    values, places = torch.ones(3).cuda(), torch.tensor([0, 3]).cuda()
    with counting() as counts, first_of_two_ranks():
        with pytest.raises(IndexError):
            values[places]
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with pytest.raises(RuntimeError, match="deterministic"):
            values.histc()
        dist.all_reduce(values)
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        values.scatter_add(0, places[:1], values)
        late = values.to("cpu", non_blocking=True)
        assert late.isnan().all()
        assert len(values[values > 0]) == late.sum() == 3
    once = "asserts", "collectives", "generators_set", "sorting_scatters", "waits"
    assert counts == dict.fromkeys(once, 1) | {"bytes_to_host": 12}


def count_to(n, like, step=1):
    return torch.arange(0, n, step, device=like.device)


def bipartite(s, edges, users):
    """Its first input has two rows, and a layer has two units, so their axes have to be told."""
    messages = s.user(users)[edges[0]] * s.item(edges[1])
    return s.out(messages.new_zeros(BATCH, 2).index_add(0, edges[0], messages))


def edges_of(x):
    return torch.stack([count_to(30, x) % BATCH, count_to(30, x) + 20])


INDEXED = {
    "a bipartite graph": Case(
        lambda: Net(bipartite, user=nn.Linear(6, 2), item=nn.Embedding(50, 2), out=nn.Linear(2, 3)),
        [],
        lambda model, x: model(edges_of(x), x),
    ),
    "offsets first": Case(
        lambda: Net(
            lambda s, offsets, words: s.out(s.bag(words, offsets)),
            bag=nn.EmbeddingBag(3, BATCH),
            out=nn.Linear(BATCH, 3),
        ),
        [],
        lambda model, x: model(count_to(x.numel(), x, 6), ids(x).flatten()),
    ),
    "gathered positions": Case(
        lambda: Net(lambda s, x, places: s.body(x).flatten(0, 1)[places], body=mlp()),
        [],
        lambda model, x: model(x, count_to(BATCH * BATCH, x, BATCH) + BATCH - 1),
        shape=(BATCH, 6),
    ),
}


@pytest.mark.parametrize("name", INDEXED)
def test_no_index_is_made_up(name, tmp_path):
    assert assert_harmless(INDEXED[name], tmp_path).table.tensors("activation_std")


class Weighted(nn.Module):
    """It makes a tensor on its device, and moves another there."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, scores, targets):
        weights = torch.ones(scores.shape, device=self.device)
        return F.binary_cross_entropy(scores.to(self.device), targets.to(self.device), weights)


@pytest.mark.parametrize(
    ("make", "is_default"),
    [(lambda device: nn.BCELoss(), True), (Weighted, False)],
    ids=["on the default device", "on a device of its own"],
)
def test_a_loss_is_never_tried_there_on_values_that_it_refuses(make, is_default, tmp_path):
    def program(watch, on):
        model, loss = mlp().append(nn.Sigmoid()).to(on.device), make(on.device)
        optimizer, data = torch.optim.SGD(model.parameters(), 0.1), on.batches()
        with torch.device(on.device) if is_default else contextlib.nullcontext():
            recorder = watch(model, loss=loss)
            for x, y in data:
                optimizer.zero_grad()
                loss(model(x), (y[:, None] == count_to(3, y)).float()).backward()
                optimizer.step()
            recorder.close()
        return on.truth(model)

    assert_promises(program, tmp_path)
    tasks = [loops.records(tmp_path / each)[0].moment.task for each in ("gpu", "cpu")]
    assert type(make("cpu")).__name__ in tasks[0] and tasks[0].count(":") == tasks[1].count(":")


@long
@needs_simulation
def test_sync_batch_norm_never_gathers_for_us(tmp_path, monkeypatch):
    calls = []

    class Gathers:
        """PyTorch's own needs kernels that only CUDA has."""

        def apply(x, weight, bias, mean, variance, epsilon, momentum, group, ranks):
            calls.append(is_isolated())
            dist.all_reduce(x.detach().sum(0), group=group)
            return F.batch_norm(x, mean, variance, weight, bias, True, momentum, epsilon)

    def make():
        model = nn.Sequential(nn.Linear(6, 8), nn.SyncBatchNorm(8), nn.ReLU(), nn.Linear(8, 3))
        model = nn.parallel.DistributedDataParallel(model.cuda(), init_sync=False)
        model.register_comm_hook(None, noop_hook)
        model.logger = mock.Mock()  # The real one times the passes with CUDA's events.
        return model

    monkeypatch.setattr(nn.modules.batchnorm, "sync_batch_norm", Gathers)
    # The running mean lags behind these inputs, which has the loss tried in training mode too.
    shifts = itertools.cycle([3] * 40 + [0] * 90)
    program = Case(make, [], lambda model, x: model(x + next(shifts)))
    with first_of_two_ranks():
        watched = assert_harmless(program, tmp_path, steps=130, schedule=None)
    assert watched.machine.total["collectives"] >= 130 and not any(calls)
    assert "1" in watched.table.layers("activation_std")


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=long)])
def test_the_dropout_of_a_recurrent_layer_is_left_alone(kind, tmp_path):
    def run(s, x):
        # It seeds and draws at inference too.
        with torch.random.fork_rng([0]) if not s.training else contextlib.nullcontext():
            noise = torch.randn_like(x)
        return s.out(s.core(x + noise)[0][:, -1])

    def make():
        return Net(run, core=kind(6, 5, 2, batch_first=True, dropout=0.5), out=nn.Linear(5, 3))

    assert "core" in assert_harmless(Case(make, [], shape=(2, 6)), tmp_path).table.layers(
        "activation_std"
    )


def test_deterministic_mode_meets_no_scatter_and_no_refusal(deterministic, tmp_path):
    assert_promises(Case(lambda: wide(1), [], shape=(6, 16), optimizer=torch.optim.SGD), tmp_path)


@pytest.mark.parametrize("shape", [(1, 500), (7, 90), (300, 9)])
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_cells_are_counted_alike_in_either_mode(shape, is_deterministic, deterministic):
    torch.use_deterministic_algorithms(is_deterministic)
    cells = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 131.5
    expected = [np.bincount(row.astype(int), minlength=132) for row in cells.numpy()]
    np.testing.assert_array_equal(TorchOps().count(cells.cuda(), 132).cpu(), expected)
