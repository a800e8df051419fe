"""What is certain is announced within the first steps, and a limit ends the run."""

import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.backends.torch.arguments import Settings
from tb_layerstats.backends.torch.watcher import Watcher
from tb_layerstats.core.limit import StepLimit
from tests.core.test_ending import texts
from tests.support import Table, quiet


def mlp(*ending):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 3), *ending)


def steps(model, count, clears=lambda step: True):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(torch.randn(count, 16, 8), 1):
        yield step
        if clears(step):
            optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "clears", "heading", "step"),
    [
        (lambda: mlp(nn.Softmax(1)), bool, "output_mismatch in 3 (Softmax), since step 0", 3),
        (lambda: mlp().eval(), bool, "eval_mode in 1 (Dropout), since step 1", 8),
        (mlp, lambda step: False, "stale_gradients in the model, since step 0", 9),
    ],
)
def test_a_certain_finding_is_told_once_and_early(make, clears, heading, step, tmp_path, capsys):
    model, heard = make(), []

    def note(finding):
        heard.append((present, [each.rule for each in ls.diagnose(tmp_path)] == [finding.rule]))

    with quiet(), ls.watch(model, tmp_path, on_finding=note):
        for present in steps(model, 40, clears):  # noqa: B007
            pass
    out = capsys.readouterr().out
    assert heard == [(step, True)] and out.count("since step") == 1 and heading in out, out
    assert [(at, heading in text) for at, text in texts(tmp_path)] == [(step, True), (40, True)]
    assert Table(tmp_path).steps == [0, 32, 40]


def test_gradients_that_are_cleared_late_raise_no_early_alarm(tmp_path, capsys):
    with quiet(), ls.watch(model := mlp(), tmp_path):
        list(steps(model, 12, lambda step: step > 6))
    assert not capsys.readouterr().out


def test_a_limit_finishes_the_log_before_it_calls(tmp_path):
    model, settings, seen = mlp(), Settings(), []
    settings.limit = StepLimit(5, lambda: seen.append(Table(tmp_path).steps))
    with quiet():
        Watcher(model, tmp_path, settings)
        list(steps(model, 7))
    assert seen == [Table(tmp_path).steps] == [[0, 2, 4, 5]]
    assert ls.diagnose(tmp_path) == []
