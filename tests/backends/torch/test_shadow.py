"""A shadow runs in the model's place, and where it cannot, training's own pass is listened to."""

import dataclasses
import random
import tempfile
import threading
import warnings
import weakref
from random import uniform
from typing import ClassVar

import numpy as np
import pytest
import torch
from numpy.random import rand
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import tb_layerstats as ls
from tb_layerstats.backends.torch.model.random_streams import own_random_streams
from tb_layerstats.backends.torch.model.shadow import shadow_of
from tb_layerstats.backends.torch.model.user_code import only_looks
from tb_layerstats.comparison.pair import Pair
from tb_layerstats.core.protocols import CannotProbe
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch import loops
from tests.backends.torch.loops import BATCH, STEPS, batches, mlp, seeded
from tests.support import Table, our_warnings, quiet

WORLD = {}
"""What the models reach as a global variable."""
RNG = np.random.default_rng(0)
GENERATOR = torch.Generator()


class Net(nn.Module):
    def __init__(self, middle=lambda net, h: h, **state):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(6, 8), nn.Linear(8, 3), middle
        for name, value in state.items():
            setattr(self, name, value)

    def forward(self, x):
        x = getattr(x, "features", x)
        WORLD.setdefault("shapes", set()).add(tuple(x.shape))
        return self.b(self.middle(self, self.a(x)))


