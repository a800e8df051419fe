"""The three promises on a GPU, for the audit of the targets."""

import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch.test_targets import by_hand
from tests.gpu.promises import assert_harmless, run


@pytest.mark.parametrize("ahead", [2, pytest.param(0, marks=pytest.mark.long)])
def test_it_is_harmless_and_reads_what_it_does_on_a_cpu(ahead, tmp_path):
    def program(watch, on):
        batches = [each.to(on.device) for each in torch.randint(3, 500, (8, 16, 12))]
        model = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 500)).to(on.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        watch(model)
        for ids in on.each(batches):
            optimizer.zero_grad()
            by_hand(model(ids[:, :10]), ids[:, ahead : 10 + ahead]).backward()
            optimizer.step()
        return on.truth(model)

    assert_harmless(program, tmp_path / "gpu")
    run(program, "cpu", tmp_path / "cpu")
    gpu, cpu = (load_folder(str(tmp_path / each)).tasks()[-1][1].targets for each in ("gpu", "cpu"))
    assert (gpu.shifts, gpu.rows) == (cpu.shifts, 128)
    assert (gpu.shifts.ahead, gpu.shifts.same) == (ahead, "" if ahead else "tokens")
    assert gpu.baseline.loss == pytest.approx(cpu.baseline.loss)


class Causal(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


def test_a_leak_is_told_within_the_first_steps_and_nothing_waits_for_it(tmp_path):
    heard, step = [], 0

    def program(watch, on):
        nonlocal step
        batches = [each.to(on.device) for each in torch.randint(3, 500, (12, 16, 10))]
        model = nn.Sequential(nn.Embedding(500, 8), Causal(), nn.Linear(8, 500)).to(on.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        watch(model, on_finding=lambda finding: heard.append((finding.rule, step)))
        for step, ids in enumerate(on.each(batches), 1):  # noqa: B007
            optimizer.zero_grad()
            (loss := by_hand(model(ids), ids)).backward()
            optimizer.step()
            loss.item()  # The device catches up with the host.
        return on.truth(model)

    assert_harmless(program, tmp_path, steps=12, schedule=ls.schedule.steps(32))
    assert dict(heard)["label_leak"] <= 9
