"""A loop that nearly fills the GPU with activations finishes, and they are recorded."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.gpu.promises import counting, needs_simulation
from tests.gpu.simulated import simulation
from tests.support import Table, quiet

pytestmark = needs_simulation
STEPS = 3


@pytest.fixture
def memory():
    device = simulation.memory[0]
    limit = device.limit
    yield device
    device.limit = limit


class Words(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids):
        x = self.tokens(ids)
        return self.head(x + self.attention(x, x, x)[0])


def train(memory, log_dir, shape, vocabulary, listens):
    """Returns the peak, and the bytes that went to the host."""
    gc.collect()
    memory.peak = memory.in_use
    torch.manual_seed(0)
    model, ids = Words(vocabulary).to("cuda"), torch.randint(vocabulary, shape).to("cuda")
    if listens:
        model.tokens.register_forward_hook(lambda module, args, result: 2 * result)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    watching = log_dir and ls.watch(model, log_dir, schedule=ls.schedule.steps(STEPS))
    with quiet(), counting() as counts, watching or contextlib.nullcontext():
        for _ in range(STEPS):
            optimizer.zero_grad()
            F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
    return memory.peak, counts["bytes_to_host"]


@pytest.mark.parametrize(
    ("shape", "vocabulary", "listens"),
    [
        ((16, 16), 2000, False),
        ((16, 16), 2000, True),
        pytest.param((1, 256), 20_000, False, marks=pytest.mark.long),
        pytest.param((1, 256), 20_000, True, marks=pytest.mark.long),
    ],
)
def test_a_full_gpu(shape, vocabulary, listens, memory, tmp_path):
    memory.limit = int(train(memory, None, shape, vocabulary, listens)[0] / 0.97)
    train(memory, tmp_path, shape, vocabulary, listens)
    table, moment = Table(tmp_path), load_folder(str(tmp_path)).moments[-1]
    assert (STEPS, "head", "output", "activation_std") in table
    assert ((STEPS, "attention", "output", "attention_entropy") in table) != listens
    assert moment.activation_source == ("training" if listens else "probe")


def test_an_output_that_has_no_room_is_left_out_with_a_note(memory, tmp_path):
    memory.limit = int(train(memory, None, (1, 60), 2000, False)[0] / 0.97)
    train(memory, tmp_path, (1, 60), 2000, False)
    assert Table(tmp_path).layers("activation_std") == ["tokens", "attention"]
    assert any("no room in memory" in note for note in load_folder(str(tmp_path)).moments[-1].notes)


@pytest.mark.long
def test_large_logits_stay_on_the_gpu_and_within_the_budget(memory, tmp_path):
    alone, _ = train(memory, None, (1, 256), 40_000, False)
    peak, sent = train(memory, tmp_path, (1, 256), 40_000, False)
    assert peak - alone < 64e6 and sent < 4 * 256 * 40_000
