"""What crosses from an accelerator to the host, and when. Without one, the CPU stands in."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tb_layerstats as ls
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tests.backends.torch import loops
from tests.support import quiet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2")
"""The operations whose result or whose shape the host has to wait for."""


class Traffic(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.waits, self.fetches, self.bytes = 0, 0, 0
        numpy, fetch = torch.Tensor.numpy, TorchOps.fetch

        def counted_numpy(tensor, **keywords):
            self.bytes += tensor.nbytes
            return numpy(tensor, **keywords)

        def counted_fetch(ops, arrays):
            self.fetches += 1
            return fetch(ops, arrays)

        monkeypatch.setattr(torch.Tensor, "numpy", counted_numpy)
        monkeypatch.setattr(TorchOps, "fetch", counted_fetch)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.waits += operation.overloadpacket.__name__ in WAITS
        return operation(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    monkeypatch.setattr(TorchOps, "device_of", lambda _, t: t.device if is_there(t) else None)


def is_there(tensor):
    return tensor.device.type == DEVICE


def wide(blocks):
    hidden = [each for _ in range(blocks) for each in (nn.Conv1d(128, 128, 1), nn.ReLU())]
    last = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 3)
    return nn.Sequential(nn.Conv1d(6, 128, 1), *hidden, *last).to(DEVICE)


def batches(*shape, **keywords):
    return [(x.to(DEVICE), y.to(DEVICE)) for x, y in loops.batches(shape, **keywords)]


@pytest.mark.parametrize("spoils", [False, True])
def test_a_run_records_what_it_would_on_the_host(spoils, tmp_path, monkeypatch):
    data = batches(6, 16)

    def run(name):
        encoder = nn.TransformerEncoderLayer(16, 2, 300, batch_first=True)
        model = nn.Sequential(encoder, nn.Tanh(), *wide(2)).to(DEVICE)
        optimizer, loss = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss()
        with ls.watch(model, tmp_path / name, loss=loss):
            loops.train(model, optimizer, loss, data)
            if spoils:
                model[3].bias.data[0] = np.inf
        table = ls.read(tmp_path / name)
        places = zip(*(table[k] for k in ("step", "layer", "tensor", "statistic")), strict=True)
        return dict(zip(places, table["value"], strict=True))

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with quiet():
        found = loops.seeded(lambda: run("device"))
        monkeypatch.setattr(TorchOps, "device_of", lambda *_: None)
        expected = loops.seeded(lambda: run("host"))
    assert {"attention_entropy", "info_ty", "stable_rank", "grad_snr"} <= {k[3] for k in found}
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-7, nan_ok=True)


def test_watching_changes_nothing(tmp_path):
    data = batches(6)

    def program(watch):
        model = nn.Sequential(nn.Linear(6, 2000), nn.Tanh(), nn.Dropout(), nn.Linear(2000, 3))
        optimizer, truth = torch.optim.Adam(model.to(DEVICE).parameters()), loops.Truth(model)
        watch(model, loss=(loss := nn.CrossEntropyLoss()))
        for x, y in data:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            truth.note()
            optimizer.step()
        return truth

    table, model = loops.compare(program, tmp_path)
    outputs = model[:2](torch.cat([x for x, _ in data]))
    loops.assert_moments(table, loops.STEPS, "1", loops.flat(outputs))


@pytest.mark.parametrize("loss", [lambda scores, _: scores.square().mean(), nn.CrossEntropyLoss()])
def test_a_measurement_is_one_small_transfer_and_one_for_a_known_loss(loss, tmp_path, monkeypatch):
    """A known loss is tried on the host, where reading its value waits for no device."""
    model, data = wide(4), batches(6, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with quiet(), ls.watch(model, tmp_path, data=data) as recorder:
        for _ in range(2):
            loops.train(model, optimizer, loss, data[:2])
            with Traffic(monkeypatch) as traffic:
                recorder.record()
    activations = 4 * 9 * 128 * 256 * loops.STEPS * loops.BATCH
    is_known = isinstance(loss, nn.Module)
    assert traffic.fetches == 1 + is_known and (is_known or not traffic.waits)
    assert 0 < traffic.bytes < activations / 40


def test_no_other_step_waits(tmp_path, monkeypatch):
    """These copy the probe's examples and the initial weights, sum gradients and keep the trace."""
    model, loss, data = wide(1), nn.CrossEntropyLoss(), batches(6, 4, count=40)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with quiet(), ls.watch(model, tmp_path, loss=loss, schedule=ls.schedule.steps(41)):
        model(data[0][0])  # At the first call it looks whether a checkpoint has been loaded.
        with Traffic(monkeypatch) as traffic, contextlib.ExitStack() as stack:
            if DEVICE == "cuda":
                stack.callback(torch.cuda.set_sync_debug_mode, "default")
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # It calls itself a prototype.
                    torch.cuda.set_sync_debug_mode("error")
            loops.train(model, optimizer, loss, data)
        assert (traffic.fetches, traffic.waits) == (0, 0)
        assert traffic.bytes <= 40 * 4 * (1 + len(list(model.parameters())))
