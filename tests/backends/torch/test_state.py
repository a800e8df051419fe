"""Watching leaves no mark on the model, its copies or its data."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tb_layerstats as ls
from tests.backends.torch import loops
from tests.backends.torch.loops import STEPS, Truth, batches, compare, mlp, seeded, train
from tests.support import Table, quiet


class Restless(nn.Module):
    """Every call changes something, in inference mode too."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(3, 6, max_norm=0.5), nn.BatchNorm1d(6)
        self.fixed, self.out = nn.BatchNorm1d(6).eval(), nn.Linear(6, 3)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(6))
        self.calls, self.history, self.plain = 0, [], torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.history.append(0)
        self.seen += 1
        self.plain += 1
        self.mean = self.mean + x.mean(0)
        noise = torch.randn(6) + torch.randn(6, generator=self.generator)
        noise = noise + random.random() + np.random.rand()
        counts = self.calls + len(self.history) + self.seen + self.plain
        x = self.norm(x + self.table((x[:, 0] > 0).long()))
        return self.out(self.fixed(x + noise + counts / 10))


def test_the_probe_leaves_all_state_as_it_was(tmp_path):
    def program(watch):
        model = Restless()
        optimizer, truth = torch.optim.Adam(model.parameters(), 0.1), Truth(model)
        watch(model, statistics={"draws": lambda _: torch.rand(()) + np.random.rand()})
        for x, _ in batches():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            truth.gradients.clear()
            truth.note()
            optimizer.step()
        return truth

    table, _ = compare(program, tmp_path, schedule=ls.schedule.steps(1))
    assert table.over_time("weight_mean", "Restless", "seen") == {n: n for n in range(STEPS + 1)}
    assert len(table.over_time("activation_std", "out", "output")) == STEPS + 1


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"tb_layerstats" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "save": saved_and_loaded,
    "deepcopy, then save": lambda model: saved_and_loaded(copy.deepcopy(model)),
    "export": lambda model: torch.export.export(model, (batches()[0][0],)).module(),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_works_and_records_nothing(name, tmp_path):
    model, loss = seeded(mlp), nn.CrossEntropyLoss()
    with quiet(), ls.watch(model, tmp_path, loss=loss, check_numerics=True):
        train(model, torch.optim.SGD(model.parameters(), 0.1), loss, batches(count=1))
        twin, x = COPIES[name](model), batches()[0][0]
        assert torch.equal(twin(x), nn.Sequential(*model)(x))
        if name != "export":  # An exported module shares the parameters.
            train(twin, torch.optim.SGD(twin.parameters(), 0.1), COPIES[name](loss), batches())
    assert Table(tmp_path).steps == [0, 1]
    assert Table(tmp_path)[1, "", "", "probe_size"] == loops.BATCH


@pytest.mark.parametrize(
    "options",
    [{}, {"generator": True}, {"num_workers": 1, "persistent_workers": True}],
    ids=["global generator", "own generator", "persistent workers"],
)
def test_reading_the_training_loader_keeps_the_order_of_the_data(options, tmp_path):
    def program(watch):
        model, more = mlp(), dict(options)
        more |= {"generator": torch.Generator().manual_seed(0)} if "generator" in more else {}
        loader = DataLoader(TensorDataset(*batches(size=24)[0]), 12, shuffle=True, **more)
        optimizer, truth = torch.optim.SGD(model.parameters(), 0.1), Truth(model)
        watch(model, data=loader)
        for x, _ in (*loader, *loader):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            truth.note()
            optimizer.step()
        return truth

    assert compare(program, tmp_path)[0][0, "", "", "probe_size"] == 24


X, Y = batches(size=40)[0]
DATA = {
    "tensor": X,
    "pair": (X, Y),
    "pair as a list": [X, Y],
    "numpy": (X.double().numpy(), Y.numpy()),
    "keywords": {"input": X},
    "dataset": TensorDataset(X, Y),
    "loader": DataLoader(TensorDataset(X, Y), 16),
    "list of batches": list(zip(X.split(16), Y.split(16), strict=True)),
}


@pytest.mark.parametrize("name", DATA)
def test_data_takes_every_form(name):
    model = seeded(mlp)
    with quiet():
        metrics = ls.inspect(model, DATA[name]).metrics
    assert metrics["probe_size"] == 40
    assert metrics["2/output/activation_std"] == pytest.approx(loops.flat(model(X)).std(), 1e-5)
    assert ("2/output/average_precision" in metrics) == (name not in ("tensor", "keywords"))


@pytest.mark.parametrize("name", ["deepcopy", "pickle"])
def test_a_copy_compiles_whole(name, tmp_path):
    torch.compiler.reset()
    model = seeded(mlp)
    with ls.watch(model, tmp_path):
        twin = torch.compile(COPIES[name](model), fullgraph=True, backend="eager")
    assert torch.equal(twin(X), model(X))


@pytest.mark.parametrize(
    ("classes", "keywords", "expected"),
    [(30, {}, 24), (3, {}, 30), (30, {"probe_size": 40}, 40), (30, {"include": "2"}, 24)],
)
def test_the_default_probe_follows_the_outputs_sizes(
    classes, keywords, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("tb_layerstats.core.examples._VALUES", 25 * (200 + classes))
    model = nn.Sequential(nn.Linear(6, 100), nn.ReLU(), nn.Linear(100, classes))
    loss = nn.CrossEntropyLoss()
    with ls.watch(model, tmp_path, loss=loss, **keywords):
        loops.train(model, torch.optim.SGD(model.parameters(), 0.1), loss, loops.batches())
    assert Table(tmp_path)[loops.STEPS, "", "", "probe_size"] == expected


@pytest.mark.parametrize("kind", [tuple, lambda pair: torch.utils.data.TensorDataset(*pair)])
def test_a_small_probe_is_spread_over_sorted_data(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("tb_layerstats.core.examples._VALUES", 1)
    data = kind((torch.randn(600, 6), torch.arange(600) // 200))
    ls.watch(loops.mlp(), tmp_path, loss=nn.CrossEntropyLoss(), data=data).close()
    assert Table(tmp_path)[0, "", "", "probe_size"] == 32
    assert Table(tmp_path)[0, "", "", "label_entropy"] > 1.4
