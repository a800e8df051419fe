"""`watch` on a plain loop: what it records, how it ends, and what it refuses."""

import copy

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch import loops
from tests.backends.torch.loops import STEPS, Truth, batches, compare, mlp, seeded, train
from tests.support import Table, quiet, run_python, summaries


def plain(watch, make=mlp, data=None):
    model, loss = make(), nn.CrossEntropyLoss()
    optimizer, truth = torch.optim.Adam(model.parameters(), 0.01), Truth(model)
    watch(model, loss=loss)
    for x, y in data or batches():
        optimizer.zero_grad()
        loss(model(x), y).backward()
        truth.note()
        optimizer.step()
    return truth


def joined(data):
    return tuple(map(torch.cat, zip(*data, strict=True)))


@pytest.mark.parametrize("given", [False, True], ids=["copied", "data="])
def test_weights_gradients_and_activations_are_those_by_hand(tmp_path, given):
    x, y = joined(batches())
    table, model = compare(plain, tmp_path, data=(x, y) if given else None)
    assert table.steps == [0, STEPS]
    for step, net in ((0, seeded(mlp)), (STEPS, model)):
        for depth in range(3):
            loops.assert_moments(table, step, str(depth), loops.flat(net[: depth + 1](x)))
        scores = net(x).double().softmax(1).detach().numpy()
        expected = average_precision_score(np.eye(3)[y], scores)
        assert table[step, "2", "output", "average_precision"] == pytest.approx(expected)
        norms = net[0].weight.detach().norm(dim=0).mean().item()
        assert table[step, "0", "weight", "average_norm"] == pytest.approx(norms)
    assert table[STEPS, "", "", "label_entropy"] == pytest.approx(np.log2(3))
    assert table[STEPS, "", "", "learning_rate"] == pytest.approx(0.01)
    assert (STEPS, "1", "output", "info_ty") in table
    tags = {tag for _, tag in summaries(tmp_path)}
    assert {"weights/0/weight", "gradients/2/bias", "activations/1", "pr_curve/2"} <= tags


def test_an_activation_in_place_spoils_no_earlier_output(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))

    table, model = compare(
        lambda watch: plain(watch, make), tmp_path, statistics={"least": lambda o: o.value.min()}
    )
    before = loops.flat(model[0](joined(batches())[0]))
    loops.assert_moments(table, STEPS, "0", before)
    loops.assert_moments(table, STEPS, "1", before.clip(0))
    assert table[STEPS, "0", "output", "least"] == pytest.approx(before.min())


def test_the_record_states_what_things_are(tmp_path):
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(2, 4, 3),
            "norm": nn.BatchNorm2d(4),
            "up": nn.ConvTranspose2d(4, 5, 3),
            "table": nn.Embedding(7, 3),
            "lstm": nn.LSTM(3, 4),
        }
    )
    ls.watch(model, tmp_path).close()
    record = load_folder(str(tmp_path)).records[0]
    found = {
        f"{t.layer}/{t.name}": (t.purpose, t.is_main, t.unit_axis, t.origin)
        for t in record.layout.tensors
    }
    assert record.moment.framework == "torch"
    assert found.items() >= {
        "conv/weight": ("matrix", True, 0, ""),
        "conv/bias": ("bias", False, -1, "fresh"),
        "norm/weight": ("scale", False, -1, "fresh"),
        "norm/running_var": ("state", False, -1, ""),
        "up/weight": ("matrix", True, 1, ""),
        "up/bias": ("bias", False, -1, "fresh"),
        "table/weight": ("embedding", False, -1, ""),
        "lstm/weight_hh_l0": ("recurrent", False, 0, ""),
        "lstm/bias_ih_l0": ("bias", False, -1, "fresh"),
    }.items()  # fmt: skip
    families = {layer.name: layer.family for layer in record.layout.layers}
    assert (families["norm"], families["lstm"]) == ("batch_norm", "gated_cell")


def test_a_trained_model_says_so(tmp_path):
    model = seeded(mlp)
    train(model, torch.optim.Adam(model.parameters(), 0.2), nn.CrossEntropyLoss(), batches())
    ls.watch(model, tmp_path).close()
    tensors = load_folder(str(tmp_path)).records[0].layout.tensors
    assert [t.origin for t in tensors if t.name == "bias"] == ["trained"] * 2


