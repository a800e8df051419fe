"""A loss that rises with the data is no trouble where the model makes that data."""

import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tests.support import quiet


def diverged(log_dir, evaluates, rise):
    """Returns the answer of that rule on a fit whose targets spread wider from round 8 on."""
    torch.manual_seed(0)
    critic, states = nn.Linear(4, 1), torch.randn(64, 4)
    optimizer, held_out = torch.optim.SGD(critic.parameters(), 0.01), torch.randn(64, 4)
    with quiet(), ls.watch(critic, log_dir):
        for turn in range(16):
            states = states if evaluates == "the training set" else torch.randn(64, 4)
            with torch.no_grad():
                for state in (held_out if evaluates == "held-out data" else states).split(2):
                    critic(state)
            for _ in range(12):
                returns = torch.randn(64) * (rise if turn >= 8 else 1)
                optimizer.zero_grad()
                (critic(states)[:, 0] - returns).square().mean().backward()
                optimizer.step()
    return next(each for each in ls.diagnose(log_dir, hints=True) if each.rule == "diverged")


def test_a_higher_loss_on_new_rollouts_is_not_judged(tmp_path):
    answer = diverged(tmp_path, "a rollout", rise=3)
    assert answer.severity == "not checked"
    assert "its own rollouts" in answer.evidence


@pytest.mark.parametrize(
    ("evaluates", "rise"), [("a rollout", 100), ("the training set", 3), ("held-out data", 3)]
)
def test_any_other_leap_is_found(evaluates, rise, tmp_path):
    assert diverged(tmp_path, evaluates, rise).severity == "error"
