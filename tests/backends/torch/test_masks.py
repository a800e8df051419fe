"""The −inf of a mask is no fault, and that of an overflow is."""

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tb_layerstats.stats import catalog
from tb_layerstats.stats.reducer import Reducer
from tests.support import Table, our_warnings, quiet

X = torch.randn(512, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


class Mask(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, x):
        return x + self.mask


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trained(log_dir, *ending, loss=nn.CrossEntropyLoss, steps=40, before=None, **options):
    torch.manual_seed(0)
    model, loss = nn.Sequential(nn.Linear(6, 4), *ending), loss()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with ls.watch(model, log_dir, loss=loss, **options):
        for step in range(steps):
            if before:
                before(step, model)
            rows = slice(step % 8 * 64, step % 8 * 64 + 64)
            optimizer.zero_grad()
            loss(model(X[rows]), Y[rows]).backward()
            optimizer.step()
    return [(finding.rule, finding.layer) for finding in ls.diagnose(log_dir)]


@pytest.mark.parametrize("takes_logarithms", [False, True])
def test_masked_classes_are_healthy_and_are_ranked(tmp_path, capsys, takes_logarithms):
    ending = [Mask(), nn.LogSoftmax(1)][: 1 + takes_logarithms]
    loss = nn.NLLLoss if takes_logarithms else nn.CrossEntropyLoss
    with quiet():
        assert trained(tmp_path, *ending, loss=loss, check_numerics=True) == []
    assert "NaN or Inf" not in "".join(capsys.readouterr())
    table, last = Table(tmp_path), str(len(ending))
    assert table[40, last, "output", "activation_masked"] == table[40, "", "", "probe_size"]
    assert table[40, last, "output", "average_precision"] > 0.9


def test_masked_scores_that_are_no_logarithms_are_found(tmp_path):
    assert trained(tmp_path, Mask(), loss=nn.NLLLoss)[0] == ("output_mismatch", "1")


@pytest.mark.parametrize("start", [0, 20])
@pytest.mark.parametrize("check_numerics", [False, True])
def test_a_mask_is_not_blamed_for_a_later_layers_nan(tmp_path, start, check_numerics):
    def spoil(step, model):
        model[3].function = torch.Tensor.clone if step < start else lambda x: x + torch.nan

    ending = Mask(), Function(lambda x: x.clamp(min=-9)), Function(None)
    with our_warnings():
        found = trained(tmp_path, *ending, before=spoil, check_numerics=check_numerics)
    assert found[0][0] == "nonfinite" and found[0][1] != "1"
    assert found[0][1] == "3" or not check_numerics


@pytest.mark.parametrize("function", [lambda x: x.relu().log(), lambda x: -(200 * x).exp()])
@pytest.mark.parametrize("check_numerics", [False, True])
def test_minus_infinity_that_is_no_mask_is_blamed(tmp_path, function, check_numerics):
    with our_warnings():
        found = trained(tmp_path, Function(function), steps=5, check_numerics=check_numerics)
    assert found[0] == ("nonfinite", "1")


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("other", "masked"), [(2, 6), (-1e9, 6), (-6e4, np.nan), (np.nan, np.nan), (np.inf, np.nan)]
)
def test_the_reducers_count_masks_alike(monkeypatch, on_device, other, masked):
    monkeypatch.setattr(TorchOps, "device_of", lambda _, x: x.device if on_device else None)
    values, reducer = torch.ones(4, 4), Reducer(TorchOps())
    values[torch.ones(4, 4).triu(1) > 0], values[3, 0] = -torch.inf, other
    with np.errstate(all="ignore"):
        output = reducer.activation(values, False, None, -1, True)
        output.add(values, 4)
        assert output.finish()
        found = catalog.evaluate(output, "activation")["activation_masked"]
        also = catalog.evaluate(reducer.weight(values, -1, False)(), "weight")["weight_masked"]
    np.testing.assert_equal([found, also], [masked, masked])
