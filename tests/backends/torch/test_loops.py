"""The three promises, for each kind of loop, precision and compilation."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.optim import SGD, Adam

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.backends.torch import loops
from tests.backends.torch.loops import BATCH, STEPS, Truth, batches, compare, mlp, seeded, train
from tests.support import Table, our_warnings, quiet


def noisy():
    return nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)
    )


@dataclass
class Loop:
    optimizer: Callable = lambda parameters: Adam(parameters, 0.01)
    parts: int = 1
    clip: bool = False
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32
    scales: bool = False
    overflows: tuple[int, ...] = ()
    """The steps, from 1, that the scaler has to skip."""
    between: Callable = lambda model, optimizer, step: None
    make: Callable = noisy
    set_to_none: bool = True

    def __call__(self, watch, on=loops.Machine):
        model, loss = self.make().to(on.device, self.dtype), nn.CrossEntropyLoss()
        optimizer, truth = self.optimizer(model.parameters()), on.truth(model)
        scaler = torch.amp.GradScaler(on.device, 1024.0, enabled=self.scales)
        watch(model, loss=loss)
        for step, (x, y) in enumerate(on.batches(), 1):
            optimizer.zero_grad(self.set_to_none)
            for inputs, targets in zip(x.chunk(self.parts), y.chunk(self.parts), strict=True):
                with torch.autocast(on.device, self.autocast, bool(self.autocast)):
                    value = loss(model(inputs.to(self.dtype)), targets)
                scaler.scale(
                    value * (1e38 if step in self.overflows else 1 / self.parts)
                ).backward()
            if step not in self.overflows:
                truth.note(scaler.get_scale())
            if self.clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            self.between(model, optimizer, step)
        return truth


def evaluate(model, optimizer, step):
    with torch.inference_mode():
        model.eval()(model[0].weight.new_ones(3, 6))
    model.train()


def frozen():
    model = noisy()
    model[0].requires_grad_(False)
    return model


def unfreeze(model, optimizer, step):
    model.requires_grad_(True) if step == 3 else None


class Nested(SGD):
    def step(self, closure=None):
        return super().step(closure)


FUSED = functools.partial(Adam, lr=0.01, fused=True)
LOOPS = {
    "accumulation": Loop(parts=3),
    "clipping": Loop(clip=True),
    "zeros kept": Loop(set_to_none=False, clip=True),
    "fused": Loop(FUSED),
    "foreach": Loop(functools.partial(SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True)),
    "subclass": Loop(lambda parameters: [SGD([torch.ones(1)]), Nested(parameters, 0.1)][1]),
    "evaluation": Loop(between=evaluate),
    "unfrozen later": Loop(make=frozen, between=unfreeze, clip=True),
    "bfloat16 autocast": Loop(autocast=torch.bfloat16),
    "bfloat16 weights": Loop(dtype=torch.bfloat16),
    "float64 weights": Loop(dtype=torch.float64),
    "float16": Loop(autocast=torch.float16, scales=True, clip=True, parts=2),
    "skipped steps": Loop(autocast=torch.float16, scales=True, overflows=(1, 3)),
    "skipped last step": Loop(scales=True, overflows=(4,), clip=True),
    "skipped fused steps": Loop(FUSED, scales=True, overflows=(1, 3)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_the_promises_hold(name, tmp_path):
    table, _ = compare(LOOPS[name], tmp_path)
    assert table.steps == [0, STEPS]
    assert table[STEPS, "", "", "window"] == STEPS - len(LOOPS[name].overflows)
    assert table[STEPS, "", "", "probe_size"] == STEPS * BATCH
    assert loops.records(tmp_path)[-1].moment.batch_size == BATCH


@pytest.mark.parametrize("scaler", [None, torch.amp.GradScaler("cpu", enabled=False)])
def test_float16_without_a_scaler_may_have_a_scale_of_its_own(scaler, tmp_path):
    model = mlp()
    float16 = torch.autocast("cpu", torch.float16)
    with our_warnings() as said, ls.watch(model, tmp_path, scaler=scaler), float16:
        train(model, SGD(model.parameters(), 0.1), nn.CrossEntropyLoss(), batches(count=1))
    table = Table(tmp_path)
    assert ["pass scaler=" in each for each in said] == [True] * (scaler is None)
    assert bool(table.tensors("grad_norm")) == bool(table.traced("loss")) == (scaler is not None)


def test_a_gan_counts_one_optimizer_and_keeps_the_gradients_apart(tmp_path):
    def program(watch):
        both = nn.ModuleDict({"g": nn.Linear(2, 6), "d": mlp()})
        (g, d), truth = both.values(), Truth(both)
        for_g, for_d = SGD(g.parameters(), 0.1), SGD(d.parameters(), 0.2)
        watch(dict(both), optimizer=for_g)
        for x, _ in batches():
            fake = g(torch.randn(BATCH, 2))
            for_d.zero_grad()
            (d(fake.detach()).mean() - d(x).square().mean()).backward()
            truth.note(parameters=d.parameters())
            for_d.step()
            for_g.zero_grad()
            d(fake).square().mean().backward()
            truth.note(parameters=g.parameters())
            for_g.step()
        return truth

    table, _ = compare(program, tmp_path)
    assert table.layers("activation_std") == ["g", "d/0", "d/1", "d/2"]
    rates = [table[STEPS, layer, "weight", "learning_rate"] for layer in ("g", "d/0")]
    assert rates == pytest.approx([0.1, 0.2])


def test_lbfgs_gives_the_first_gradient_of_each_step(tmp_path):
    def program(watch):
        model = mlp()
        optimizer, truth = torch.optim.LBFGS(model.parameters(), 0.1, 3), Truth(model)
        watch(model)
        for x, y in batches():
            calls = []

            def closure(x=x, y=y, calls=calls):
                optimizer.zero_grad()
                calls.append(nn.functional.cross_entropy(model(x), y))
                calls[-1].backward()
                truth.note() if len(calls) == 1 else None
                return calls[-1]

            optimizer.step(closure)
        return truth

    assert compare(program, tmp_path)[0].steps == [0, STEPS]


def test_gradients_that_the_loop_assigns_are_the_ones_recorded(tmp_path):
    def program(watch):
        model = mlp()
        optimizer, truth = SGD(model.parameters(), 0.1), Truth(model)
        recorder = watch(model)
        for x, _ in batches():
            recorder.log(loss=(value := model(x).square().mean()))
            found = torch.autograd.grad(value, list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), found, strict=True):
                parameter.grad = gradient
            truth.note()
            optimizer.step()
        return truth

    assert compare(program, tmp_path)[0].steps == [0, STEPS]


def test_a_later_window_holds_only_its_own_steps(tmp_path):
    def program(watch):
        truth = Loop(clip=True)(watch)
        truth.gradients = {name: window[-2:] for name, window in truth.gradients.items()}
        return truth

    assert compare(program, tmp_path, gradient_window=2)[0][STEPS, "", "", "window"] == 2


@pytest.mark.parametrize("window", [1, 32])
def test_measuring_between_clipping_and_the_update_records_no_clipped_gradient(window, tmp_path):
    model, norms = seeded(mlp), {}
    optimizer, schedule = SGD(model.parameters(), 0.1), ls.schedule.geometric(1.3)
    with ls.watch(model, tmp_path, schedule=schedule, gradient_window=window) as recorder:
        for step, (x, _) in enumerate(batches(count=12), 1):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            norms[step] = nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item()
            recorder.record() if step > 5 else None
            optimizer.step()
    found = Table(tmp_path).over_time("grad_global_norm")
    assert len(found) > 3
    assert found == pytest.approx({step: norms[step] for step in found})


def test_a_recorder_that_was_replaced_does_not_end_its_loop(tmp_path):
    model = mlp()
    first = ls.watch(model, tmp_path / "a")
    with our_warnings() as said, ls.watch(model, tmp_path / "b"):
        first.log(loss=1)
        first.end_epoch()
    assert ["a later watch() records the model" in each for each in said] == [True]


def test_a_sweep_lets_go_of_its_earlier_models(tmp_path):
    models = []
    for trial in "ab":
        model = mlp()
        recorder = ls.watch(model, tmp_path / trial)
        train(model, SGD(model.parameters(), 0.1), nn.CrossEntropyLoss(), batches())
        models.append(weakref.ref(model))
        gc.collect()
    recorder.close()
    assert models[0]() is None
    assert Table(tmp_path / "a").steps == [0, STEPS]


def test_the_learning_rate_is_that_of_the_update(tmp_path):
    model, loss = mlp(), nn.CrossEntropyLoss()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with quiet(), ls.watch(model, tmp_path) as recorder:
        for _ in range(2):
            train(model, optimizer, loss, batches())
            scheduler.step()
            recorder.end_epoch({"accuracy": torch.tensor(0.5, requires_grad=True)})
    assert Table(tmp_path).over_time("learning_rate") == pytest.approx({4: 0.1, 8: 0.05})
    assert Table(tmp_path).over_time("logs/accuracy") == {4: 0.5, 8: 0.5}


def test_a_new_optimizer_takes_over(tmp_path):
    model, loss = mlp(), nn.CrossEntropyLoss()
    first = SGD(model[2].parameters(), 0.1)
    with quiet(), ls.watch(model, tmp_path):
        train(model, first, loss, batches())
        train(model, Adam(model.parameters()), loss, batches())
    assert Table(tmp_path).steps == [0, 2 * STEPS]


def test_weights_that_were_swapped_are_no_update(tmp_path):
    model = mlp()
    with ls.watch(model, tmp_path):
        train(model, SGD(model.parameters(), 0.1), nn.CrossEntropyLoss(), batches())
        model.load_state_dict(mlp().state_dict())
    assert Table(tmp_path).tensors("grad_norm")
    assert not Table(tmp_path).tensors("update_ratio")


@pytest.mark.parametrize("ends_epochs", [True, False])
def test_calls_of_the_loss_without_gradients_are_validation(ends_epochs, tmp_path):
    model, loss = seeded(mlp), nn.CrossEntropyLoss()
    optimizer, (x, y) = SGD(model.parameters(), 0.1), batches(size=50)[0]
    schedule = None if ends_epochs else ls.schedule.steps(STEPS)
    expected = {}
    with quiet(), ls.watch(model, tmp_path, loss=loss, schedule=schedule) as recorder:
        for step in (STEPS, 2 * STEPS):
            train(model, optimizer, loss, batches())
            with torch.no_grad():
                for inputs, targets in zip(x.split(16), y.split(16), strict=True):
                    loss(model(inputs), targets)
                scores = model(x).double()
            expected[step] = (
                nn.functional.cross_entropy(scores, y).item(),
                average_precision_score(np.eye(3)[y], scores.softmax(1)),
            )
            recorder.end_epoch() if ends_epochs else None
    table = Table(tmp_path)
    for step, values in expected.items():
        found = (
            table[step, "", "", "logs/val_loss"],
            table[step, "2", "output", "val_average_precision"],
        )
        assert found == pytest.approx(values, rel=1e-5)
        assert (step, "", "", "logs/loss") in table


def test_regular_validation_is_foreseen_and_gets_a_whole_window(tmp_path):
    model, loss = seeded(mlp), nn.CrossEntropyLoss()
    optimizer, (x, y) = SGD(model.parameters(), 0.1), batches(size=50)[0]
    with quiet(), ls.watch(model, tmp_path, loss=loss, initial_step=600, probe_size=BATCH):
        for _ in range(3):
            train(model, optimizer, loss, batches(count=40))
            with torch.no_grad():
                loss(model(x), y)
    table = Table(tmp_path)
    assert list(table.over_time("logs/val_loss")) == [640, 680, 720]
    assert table.over_time("window") == {640: 8, 680: 32, 720: 32}


@pytest.mark.parametrize("kind", [Adam, SGD])
@pytest.mark.parametrize("loads_first", [True, False])
def test_a_resumed_run_goes_on_from_its_checkpoint(kind, loads_first, tmp_path):
    """Adam counts its steps. Under SGD the weights are recognised, if they were measured."""
    loss, schedule = nn.CrossEntropyLoss(), ls.schedule.steps(2)
    saved_at = 3 if kind is Adam else 2
    model = seeded(noisy)
    optimizer = kind(model.parameters(), 0.01)
    with ls.watch(model, tmp_path, schedule=schedule):
        train(model, optimizer, loss, batches(count=saved_at))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
        train(model, optimizer, loss, batches(count=6))
    model = noisy()
    optimizer = kind(model.parameters(), 0.01)

    def load():
        for part, state in zip((model, optimizer), torch.load(tmp_path / "saved"), strict=True):
            part.load_state_dict(state)

    load() if loads_first else None
    with quiet(), ls.watch(model, tmp_path, schedule=schedule):
        None if loads_first else load()
        train(model, optimizer, loss, batches(count=6 - saved_at))
    table = Table(tmp_path)
    assert table.steps == sorted({0, 2, saved_at, 4, 6})
    assert table[6, "0", "weight", "weight_norm"] == pytest.approx(model[0].weight.norm().item())
    assert table[4, "", "", "window"] == 4 - saved_at


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_training_can_go_on_after_an_exception_in_the_backward_pass(error, tmp_path):
    def fail(_):
        raise error

    def program(watch):
        model = mlp()
        optimizer, truth = SGD(model.parameters(), 0.1), Truth(model)
        watch(model)
        for x, _ in batches():
            hidden = model[0](x)
            hidden.register_hook(fail)
            with contextlib.suppress(error):
                model[2](hidden).sum().backward()
            optimizer.zero_grad()
            model(x).square().mean().backward()
            truth.note()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        return truth

    assert compare(program, tmp_path)[0].steps == [0, STEPS]


def test_ctrl_c_during_the_probe_leaves_the_model_as_it_was(tmp_path):
    class Interrupts(nn.Module):
        def forward(self, x):
            if not self.training:
                raise KeyboardInterrupt
            return x

    truth, others = seeded(noisy), loops.hooks_on()
    train(truth, SGD(truth.parameters(), 0.1), nn.CrossEntropyLoss(), batches(count=1))
    model = seeded(noisy).append(Interrupts())
    truth.append(Interrupts())
    with pytest.raises(KeyboardInterrupt), ls.watch(model, tmp_path, probe_size=BATCH):
        train(model, SGD(model.parameters(), 0.1), nn.CrossEntropyLoss(), batches())
    loops.assert_identical(model, truth)
    assert loops.hooks_on(model) == others


def test_a_cell_that_runs_again_replaces_its_watcher(tmp_path):
    model, loss, others = seeded(mlp), nn.CrossEntropyLoss(), loops.hooks_on()
    with quiet():
        for _ in range(2):
            recorder = ls.watch(model, tmp_path, loss=loss)
            train(model, Adam(model.parameters()), loss, batches())
        assert Table(tmp_path).steps == [0, STEPS]
        model = seeded(mlp)
        recorder = ls.watch(model, tmp_path, loss=loss)
        train(model, Adam(model.parameters()), loss, batches(count=3))
        recorder.close()
    assert load_folder(str(tmp_path)).steps.tolist() == [0, 3]
    assert Table(tmp_path / "earlier-1").steps == [0, STEPS, 2 * STEPS]
    assert loops.hooks_on(model, loss) == others


def test_an_engine_that_updates_its_own_copies_gets_a_note(tmp_path):
    model = mlp()
    with our_warnings() as said, ls.watch(model, tmp_path):
        train(model, SGD(mlp().parameters(), 0.1), nn.CrossEntropyLoss(), batches())
    assert ["No optimizer has updated" in each for each in said] == [True]
    assert not Table(tmp_path).tensors("grad_norm")


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


@pytest.mark.parametrize(
    ("fill", "blamed"), [(float("nan"), ("", "")), (0.0, ("0", "weight")), (1e38, ("0", "output"))]
)
def test_check_numerics_names_the_step_and_the_place(fill, blamed, tmp_path):
    model = nn.Sequential(nn.Linear(6, 8, bias=False), Root(), nn.Linear(8, 3))
    nn.init.uniform_(model[0].weight, 1, 2)
    data = batches()
    data[2][0][0] = fill
    with our_warnings() as said, ls.watch(model, tmp_path, check_numerics=True):
        train(model, SGD(model.parameters(), 0.001), nn.CrossEntropyLoss(), data)
    assert Table(tmp_path)[(3, *blamed, "first_nonfinite_step")] == 3
    assert ["step 3 has a non-finite gradient" in each for each in said] == [True]


def test_a_scaler_that_finds_its_scale_is_no_fault(tmp_path):
    table, _ = compare(LOOPS["skipped steps"], tmp_path, check_numerics=True)
    assert not table.tensors("first_nonfinite_step")


def test_steps_outside_a_window_read_nothing_from_the_device(tmp_path):
    from torch.overrides import TorchFunctionMode

    names = set()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.add(getattr(func, "__name__", ""))
            return func(*args, **kwargs or {})

    model, loss = mlp(), nn.CrossEntropyLoss()
    optimizer = SGD(model.parameters(), 0.1)
    with ls.watch(model, tmp_path, loss=loss, probe_size=BATCH, schedule=ls.schedule.steps(99)):
        train(model, optimizer, loss, batches(count=12))  # The first steps are audited.
        with Spy():
            train(model, optimizer, loss, batches())
    assert "cross_entropy" in names
    assert not names & {"item", "cpu", "numpy", "tolist", "__bool__", "__float__", "__array__"}


class Own(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("make", [nn.Sequential, Own])
def test_calls_inside_a_compiled_graph_leave_a_note(make, tmp_path):
    torch.compiler.reset()
    model, loss = make(*mlp()), nn.CrossEntropyLoss()
    optimizer = SGD(model.parameters(), 0.1)
    with our_warnings() as said, ls.watch(model, tmp_path):
        run = torch.compile(model, fullgraph=True, backend="eager")
        train(run, optimizer, loss, batches(count=1))
        with torch.compiler.set_stance("fail_on_recompile"):
            train(run, optimizer, loss, batches(count=40))
    assert ["watch what torch.compile returns" in each for each in said] == [True]
    assert Table(tmp_path).layers("grad_norm") == ["0", "2"]


@pytest.mark.parametrize("order", ["before", "after", "in place", "whole step", "optimizer"])
def test_compiling_meets_no_graph_break_and_no_second_compilation(order, tmp_path):
    counts = []

    def program(watch):
        torch.compiler.reset()
        counts.append(0)

        def backend(graph, inputs):
            counts[-1] += 1
            return graph.forward

        options = {"fullgraph": True, "backend": backend}
        model, loss = Own(*noisy()), nn.CrossEntropyLoss()
        optimizer, truth = SGD(model.parameters(), 0.1), Truth(model)
        run = torch.compile(model, **options) if order == "before" else model
        given = {} if order in ("before", "optimizer") else {"data": batches()}
        watch(run, loss=loss, gradient_window=2, probe_size=2 * BATCH, **given)
        run = torch.compile(model, **options) if order == "after" else run
        model.compile(**options) if order == "in place" else None

        def forward(x, y):
            return loss(run(x), y)

        forward = torch.compile(forward, **options) if order == "whole step" else forward
        step = optimizer.step
        step = torch.compile(step, backend="eager") if order == "optimizer" else step
        for x, y in batches(count=12):
            optimizer.zero_grad()
            forward(x, y).backward()
            truth.note()
            step()
        truth.gradients = {name: window[-2:] for name, window in truth.gradients.items()}
        return truth

    table, _ = compare(program, tmp_path, 12, schedule=ls.schedule.steps(4))
    assert counts[0] == counts[1]
    assert table.layers("activation_std") == list("01234")


def test_logits_are_freed_as_early_as_without_it(tmp_path):
    """Those of a language model can be the largest tensor in training."""
    model, loss = mlp(), nn.CrossEntropyLoss()
    optimizer = SGD(model.parameters(), 0.1)
    with quiet(), ls.watch(model, tmp_path, loss=loss):
        for x, y in batches():
            optimizer.zero_grad()
            logits = model(x)
            value, memory = loss(logits.view(-1, 3), y), weakref.ref(logits.untyped_storage())
            del logits
            assert memory() is None
            value.backward()
            optimizer.step()
    assert (STEPS, "2", "output", "average_precision") in Table(tmp_path)
