"""What crosses from a GPU to the host, and when."""

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.task.targets.summary import FIRST_BATCHES
from tests.backends.torch import loops
from tests.backends.torch.test_models import Case
from tests.gpu import promises
from tests.gpu.promises import Machine, counting, needs_simulation
from tests.gpu.simulated import simulation
from tests.support import Table, quiet


def wide(blocks):
    """Its outputs are too wide to go to the host whole."""
    hidden = [each for _ in range(blocks) for each in (nn.Conv1d(128, 128, 1), nn.ReLU())]
    last = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 3)
    return nn.Sequential(nn.Conv1d(6, 128, 1), *hidden, *last)


@pytest.mark.parametrize("spoils", [False, pytest.param(True, marks=pytest.mark.long)])
def test_wide_outputs_and_attention_give_the_numbers_of_the_host(spoils, tmp_path):
    def make():
        encoder = nn.TransformerEncoderLayer(16, 2, 300, batch_first=True)
        return nn.Sequential(encoder, nn.Tanh(), *wide(2))

    def program(watch, on):
        truth = Case(make, [], shape=(6, 16), optimizer=torch.optim.SGD)(watch, on)
        truth.model[3].bias.data[0] = np.inf if spoils else 0
        return truth

    run = promises.assert_promises(program, tmp_path, probe_size=4 * loops.BATCH)
    recorded = {key[3] for key in run.table.cells}
    assert {"attention_entropy", "info_ty", "stable_rank", "grad_snr"} <= recorded


@needs_simulation
@pytest.mark.long
def test_a_measurement_sends_little_and_does_not_wait_for_each_layer(tmp_path):
    data, waits = list(Machine("cuda", loops.STEPS).batches((6, 256))), []
    for blocks in (1, 4):
        model = wide(blocks).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with quiet(), ls.watch(model, tmp_path / str(blocks), data=data) as recorder:
            for _ in range(2):
                loops.train(model, optimizer, nn.CrossEntropyLoss(), data[:2])
                with counting() as counts:
                    recorder.record()
        waits.append(counts["waits"])
    activations = 4 * 9 * 128 * 256 * loops.STEPS * loops.BATCH
    # A third of it is the first batches, for the audits of the data.
    assert 0 < counts["bytes_to_host"] < activations / 30
    assert waits[0] == waits[1]


@needs_simulation
def test_other_steps_send_only_the_trace(tmp_path):
    program, steps = Case(lambda: wide(1), [], shape=(6, 4)), 80
    schedule = ls.schedule.steps(steps + 1)
    run = promises.assert_harmless(program, tmp_path, steps=steps, schedule=schedule)
    sent = [step["bytes_to_host"] for step in run.machine.steps]
    assert sent.pop(FIRST_BATCHES - 1) < 1 << 20  # The first targets go to their audit.
    assert sum(sent[2:]) <= steps * 4 * (1 + len(list(run.model.parameters())))


@needs_simulation
@pytest.mark.parametrize("period", [pytest.param(1, marks=pytest.mark.long), 31, 999])
def test_a_leap_is_measured_at_one_step_however_late_the_device_is(period, tmp_path):
    """The device catches up with the host only every so many steps."""
    model, machine = loops.seeded(loops.mlp).to("cuda"), Machine("cuda", 200)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ls.watch(model, tmp_path, gradient_window=4, probe_size=loops.BATCH):
        for step, (x, y) in enumerate(machine.batches(), 1):
            optimizer.zero_grad()
            (nn.functional.cross_entropy(model(x), y) * (99 if step == 140 else 1)).backward()
            optimizer.step()
            if not step % period:
                simulation.catch_up()
    assert [step for step in Table(tmp_path).steps if step > 128] == [192 + 4, 200]
    steps = enumerate(machine.steps, 1)
    waited = [n for n, step in steps if n > 2 and step["waits"] and not step["measurements"]]
    assert waited == [192] * (period > 32)  # It then waits for step 160, with 32 more queued.