def run(make, log_dir, wrap=lambda x: x, **keywords):
    """Trains without and with watching, to the same bits. Returns the outputs of `b` too."""

    def program(watch):
        WORLD.clear()
        RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        GENERATOR.manual_seed(0)
        model, outputs = make(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        recorder = watch(model, log_dir, **{"schedule": ls.schedule.steps(2)} | keywords)
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(scores := model(wrap(x)), y).backward()
            outputs.append(loops.flat(scores))
            optimizer.step()
        recorder.close()
        return model, outputs, (loops.random_states(), RNG.random(), GENERATOR.get_state().tolist())

    plain, _, states = seeded(lambda: program(loops.Unwatched))
    watched, outputs, after = seeded(lambda: program(ls.watch))
    loops.assert_identical(watched, plain)
    assert after == states
    return watched, outputs


def hooked(hook):
    def make():
        model = Net()
        model.a.register_forward_hook(hook)
        return model

    return make


def remembers(net, h):
    net.cache["rows"].append(h.detach().mean())
    net.counts += 1
    return h + sum(net.cache["rows"]) + float(net.counts[0])


def writes(net, h):
    row = net.bank[0]
    net.bank.add_(0.1)
    net.other.numpy()[0] += 0.1
    net.b.weight.data.mul_(0.9)
    return h + row + net.other[0]


def enclosing():
    model, calls = Net(), []
    inner = model.b.forward
    model.b.forward = lambda h: (calls.append(0), inner(h) * len(calls) + model.a.bias[:3])[1]
    return model


def local_class():
    calls = []

    class Local(Net):
        def forward(self, x):
            calls.append(0)
            return super().forward(x) / len(calls)

    return Local()


def state_of_class():
    class Shared(Net):
        calls: ClassVar[list] = []

        def forward(self, x):
            self.calls.append(0)
            return super().forward(x) / len(self.calls)

    return Shared()


def with_compiled_part():
    part = torch.compile(nn.Dropout(), backend="eager", fullgraph=True)
    function = torch.compile(lambda h: torch.tanh(h), backend="eager", fullgraph=True)
    return Net(
        lambda net, h: net.act(net.function(net.part(h))),
        part=part,
        function=function,
        act=torch.fft.fftshift,
    )


def burdened():
    model = Net(lock=threading.Lock(), folder=tempfile.TemporaryDirectory(), huge=np.ones(1 << 18))
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.replay, model.last = [[0.0] for _ in range(10_000)], model.a.weight * 2
    return model


def teacher_outside():
    WORLD["teacher"] = nn.BatchNorm1d(8)
    return Net(lambda net, h: WORLD["teacher"](h) + WORLD["teacher"].num_batches_tracked.item())


def pruned():
    model = Net()
    prune.l1_unstructured(model.a, "weight", 0.5)
    nn.utils.spectral_norm(model.b)
    return model


SHADOWED = {
    "nested state": lambda: Net(remembers, cache={"rows": []}, counts=np.zeros(2)),
    "writes": lambda: Net(writes, bank=torch.zeros(4096, 8), other=torch.zeros(1 << 15)),
    "closure": enclosing,
    "local class": local_class,
    "state of the class": state_of_class,
    "compiled part": with_compiled_part,
    "not worth copying": burdened,
    "a module outside": teacher_outside,
    "own generators": lambda: Net(
        lambda net, h: h + net.rng.normal() + net.draw(), rng=RNG, draw=random.random
    ),
    "global generator": lambda: Net(lambda net, h: h + torch.randn(8, generator=GENERATOR)),
    "seeds": lambda: Net(lambda net, h: h if net.training else (torch.manual_seed(1), h)[1]),
    "pruning": pruned,
    "unused lazy layer": lambda: Net(spare=nn.LazyLinear(2)),
}


@pytest.mark.parametrize("name", SHADOWED)
def test_a_shadow_leaves_training_as_it_is(name, tmp_path, monkeypatch):
    monkeypatch.setattr(nn.LazyLinear, "state_dict", lambda *_, **__: {})
    with quiet():
        run(SHADOWED[name], tmp_path)
    assert [each.moment.activation_source for each in loops.records(tmp_path)] == ["probe"] * 3
    assert Table(tmp_path)[STEPS, "", "", "probe_size"] == 2 * BATCH


def reads_its_hook():
    model = Net(lambda net, h: h + net.seen[0], seen=[None])
    model.a.register_forward_hook(lambda *call: model.seen.__setitem__(0, call[2].detach()))
    return model


def sums_its_hook():
    model = Net(lambda net, h: h + (sum(net.seen), net.seen.clear())[0], seen=[])
    model.a.register_forward_hook(lambda *call: model.seen.append(call[2]))
    return model


def reaches_itself():
    WORLD["model"] = Net(lambda net, h: h + WORLD["model"].a.bias)
    return WORLD["model"]


def only_trains(net, h):
    assert net.training, "no inference"
    return h


def counts_in_place(net, h):
    net.counts[0] += 1
    return h * net.counts[0]


LISTENED = {
    "hook replaces": (hooked(lambda module, args, output: 2 * output), "hook of yours"),
    "hook is read": (reads_its_hook, "hook of yours"),
    "hook is summed": (sums_its_hook, "hook of yours"),
    "global variable": (reaches_itself, "global variable"),
    "imported by name": (lambda: Net(lambda net, h: h + uniform(0, 1)), "random generator"),
    "NumPy's generator": (lambda: Net(lambda net, h: h + RNG.normal()), "random generator"),
    "large array": (lambda: Net(counts_in_place, counts=np.zeros(1 << 18)), "read-only"),
    "fails": (lambda: Net(only_trains), "no inference"),
}


@pytest.mark.parametrize("name", LISTENED)
def test_training_is_listened_to_where_no_shadow_is_safe(name, tmp_path):
    make, reason = LISTENED[name]
    with quiet():
        model, outputs = run(make, tmp_path)
    moment, table = loops.records(tmp_path)[-1].moment, Table(tmp_path)
    assert moment.activation_source == "training"
    assert reason in moment.notes[0]
    loops.assert_moments(table, STEPS, "b", outputs[-1])
    assert not table.tensors("info_xt")
    assert loops.hooks_on(model) == ("hook" in name)


@pytest.mark.parametrize("middle", [lambda net, h: h + rand(), lambda net, h: h + RNG.normal()])
def test_no_generator_is_put_back_while_another_thread_may_draw(middle, tmp_path):
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        run(lambda: Net(middle), tmp_path)
    finally:
        done.set()
    assert {each.moment.activation_source for each in loops.records(tmp_path)} == {"training"}


def test_the_nodes_of_a_graph_in_data_are_not_sampled():
    edges = torch.arange(2000).flip(0)
    WORLD.clear()
    ls.inspect(Net(lambda net, h: h + h[net.edges], edges=edges), torch.randn(2000, 6))
    assert WORLD["shapes"] == {(2000, 6)}


def test_a_recomputation_is_not_listened_to(tmp_path):
    def make():
        model = Net(lambda net, h: checkpoint(net.c, h, use_reentrant=True), c=nn.Tanh())
        model.a.register_forward_hook(lambda module, args, output: -output)
        return model

    run(make, tmp_path)
    assert Table(tmp_path).layers("activation_std") == ["a", "c", "b"]


def test_an_input_that_cannot_be_copied_is_listened_to_from_the_start(tmp_path):
    kind = dataclasses.make_dataclass("Batch", ["features", "source"])
    _, outputs = run(Net, tmp_path, lambda x: kind(x, iter(())))
    loops.assert_moments(Table(tmp_path), 0, "b", outputs[0])
    assert "its inputs hold a tuple_iterator" in loops.records(tmp_path)[0].moment.notes[0]


class Graph:
    def __init__(self, features):
        self.edges, self.features = torch.tensor([[0, BATCH - 1], [1, 2]]), features
        self.itself = weakref.ref(self)


def test_objects_are_probed_in_the_shapes_that_training_gave(tmp_path):
    with quiet():
        model, _ = run(Net, tmp_path, Graph, probe_size=5)
    assert WORLD["shapes"] == {(BATCH, 6)}
    loops.assert_moments(Table(tmp_path), STEPS, "b", loops.flat(model(batches()[0][0])[:5]))


def test_no_hook_of_the_user_hears_a_shadow(tmp_path):
    heard, model = [], mlp()
    model[0].register_forward_hook(lambda *_: heard.append("module"))
    model[0].register_full_backward_hook(lambda *_: heard.append("backward"))
    model[0].weight.register_hook(lambda _: heard.append("tensor"))
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: heard.append("global")):
        metrics = ls.inspect(model, batches()[0]).metrics
    assert heard == []
    assert {"0/output/activation_std", "0/weight/grad_norm"} <= metrics.keys()


