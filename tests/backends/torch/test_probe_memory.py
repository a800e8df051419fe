"""The probe, listening and the study of the task keep to the memory budget."""

import contextlib
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerstats as ls
from tb_layerstats import memory
from tb_layerstats.backends.torch.probe import attention, heads
from tb_layerstats.backends.torch.probe.keeping import Keeper
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tb_layerstats.core import examples
from tb_layerstats.stats import catalog
from tb_layerstats.stats.device import activations
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch import loops
from tests.backends.torch.allocations import Allocations
from tests.support import Table, quiet

LOGITS = 1, 8192, 128_000
"""Of one example of an 8B model."""


class OnDevice(TorchOps):
    """Runs the device's kernels on any tensor, at a peak of `peak` bytes."""

    def __init__(self, peak=0):
        self._peak = peak

    def device_of(self, array):
        return array.device

    def usage(self, device):
        return memory.Usage(self._peak, self._peak)


@pytest.fixture
def meta_without_autocast(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())


def on_meta(*shape, **keywords):
    return torch.empty(shape, device="meta", **{"dtype": torch.bfloat16} | keywords)


def notes_of(log_dir):
    moments = load_folder(str(log_dir)).moments
    return " ".join(note for moment in moments for note in moment.notes)


@pytest.mark.parametrize("shape", [(1, 130, 128_000), (130, 128_000)])
@pytest.mark.parametrize("is_extreme", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.usefixtures("meta_without_autocast")
def test_logits_are_reduced_within_the_room_of_a_device(shape, is_extreme):
    """They make three pieces. More positions would only make more of them."""
    reducer, logits = Reducer(OnDevice(peak=33e9)), on_meta(*shape)
    reducer.memory.has_updated = True
    with Allocations() as allocations:
        reducer.activation(logits, False, (-1, 1), -1, is_extreme).add(logits, 1)
    assert 1e8 < allocations.peak < reducer.memory.room(logits.device)
    assert allocations.live < 10e6


@pytest.mark.parametrize("ops", [TorchOps, OnDevice])
@pytest.mark.parametrize("axis", [0, -1])
def test_examples_that_are_reduced_in_parts(ops, axis, monkeypatch):
    monkeypatch.setattr(activations, "MOST_WAITING", 4)
    torch.manual_seed(0)
    # All positions are alike, which is the worst case for a fold.
    values = (1 + torch.randn(3, 1, 700) + torch.arange(3)[:, None, None]).repeat(1, 800, 1)
    values[:, 700:], values[..., :70] = 0, 0
    values, reducer = values.mT.contiguous().mT.bfloat16(), Reducer(ops())
    reduced = reducer.activation(values, False, None, axis)
    tracemalloc.start()
    for batch in values.split(2):
        reduced.add(batch, len(batch))
    assert reduced.finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < memory.TEMPORARIES * memory.LEAST
    exact, found = values.double(), catalog.evaluate(reduced, "activation")
    assert found["activation_std"] == pytest.approx(exact.std(correction=0).item(), 1e-5)
    assert found["dead_fraction"] == pytest.approx(0.1 if axis else 1 / 8)
    spread = exact.var(0, correction=0).sum() / exact.square().mean(0).sum()
    assert found["activation_spread"] == pytest.approx(spread.item(), 0.02)
    distances = torch.pdist(torch.tensor(reduced.matrix()))
    np.testing.assert_allclose(distances, torch.pdist(exact.flatten(1)), 0.15)


@pytest.mark.parametrize("room", [16e6, 1e9])
@pytest.mark.usefixtures("meta_without_autocast")
def test_long_attention_is_summed_within_the_room(room):
    query, key = on_meta(1, 8, 16, 128), on_meta(1, 2, 8192 * (1 + (room > 1e8)), 128)
    mask = on_meta(1, 1, 16, key.shape[2])
    with Allocations() as allocations:
        attention.of_fused_call(room, query, key, key, mask, enable_gqa=True)
    assert 0 < allocations.peak < min(room, 1.2e8)


@pytest.mark.parametrize(
    ("loss", "outputs", "targets"),
    [
        (nn.CrossEntropyLoss(), LOGITS[1:], LOGITS[1:2]),
        (nn.CrossEntropyLoss(), (1, *LOGITS[:0:-1]), LOGITS[:2]),
        (nn.MSELoss(), LOGITS, LOGITS),
        (nn.BCEWithLogitsLoss(), (2, 3, 256, 256, 256), (2, 3, 256, 256, 256)),
    ],
)
def test_little_is_kept_of_a_large_call_of_the_loss(loss, outputs, targets, monkeypatch):
    monkeypatch.setattr("tb_layerstats.backends.torch.probe.keeping.is_plain", torch.is_tensor)
    reducer = Reducer(OnDevice())
    reducer.memory.has_updated = True
    dtype = torch.bfloat16 if targets == outputs else torch.int64
    arguments = [on_meta(*outputs, requires_grad=True), on_meta(*targets, dtype=dtype)]
    with Allocations() as allocations:
        call = Keeper(reducer.memory).loss_call(loss, arguments)
    assert allocations.peak < 2e6
    assert loss(call.outputs, call.targets).shape == ()


def test_many_scores_come_in_pieces_with_their_own_targets(monkeypatch):
    monkeypatch.setattr(heads, "MOST_VALUES", 100)
    targets = torch.randint(5, (2, 7, 9))
    scores = F.one_hot(targets).movedim(-1, 1).float()
    pieces = [fetch() for fetch in heads.scored(Reducer(TorchOps()), scores, targets, 1)]
    assert max(each.scores.size for each in pieces) <= 100
    assert all(np.array_equal(each.scores.argmax(-1), each.targets) for each in pieces)
    assert [t for each in pieces for t in each.targets.flat] == targets.flatten().tolist()


@pytest.mark.parametrize(
    ("widths", "batch", "classes", "size"),
    [
        ([1024, 1024, 20, 20, 10], 128, 10, 1024),
        ([10_816] * 3 + [10], 128, 10, 924),
        ([16] * 2000, 32, 10, 100),
        ([200_000] * 100, 32, 1000, 32),
        ([6144] * 40, 12, 0, 12),
        ([64, 64, 1], 32, 0, 1024),
        ([5000, 5000], 32, 0, 96),
        ([10**9], 1, 0, 2),
    ],
)
def test_the_default_size(widths, batch, classes, size):
    assert examples.default_size(widths, batch, classes) == size


def train(log_dir, model, shape=(6,), steps=2, **keywords):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with quiet(), ls.watch(model, log_dir, **keywords):
        for x, y in loops.batches(shape, count=steps):
            optimizer.zero_grad()
            outputs = model(x)
            F.cross_entropy(outputs, y).backward()
            optimizer.step()
            memory_of_outputs = weakref.ref(outputs.untyped_storage())
            del outputs
            assert memory_of_outputs() is None
    return Table(log_dir)


@pytest.mark.parametrize(("keywords", "size"), [({}, 24), ({"probe_size": 48}, 48)])
def test_examples_keep_to_the_budget_unless_asked_for(keywords, size, tmp_path, monkeypatch):
    batch = 4 * 5000 * loops.BATCH
    monkeypatch.setattr(examples, "EXAMPLES", 2.5 * batch / memory.LEAST)
    monkeypatch.setattr(memory.Memory, "_budget", lambda *_: memory.LEAST)
    table = train(tmp_path, nn.Sequential(nn.Linear(5000, 3)), (5000,), 4, **keywords)
    assert table[4, "", "", "probe_size"] == size


def test_a_batch_that_has_no_room_is_listened_to(tmp_path, monkeypatch):
    monkeypatch.setattr(memory.Memory, "_budget", lambda *_: 100)
    assert train(tmp_path, loops.mlp()).tensors("activation_std", 0)
    assert "no room in memory to copy a batch" in notes_of(tmp_path)


TAKEN = []


class Greedy(nn.Module):
    def forward(self, x):
        assert all(each() is None for each in TAKEN)
        if not self.training:
            TAKEN.append(weakref.ref(made := x + 1))
            made.new_empty(1 << 58)
        return x


def test_a_shadow_that_runs_out_of_memory_frees_what_it_took_and_listens(tmp_path):
    model = nn.Sequential(loops.mlp(), Greedy())
    table = train(tmp_path, model, steps=4, probe_size=12, schedule=ls.schedule.steps(2))
    assert TAKEN and 4 in table.over_time("probe_size")
    assert "no room in memory to run a copy" in notes_of(tmp_path)


def test_a_start_that_is_measured_on_the_first_batch_has_its_task(tmp_path, monkeypatch):
    train(tmp_path / "copied", loops.seeded(loops.mlp), probe_size=loops.BATCH)
    monkeypatch.setattr("tb_layerstats.core.initial.WINDOW", 0)
    table = train(tmp_path / "early", loops.seeded(loops.mlp))
    assert table.over_time("probe_size") == {0: loops.BATCH, 2: 2 * loops.BATCH}
    key = 0, "2", "output", "average_precision"
    assert table[key] == Table(tmp_path / "copied")[key]
    tasks = (load_folder(str(tmp_path / name)).tasks() for name in ("early", "copied"))
    early, copied = (each[0][1].fits for each in tasks)
    assert repr(early) == repr(copied) and early[0].expects == "softmax_logits"


def test_a_large_unreduced_loss_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("tb_layerstats.backends.torch.loop.loss_calls.MOST_VALUES", 10)
    model, loss, x = loops.mlp(), nn.MSELoss(reduction="none"), torch.randn(8, 6)
    with quiet(), ls.watch(model, tmp_path, loss=loss):
        (value := loss(model(x), x[:, :3])[x[:, 3:] > 0].mean()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert Table(tmp_path).traced("loss") == pytest.approx({1: value.item()})
