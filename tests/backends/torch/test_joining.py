"""The probe runs several of training's calls as one, where that changes nothing."""

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.task import summary
from tb_layerstats.task.experiments.experimenter import Experimenter
from tests.backends.torch import loops
from tests.support import Table

SIZES = []


@pytest.fixture(autouse=True)
def without_experiments(monkeypatch):
    """Their calls would be the last ones."""
    monkeypatch.setattr(Experimenter, "round_due", lambda *_: None)


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(6, 8), nn.Linear(8, 3), middle

    def forward(self, x, gain, *, shift):
        SIZES.append(len(x))
        return self.last(self.middle(self.first(x) * gain + shift))


def same(step):
    return torch.full((8,), 2.0), 1


CASES = {
    "alike": (torch.tanh, same, loops.STEPS),
    "another number": (torch.tanh, lambda step: (same(step)[0], step // 2), 2),
    "another tensor": (torch.tanh, lambda step: (torch.full((8,), step + 1.0), 1), 1),
    "examples mix": (lambda x: x - x.mean(0), same, 1),
    "a batch chooses": (lambda x: x * (1 + (x[0, 0] > x[1, 0]) + 2 * (x[0, 1] > 1)), same, 1),
    "a limit": (lambda x: x + torch.ones(loops.BATCH, 8)[: len(x)], same, 1),
}


@pytest.mark.parametrize("case", CASES)
def test_calls_are_joined_only_where_the_outputs_stay_the_same(case, tmp_path):
    (middle, arguments, calls_in_one), data = CASES[case], loops.batches()

    def call(model, step):
        gain, shift = arguments(step)
        return model(data[step][0], gain, shift=shift)

    def program(watch):
        model = Model(middle)
        optimizer, truth = torch.optim.SGD(model.parameters(), 0.1), loops.Truth(model)
        watch(model, loss=(loss := nn.CrossEntropyLoss()))
        for step, (_, y) in enumerate(data):
            optimizer.zero_grad()
            loss(call(model, step), y).backward()
            truth.note()
            optimizer.step()
        return truth

    table, model = loops.compare(program, tmp_path)
    assert max(SIZES[-2:]) == calls_in_one * loops.BATCH
    outputs = np.concatenate([loops.flat(call(model, step)) for step in range(loops.STEPS)])
    loops.assert_moments(table, loops.STEPS, "last", outputs)
    assert table[loops.STEPS, "", "", "label_entropy"] == pytest.approx(np.log2(3))


@pytest.mark.parametrize(
    ("middle", "examples_in_one"),
    [(torch.tanh, 6), (lambda x: x.cumsum(0), 1), (lambda x: x.squeeze(0), 1)],
    ids=["apart", "a sequence", "squeezed"],
)
def test_lone_examples_are_joined_too(middle, examples_in_one, tmp_path):
    model, x = loops.seeded(lambda: Model(middle)), loops.batches()[0][0][:6]
    model.last = nn.Sequential(nn.Tanh(), model.last)
    nn.init.zeros_(model.last[1].weight)  # The results hide what happens inside.
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with ls.watch(model, tmp_path):
        for example in x.split(1):
            optimizer.zero_grad()
            model(example, 2, shift=1).sum().backward()
            optimizer.step()
    assert SIZES[-1] == examples_in_one
    loops.assert_moments(Table(tmp_path), 6, "first", loops.flat(model.first(x)))


def test_the_loss_in_training_mode_is_that_of_trainings_own_batches(tmp_path):
    data = [(x + 5 * at, x[:, :3].argmax(1)) for at, (x, _) in enumerate(loops.batches(size=32))]
    model = loops.seeded(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))
    with ls.watch(model, tmp_path, loss=(loss := nn.CrossEntropyLoss())):
        loops.train(model, torch.optim.SGD(model.parameters(), 0.5), loss, data * 64)
    [fit] = summary.decoded(loops.records(tmp_path)[-1].moment.task).fits
    expected = np.mean([loss(model(x), y).item() for x, y in data])
    assert fit.training_mode_loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("has_critic", [True, False])
def test_a_loss_is_not_put_down_to_a_model_whose_outputs_it_does_not_get(tmp_path, has_critic):
    models = {"maker": nn.Sequential(nn.Linear(6, 3)), "critic": nn.Sequential(nn.Linear(3, 3))}
    optimizer = torch.optim.SGD(nn.ModuleDict(models).parameters(), 0.1)
    with ls.watch(models, tmp_path):
        for x, _ in loops.batches(size=32):
            optimizer.zero_grad()
            made = models["maker"](x)
            nn.functional.mse_loss(
                models["critic"](made) if has_critic else made, x[:, :3]
            ).backward()
            optimizer.step()
    [fit] = summary.decoded(loops.records(tmp_path)[-1].moment.task).fits
    assert fit.layer in (("", "critic/0") if has_critic else ("maker/0",))