def test_inspect_says_why_it_has_no_activations():
    with our_warnings() as said:
        metrics = ls.inspect(hooked(lambda m, args, output: -output)(), batches()[0]).metrics
    assert ["hook of yours" in each for each in said] == [True]
    assert "b/output/activation_std" not in metrics


def stores(module, args, output):
    WORLD["features"] = output.detach()
    WORLD["count"] += 1
    return output


def scales(module, args, output):
    output *= 2


def ablates(module, args, output):
    output[0][:, 1] = 0


def clamps(module, args, output):
    output.clamp_(0)


def may_replace(module, args, output):
    return 2 * output if WORLD else None


@pytest.mark.parametrize("hook", [stores, scales, ablates, clamps, may_replace])
def test_a_hook_that_changes_a_result_is_told_from_one_that_looks(hook):
    assert only_looks(hook) == (hook is stores)


def test_a_loss_with_state_is_tried_through_a_shadow(tmp_path):
    class Counting(nn.MSELoss):
        calls = 0

        def forward(self, outputs, targets):
            self.calls += 1
            return super().forward(outputs, targets)

    model, loss = mlp(), Counting()
    data = [(x, x[:, :3]) for x, _ in batches()]
    with ls.watch(model, tmp_path, loss=loss):
        loops.train(model, torch.optim.SGD(model.parameters(), 0.1), loss, data)
    assert loss.calls == STEPS
    assert loops.records(tmp_path)[-1].task.fits[0].expects == "values"


def test_another_thread_sees_no_change():
    model, seen = seeded(mlp), []
    expected = torch.rand(2, generator=torch.Generator().manual_seed(5)).tolist()

    def look():
        warnings.warn("from another thread", stacklevel=1)
        seen.append((model.training, model[0].weight.data_ptr(), torch.rand(1).item()))

    torch.manual_seed(5)
    with pytest.warns(UserWarning, match="another") as said, shadow_of(model) as shadow:
        shadow.copy(model)[0].weight.zero_()
        warnings.warn("from the shadow", stacklevel=1)
        torch.rand(3)
        (thread := threading.Thread(target=look)).start()
        thread.join()
    assert len(said) == 1
    assert seen == [(True, model[0].weight.data_ptr(), expected[0])]
    assert torch.rand(1).item() == expected[1]
    assert model[0].weight.all()


def test_every_kind_of_draw_is_intercepted():
    before, x = torch.get_rng_state(), torch.ones(64)
    with own_random_streams():
        drawn = [
            torch.randperm(64),
            torch.rand_like(x),
            torch.poisson(x),
            F.rrelu(-x, training=True),
        ]
        drawn += [torch.native_dropout(x, 0.5, True)[0], torch.multinomial(x, 9)]
        drawn += [torch.randn(64, generator=torch.default_generator)]
        again = torch.randn(64, generator=torch.default_generator)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(len(each.unique()) > 1 for each in drawn)
    assert not torch.equal(again, drawn[-1])


def test_checkpointing_repeats_a_shadows_dropout():
    def norm(middle):
        model = seeded(lambda: Net(middle, drop=nn.Dropout()))
        return ls.inspect(model, batches()[0]).metrics["a/weight/grad_norm"]

    again = norm(lambda net, h: checkpoint(net.drop, h, use_reentrant=False))
    assert again == norm(lambda net, h: net.drop(h))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_costs_only_its_inner_layers(tmp_path):
    def make():
        part = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
        return Net(lambda net, h: net.part(h), part=part)

    with our_warnings() as said:
        run(make, tmp_path)
    assert ["inside a TorchScript module" in each for each in said] == [True]
    x = torch.cat([x for x, _ in batches(count=2)])
    loops.assert_moments(Table(tmp_path), 0, "b", loops.flat(seeded(make).eval()(x)))
    assert "part" in Table(tmp_path).layers("activation_std")


def test_a_collective_is_refused_before_it_runs():
    x = torch.ones(2)
    with pytest.raises(CannotProbe, match="collective"), shadow_of(mlp()):
        torch.ops._c10d_functional.all_reduce(x, "sum", "0")


def test_one_source_is_never_set_against_the_other(tmp_path):
    def late(net, h):
        return h + (RNG.normal() if WORLD.get("late") else 0)

    model = seeded(lambda: Net(late))
    WORLD.clear()
    with ls.watch(model, tmp_path / "changes", schedule=ls.schedule.steps(2)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for is_late in (False, True):
            WORLD["late"] = is_late
            loops.train(model, optimizer, F.cross_entropy, batches())
    run(Net, tmp_path / "probed")
    changes, probed = (load_folder(str(tmp_path / name)) for name in ("changes", "probed"))
    assert [each.activation_source for each in changes.moments] == [*["probe"] * 3, "", "training"]
    is_judged = ~np.isnan(changes.built_in("activation_std")).all(axis=0)
    assert is_judged.tolist() == [False] * 4 + [True]
    assert np.isnan(Pair(probed, changes).tables("activation_std")[0]).all()