def test_a_dead_channel_is_a_dead_unit(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2)))
    with torch.no_grad():
        model[0].bias[:] = torch.tensor([-100.0, 1, 1, 1])
    metrics = ls.inspect(model, torch.randn(16, 1, 8, 8)).metrics
    assert [metrics[f"{layer}/output/dead_fraction"] for layer in "012"] == [0, 0.25, 0.25]


@pytest.mark.parametrize("pattern", ["0.1.weight", "0/1/weight"])
def test_patterns_take_either_separator(tmp_path, pattern):
    with quiet():
        model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
        ls.watch(model, tmp_path, include=pattern).close()
    assert Table(tmp_path).tensors("weight_norm") == [("0/1", "weight")]


def test_the_loss_is_the_mean_of_what_the_step_logged(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ls.watch(model, tmp_path, schedule=ls.schedule.steps(1)) as recorder:
        for step, (x, _) in enumerate(batches(count=2)):
            model(x).sum().backward()
            recorder.log(loss=step)
            recorder.log(loss=(value := torch.tensor(3.0, requires_grad=True) * 1))
            value /= 100
            optimizer.step()
    assert Table(tmp_path).over_time("logs/loss") == {1: 1.5, 2: 2}


def test_closing_leaves_no_hook_and_measures_the_last_step(tmp_path):
    model, loss = mlp(), nn.CrossEntropyLoss()
    optimizer, others = torch.optim.SGD(model.parameters(), 0.1), loops.hooks_on()
    names = [set(vars(module)) for module in model.modules()]
    with ls.watch(model, tmp_path, loss=loss, check_numerics=True) as recorder:
        train(model, optimizer, loss, batches())
    assert loops.hooks_on(model, loss) == others
    assert [set(vars(module)) for module in model.modules()] == names
    train(model, optimizer, loss, batches())
    recorder.close()
    assert Table(tmp_path).steps == [0, STEPS]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"snapshots": True}, "for Keras models only"),
        ({"loss": nn.functional.cross_entropy}, r"For a function, leave it out"),
        ({"optimizer": torch.optim.SGD}, "must be an instance"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "none of this model's"),
        ({"scaler": 1024}, "GradScaler"),
        ({"shedule": None}, "Did you mean schedule="),
        ({"data": "train.csv"}, "data= must be a tensor"),
        ({"data": torch.ones(4, 5)}, "cannot run on the probe's examples"),
        ({"data": (torch.ones(4, 6), torch.ones(3))}, "equally long"),
        ({"probe_size": 0}, "at least 1"),
    ],
)
def test_wrong_arguments_fail_at_once_and_leave_nothing(tmp_path, keywords, message):
    model, others = mlp(), loops.hooks_on()
    with pytest.raises((TypeError, ValueError), match=message):
        ls.watch(model, tmp_path / "run", **keywords)
    assert loops.hooks_on(model) == others
    assert not (tmp_path / "run").exists()


def test_each_entry_point_names_the_one_that_fits(tmp_path):
    with pytest.raises(TypeError, match=r"tb_layerstats\.watch"):
        ls.Recorder(tmp_path, mlp())
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module"):
        ls.watch(mlp().state_dict(), tmp_path)


def test_inspect_changes_nothing():
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout()))
    twin, states, x = copy.deepcopy(model), loops.random_states(), joined(batches())[0]
    with quiet():
        metrics = ls.inspect(model, x).metrics
    loops.assert_identical(model, twin)
    assert loops.random_states() == states
    assert all(parameter.grad is None for parameter in model.parameters())
    expected = loops.flat(twin.eval()(x)).std()
    assert metrics["1/output/activation_std"] == pytest.approx(expected, rel=1e-5)
    assert metrics["0/weight/grad_norm"] > 0


WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(tensorflow=None, keras=None)
import torch, tb_layerstats as ls
model, loss = torch.nn.Linear(4, 2), torch.nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
ls.watch(model, sys.argv[1], loss=loss)
for _ in range(3):
    loss(model(torch.randn(20, 4)), torch.arange(20) % 2).backward()
    optimizer.step()
print(ls.inspect(model, torch.randn(20, 4)))
"""


def test_it_needs_no_tensorflow_and_closes_at_exit(tmp_path):
    assert "grad_norm" in run_python("-W", "error::UserWarning", "-c", WITHOUT_TENSORFLOW, tmp_path)
    table = Table(tmp_path)
    assert table.steps == [0, 3]
    assert table.layers("grad_snr") == table.layers("average_precision") == ["Linear"]
