"""Small training programs, and the same statistics computed by hand."""

import copy
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.support import Table, quiet

STEPS, BATCH = 4, 12


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


def batches(shape=(6,), classes=3, count=STEPS, size=BATCH):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(size, *shape, generator=generator), torch.arange(size).roll(i) % classes)
        for i in range(count)
    ]


def seeded(make):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    return make()


def random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


def train(model, optimizer, loss, data):
    for x, y in data:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def flat(tensor):
    return tensor.detach().to_dense().double().cpu().numpy().ravel().copy()


class Truth:
    """What an unwatched loop says of itself. It is told of each gradient that an update uses."""

    def __init__(self, model):
        self.model = model
        self.gradients = defaultdict(list)
        self.before = {}

    def note(self, scale=1.0, parameters=None):
        chosen = None if parameters is None else set(map(id, parameters))
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None and (chosen is None or id(parameter) in chosen):
                self.gradients[name].append(flat(parameter.grad) / scale)
                self.before[name] = flat(parameter)

    def check(self, table, step, rel=1e-4, root="", steps_a_batch=1):
        assert self.gradients
        for name, parameter in self.model.named_parameters():
            layer, _, tensor = name.replace("_orig_mod.", "").replace(".", "/").rpartition("/")
            place = step, layer or root or type(self.model).__name__, tensor
            weight = flat(parameter)
            expected = {"weight_norm": np.linalg.norm(weight), "weight_std": weight.std()}
            if name in self.gradients:
                window, before = np.array(self.gradients[name]), self.before[name]
                expected["grad_norm"] = np.linalg.norm(window[-1])
                expected["grad_mean_norm"] = np.linalg.norm(window.mean(axis=0))
                expected["grad_std_norm"] = np.linalg.norm(window.std(axis=0))
                if before.any():
                    change = np.linalg.norm(weight - before)
                    expected["update_ratio"] = change / np.linalg.norm(before)
            else:
                assert (*place, "grad_norm") not in table
            for statistic, value in expected.items():
                found = table[(*place, statistic)]
                assert found == pytest.approx(value, rel=rel, abs=1e-7), (name, statistic)
        norm = np.linalg.norm(np.concatenate([each[-1] for each in self.gradients.values()]))
        assert table[step, "", "", "grad_global_norm"] == pytest.approx(norm, rel=rel)
        if len(set(map(len, self.gradients.values()))) == 1:
            steps = zip(*self.gradients.values(), strict=True)
            norms = [np.linalg.norm(np.concatenate(each)) for each in steps]
            traced = [v for at, v in table.traced("grad_global_norm").items() if at <= step]
            traced = list(np.linalg.norm(np.reshape(traced, (-1, steps_a_batch)), axis=1))
            assert traced[-len(norms) :] == pytest.approx(norms, rel=rel)


class Machine:
    """Where a program runs. The tests in tests/gpu give the same programs another."""

    device, batches, truth = "cpu", staticmethod(batches), Truth


class Unwatched:
    """Stands in for `watch` and for its recorder."""

    def __init__(self, *_, **__):
        pass

    log = end_epoch = close = __init__


def compare(program, log_dir, step=STEPS, rel=1e-4, **keywords):
    """Runs `program(watch)`, which returns its `Truth`, without and with watching.

    Weights, buffers and random states must be identical, nothing may warn, and the record must
    agree with the truth. Returns the table and the trained model.
    """
    truth = seeded(lambda: program(Unwatched))
    states, recorders = random_states(), []

    def watch(model, **more):
        options = {"schedule": ls.schedule.steps(step)} | keywords | more
        recorders.append(ls.watch(model, log_dir, **options))
        return recorders[-1]

    with quiet():
        try:
            watched = seeded(lambda: program(watch)).model
        finally:
            for recorder in recorders:
                recorder.close()
    assert random_states() == states
    assert_identical(watched, truth.model)
    table = Table(log_dir)
    truth.check(table, step, rel)
    return table, truth.model


def assert_identical(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)
    assert [m.training for m in one.modules()] == [m.training for m in other.modules()]


def outputs_by_hand(model, calls, layer):
    """All that a module returns first, each time it is first called, in inference mode."""
    model, found = copy.deepcopy(model).eval(), []

    def keep(module, args, result):
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values())) if isinstance(result, dict) else result[0]
        found[-1].append(flat(result))

    model.get_submodule(layer.replace("/", ".")).register_forward_hook(keep)
    for call in calls:
        found.append([])
        call(model)
    return np.concatenate([each[0] for each in found])


def assert_moments(table, step, layer, values, rel=1e-4):
    found = [table[step, layer, "output", f"activation_{name}"] for name in ("mean", "std")]
    assert found == pytest.approx([values.mean(), values.std()], rel=rel, abs=1e-6), layer


def hooks_on(*modules):
    """How many hooks there are on these modules, their parameters and all optimizers."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    count = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)
    for module in modules:
        count += sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules())
        count += sum(len(p._post_accumulate_grad_hooks or ()) for p in module.parameters())
    return count


def records(log_dir):
    return load_folder(str(log_dir)).records
