"""Past the memory budget nothing is copied whole, and what is estimated is within 2%."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerstats as ls
from tb_layerstats import memory
from tb_layerstats.backends.torch.loop.copies import Copier, reduced_at_once
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tb_layerstats.core import variables
from tb_layerstats.stats import reducer
from tb_layerstats.stats.device import kernels
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch import loops
from tests.backends.torch.allocations import Allocations

STEPS = 6
OF_WINDOW = "grad_mean_norm", "grad_std_norm", "grad_snr", "update_ratio"
ROOMY, TIGHT, NONE = 10**9, 14_000_000, 3_000_000


def wide():
    layers = nn.Linear(20, 700), nn.BatchNorm1d(700), nn.Tanh(), nn.Linear(700, 700), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(700, 3))


def channels_last():
    convolution = nn.Conv2d(5, 24_000, 2).to(memory_format=torch.channels_last)
    return nn.Sequential(
        nn.Unflatten(1, (5, 2, 2)), convolution, nn.Flatten(), nn.Linear(24_000, 3)
    )


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4000, 128, sparse=True), nn.Linear(128, 3)

    def forward(self, x):
        return self.head(self.table((x.abs() * 1000).long() % 4000).mean(1))


def train(log_dir, budget, make=wide, scaled=False, prepare=lambda model: None, **keywords):
    """Accumulates and clips, so that a gradient is right only as its last pass leaves it."""
    torch.manual_seed(0)
    model = make()
    prepare(model)
    dtype, optimizer = next(model.parameters()).dtype, torch.optim.SGD(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=96, enabled=scaled)
    keywords = {"schedule": ls.schedule.steps(STEPS)} | keywords
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory.Memory, "_budget", lambda *_: budget)
        patch.setattr(memory.Memory, "room", lambda *_: memory.LEAST)  # Other tests move the peak.
        with ls.watch(model, log_dir, **keywords):
            for step in torch.randn(STEPS, 2, 32, 20).to(dtype):
                optimizer.zero_grad()
                for x in step:
                    scaler.scale(F.cross_entropy(model(x), x[:, :3].argmax(1))).backward()
                scaler.unscale_(optimizer)
                if make is not Sparse:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
    table = ls.read(log_dir)
    keys = zip(*(table[name] for name in ("step", "layer", "tensor", "statistic")), strict=True)
    return model, dict(zip(keys, table["value"], strict=True))


def notes(log_dir):
    return load_folder(str(log_dir)).moments[-1].notes


@pytest.mark.parametrize(
    ("make", "scaled"),
    [
        (wide, False),
        (wide, True),
        (lambda: wide().bfloat16(), False),
        (channels_last, False),
        (Sparse, False),
    ],
    ids=["plain", "scaled", "bfloat16", "channels last", "sparse"],
)
def test_sketches_agree_with_copies(make, scaled, tmp_path):
    plain, exact = train(tmp_path / "exact", ROOMY, make, scaled)
    model, found = train(tmp_path / "sketched", TIGHT, make, scaled)
    loops.assert_identical(model, plain)
    sketched = {key[1:3] for key in found if key[3] == "grad_sketched"}
    assert sketched and variables.SKETCHED in notes(tmp_path / "sketched")
    assert not notes(tmp_path / "exact")
    for key, value in exact.items():
        _, *tensor, name = key
        is_estimate = tuple(tensor) in sketched and name in (*OF_WINDOW, "lost_update_fraction")
        if is_estimate or (name == "noise_scale" and key in found):
            assert found[key] == pytest.approx(value, rel=0.02), key
        elif name.startswith("weight") or (name.startswith("grad") and make is not Sparse):
            assert found[key] == pytest.approx(value, rel=1e-4, abs=1e-9), key


def test_the_start_is_measured_on_the_first_batch_before_the_first_update(tmp_path):
    _, exact = train(tmp_path / "exact", ROOMY, probe_size=32)
    _, found = train(tmp_path / "early", TIGHT // 4, probe_size=128)
    assert [found[step, "", "", "probe_size"] for step in (0, STEPS)] == [32, 128]
    start = {key: value for key, value in found.items() if not key[0]}
    assert start == pytest.approx({key: exact[key] for key in start})
    assert {"activation_std", "weight_norm", "average_precision"} <= {key[3] for key in start}
    assert start[0, "1", "running_mean", "weight_norm"] == 0


def test_weights_that_the_first_backward_pass_changes_do_not_pass_for_the_start(tmp_path):
    def update(parameter):
        parameter.data.sub_(parameter.grad)

    _, found = train(
        tmp_path,
        TIGHT // 4,
        prepare=lambda model: model[3].weight.register_post_accumulate_grad_hook(update),
    )
    assert {key[0] for key in found} == {STEPS}


def test_an_unforeseen_measurement_has_only_the_norm_of_the_last_gradient(tmp_path):
    late = ls.schedule.steps(STEPS + 1)
    _, exact = train(tmp_path / "exact", ROOMY, schedule=late)
    _, found = train(tmp_path / "late", TIGHT, schedule=late)
    for name in ("grad_norm", "grad_snr"):
        key = STEPS, "3", "weight", name
        assert found[key] == pytest.approx(exact[key], rel=0.02 if "snr" in name else 1e-5)
    assert not {(STEPS, "3", "weight", name) for name in ("grad_std", "update_ratio")} & set(found)
    assert variables.NOT_FORESEEN in notes(tmp_path / "late")


def test_without_room_for_sketches_the_last_gradient_is_still_described(tmp_path):
    _, exact = train(tmp_path / "exact", ROOMY)
    _, found = train(tmp_path / "none", NONE)
    for key in [(STEPS, "3", "weight", "grad_std"), (STEPS, "", "", "grad_global_norm")]:
        assert found[key] == pytest.approx(exact[key], rel=1e-5)
    assert not {(STEPS, "3", "weight", name) for name in OF_WINDOW} & set(found)
    assert (STEPS, "", "", "noise_scale") not in found
    assert variables.NO_ROOM in notes(tmp_path / "none")


def test_a_statistic_of_your_own_still_gets_the_whole_gradient(tmp_path):
    own = {"top": lambda seen: np.abs(seen.value).max() if seen.kind == "gradient" else None}
    _, found = train(tmp_path, TIGHT, statistics=own)
    assert found[STEPS, "3", "weight", "top"] == found[STEPS, "3", "weight", "grad_abs_max"]


@pytest.mark.parametrize("changes", [False, True])
def test_a_frozen_weight_is_reduced_again_only_if_it_changes(changes, tmp_path, monkeypatch):
    shapes, reduce = [], reducer.reduce_weight
    monkeypatch.setattr(
        reducer, "reduce_weight", lambda v, *r: shapes.append(v.shape) or reduce(v, *r)
    )
    model = wide()
    frozen = model[3].weight.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ls.watch(model, tmp_path, schedule=ls.schedule.steps(1)):
        for step in range(3):
            model(torch.randn(8, 20)).sum().backward()
            if changes and step == 2:
                frozen.data[345, 67] = 9  # This moves no version counter.
            optimizer.step()
    assert shapes.count((700, 700)) == 1 + changes
    table = ls.read(tmp_path, statistics="weight_abs_max")
    largest = table["value"][(table["layer"] == "3") & (table["tensor"] == "weight")]
    assert len(largest) == 4 and largest[-1] == frozen.abs().max().item()


def test_a_large_frozen_weight_of_16_bits_is_measured(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(20, 60_000).requires_grad_(False), nn.Linear(60_000, 3))

    model, found = train(tmp_path, ROOMY, lambda: make().bfloat16())
    norm = pytest.approx(model[0].weight.double().norm().item(), rel=1e-5)
    assert [found[step, "0", "weight", "weight_norm"] for step in (0, STEPS)] == [norm, norm]


def test_a_probe_that_wants_only_one_batch_is_whole_from_the_start(tmp_path):
    _, found = train(
        tmp_path, 3 * TIGHT, lambda: nn.Sequential(nn.Linear(20, 160), nn.Linear(160, 20_000))
    )
    assert found[0, "", "", "probe_size"] == found[STEPS, "", "", "probe_size"] == 32
    assert (0, "0", "output", "info_xt") in found


@pytest.mark.long
def test_the_budget_at_the_shapes_of_eight_billion_parameters(monkeypatch):
    """One of the 32 blocks is run. The others hold as much again, and reuse its temporaries."""
    block = [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)] + [(4096,)] * 2
    shapes = [(128_256, 4096), *block * 32, (4096,), (128_256, 4096)]
    weights = [nn.Parameter(torch.empty(s, dtype=torch.bfloat16, device="meta")) for s in shapes]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    peak, budget = 76 * 10**9, 2 * 10**9
    monkeypatch.setattr(TorchOps, "usage", lambda *_: memory.Usage(peak, peak, 2 * budget))
    meta = reducer.Reducer(TorchOps())
    meta.memory.has_updated = True
    some = weights[:10]
    grads = {id(weight): weight.grad for weight in some}
    with Allocations() as taken:
        copier = Copier({id(weight): weight for weight in weights}, meta.memory)
        held = [copier.gradients(grads, None), copier.weights(some, {})]
        held += [kept.values.clone() for kept in held[0].values()]
        assert all(copier.is_sketched(id(each)) for each in weights if each.ndim > 1)
        assert 33 * (taken.live - 4 * len(copier._signs.popitem()[1])) < memory.WINDOW * budget
        held.append(reduced_at_once(grads, None, meta))
        held += [meta.weight(each.detach(), 0, each.ndim > 1) for each in some]
        meta.queue.launch()
    assert not any(result.fault for _, results, _ in meta.queue._due for result in results)
    assert len(meta.queue._due) >= len(set(shapes)) and taken.peak < budget


def test_the_results_of_many_pieces_are_not_all_alive_as_arrays_of_their_own():
    """Each would keep the host's allocator from using the place of a piece again."""
    alive, most = weakref.WeakValueDictionary(), 0

    def parts():
        nonlocal most
        for index in range(50):
            alive[index] = part = torch.tensor([index])
            most = max(most, len(alive))
            yield {"sum": part}

    assert kernels.joined(TorchOps(), parts(), 0)["sum"].tolist() == list(range(50))
    assert most <= 4
