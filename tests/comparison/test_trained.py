"""Real training: seeds do not differ, and each planted change is named first."""

import itertools

import pytest

import tb_layerstats as ls
from tb_layerstats.comparison.differences import differences
from tb_layerstats.comparison.pair import Pair
from tb_layerstats.comparison.summary import settings_of
from tb_layerstats.storage.logdir import load_folder
from tests.support import quiet

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # Idle threads spin, and make these tiny runs ten times slower.


def train(folder, seed, change=lambda model: None, rate=0.01, scale=1):
    nn, teacher = torch.nn, torch.randn(16, 4, generator=torch.Generator().manual_seed(99))
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    )
    change(model)
    loss, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), rate)
    with quiet(), ls.watch(model, folder, loss=loss, probe_size=64):
        for _ in range(128):
            x = torch.randn(32, 16)
            optimizer.zero_grad()
            loss(model(scale * x), (x @ teacher).argmax(1)).backward()
            optimizer.step()
    return load_folder(str(folder))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train(tmp_path_factory.mktemp("base"), seed=0)


def test_seeds_do_not_differ_and_record_their_settings(base, tmp_path):
    runs = [base, *(train(tmp_path / str(seed), seed) for seed in (1, 2))]
    assert [differences(Pair(*pair)) for pair in itertools.permutations(runs, 2)] == [[]] * 6
    expected = {"learning_rate": 0.01, "batch_size": 32, "optimizer": "Adam", "parameters": 1732}
    assert settings_of(base) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"rate": 0.1}, ("", "learning_rate", 1)),
        ({"scale": 50}, ("0", "activation_std", 0)),
        ({"change": lambda model: model[2].weight.data.mul_(5)}, ("2", "weight_norm", 0)),
        ({"change": lambda model: model[2].requires_grad_(False)}, ("2", "trainable", 0)),
    ],
)
def test_the_cause_comes_first(base, tmp_path, change, expected):
    first, *_ = differences(Pair(base, train(tmp_path, seed=1, **change)))
    assert (first.layer, first.statistic, first.step) == expected
