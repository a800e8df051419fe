"""A step's loss is what was backpropagated into the model, in every kind of loop."""

import gc
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.optim import LBFGS, SGD, Adam
from torch.utils.checkpoint import checkpoint

import tb_layerstats as ls
from tests.backends.torch.loops import STEPS, Truth, batches, compare, mlp, records, seeded, train
from tests.support import Table, our_warnings, quiet, traced

LOSS = nn.CrossEntropyLoss()


def back(value, **keywords):
    value.backward(**keywords)
    return value.item()


def function(model, x, y, recorder):
    return back(cross_entropy(model(x), y, label_smoothing=0.1))


def auxiliary(model, x, y, recorder):
    return back(LOSS(model(x), y) + model[0].weight.square().sum())


def uneven(model, x, y, recorder):
    parts = zip(x.split(10), y.split(10), strict=True)
    return sum(back(LOSS(model(a), b) * len(a) / len(x)) for a, b in parts)


def clipped_between(model, x, y, recorder):
    first = function(model, x, y, recorder)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    return first + auxiliary(model, x, y, recorder)


def cleared(clear):
    def step(model, x, y, recorder):
        back(7 * LOSS(model(x), y))  # As when it only makes adversarial inputs.
        for parameter in model.parameters():
            clear(parameter)
        return back(LOSS(model(x), y))

    return step


def perturbed(model, x, y, recorder):
    """Sharpness-aware minimisation moves the weights between two passes, and that is no step."""
    LOSS(model(x), y).backward()
    model[0].weight.data += (shift := 0.1 * model[0].weight.grad)
    model.zero_grad()
    value = back(LOSS(model(x), y))
    model[0].weight.data -= shift
    return value


def other_models(model, x, y, recorder):
    LOSS(model(x), (y + 1) % 3)
    back(LOSS(nn.Linear(6, 3)(x), y))
    return back(LOSS(model(x), y))


def weighted_roots(model, x, y, recorder):
    real, fake = model(x).mean(), model(-x).mean()
    torch.autograd.backward([real, fake], [torch.tensor(1.0), torch.tensor(-1.0)])
    return (real - fake).item()


def reentrant(model, x, y, recorder):
    model(x)
    return back(LOSS(checkpoint(model[1:], model[0](x), use_reentrant=True), y))


def penalty(model, x, y, recorder):
    x = x.clone().requires_grad_()
    value = LOSS(model(x), y)
    (slope,) = torch.autograd.grad(value, x, create_graph=True)
    return back(value + slope.square().sum())


def bootstrapped(model, x, y, recorder):
    scores = model(x)
    with torch.no_grad():
        targets = 0.5 * model(-x)
    torch.save(value := functional.mse_loss(scores, targets), io.BytesIO())
    return back(value)


def logged(model, x, y, recorder):
    recorder.log(loss=(total := 3 + LOSS(model(x), y)))
    return back(total)


def run(step, log_dir, count=STEPS, after=lambda recorder, value: value, **keywords):
    model, wanted = seeded(mlp), {}
    optimizer = SGD(model.parameters(), 0.1)
    with quiet(), ls.watch(model, log_dir, **keywords) as recorder:
        warnings.filterwarnings("error", "backward hook")
        for number, (x, y) in enumerate(batches(count=count), 1):
            optimizer.zero_grad()
            value = step(model, x, y, recorder)
            optimizer.step()
            wanted[number] = after(recorder, value)
    assert traced(log_dir, "loss") == pytest.approx(wanted, rel=1e-5, abs=1e-6)
    measured = Table(log_dir).over_time("logs/loss")
    assert measured == pytest.approx({at: wanted[at] for at in measured}, rel=1e-5, abs=1e-6)
    assert count in measured


CLEARINGS = [
    lambda parameter: setattr(parameter, "grad", None),
    lambda parameter: parameter.grad.zero_(),
    lambda parameter: parameter.grad.data.zero_(),
]
STEP_KINDS = [function, auxiliary, uneven, clipped_between, perturbed, *map(cleared, CLEARINGS)]
STEP_KINDS += [other_models, weighted_roots, reentrant, penalty, bootstrapped, logged]


@pytest.mark.parametrize("step", STEP_KINDS)
def test_the_one_line_records_what_was_backpropagated(step, tmp_path):
    run(step, tmp_path)


@pytest.mark.parametrize("step", [uneven, cleared(CLEARINGS[1]), other_models, logged])
def test_with_the_loss_module_too(step, tmp_path):
    run(step, tmp_path, loss=LOSS)


def test_a_step_may_be_compiled_whole_with_its_backward_pass(tmp_path):
    torch.compiler.reset()
    model = seeded(mlp)
    optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 8.0)

    @torch.compile(backend="eager")
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(value := cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        return value

    with quiet(), ls.watch(model, tmp_path, data=batches()):
        warnings.filterwarnings("error", "Dynamo does not know")
        wanted = {number: step(*batch).item() for number, batch in enumerate(batches(), 1)}
    assert traced(tmp_path, "loss") == pytest.approx(wanted)


def test_the_module_is_the_loss_where_each_pass_holds_one_call_of_it(tmp_path):
    def step(model, x, y, recorder):
        values = [LOSS(model(x), y), LOSS(model(-x), y)]
        for value in values:
            back(value + model[0].weight.square().sum())
        return sum(values).item() / 2

    run(step, tmp_path, loss=LOSS)


@pytest.mark.parametrize("schedule", [None, ls.schedule.steps(1)])
def test_a_loss_that_is_logged_after_the_update_belongs_to_that_step(schedule, tmp_path):
    def after(recorder, value):
        recorder.log(loss=2 * value)
        return 2 * value

    run(function, tmp_path, 3 if schedule else 70, after, schedule=schedule, probe_size=12)


def test_other_numbers_go_to_their_step_whether_it_is_measured_or_not(tmp_path):
    def step(model, x, y, recorder):
        recorder.log(before=torch.tensor(value := function(model, x, y, recorder)))
        return value

    run(step, tmp_path, after=lambda recorder, value: recorder.log(after=value) or value)
    for name in ("before", "after"):
        assert Table(tmp_path).over_time(f"logs/{name}") == pytest.approx(traced(tmp_path, "loss"))
    with ls.watch(mlp(), tmp_path / "a") as recorder, pytest.raises(TypeError, match="note must"):
        recorder.log(note="fine")


def test_a_scaler_is_found_without_the_garbage_collector(tmp_path):
    model, scaler, wanted = seeded(mlp), torch.amp.GradScaler("cpu", 2.0**20), {}
    optimizer = SGD(model.parameters(), 0.1)
    gc.freeze()
    with quiet(), ls.watch(model, tmp_path):
        for step, (x, y) in enumerate(batches(count=8), 1):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                value = cross_entropy(model(x), y)
            (scaler.scale(value) / 2).backward()
            scaler.step(optimizer)
            scaler.update()
            wanted[step] = value.item() / 2
    assert traced(tmp_path, "loss") == pytest.approx(wanted)
    skipped = 20 - np.log2(scaler.get_scale())
    assert 0 < skipped == 8 - len(traced(tmp_path, "grad_global_norm"))


@pytest.mark.parametrize("leader", ["d", "g"])
def test_a_gans_two_losses_stay_apart(leader, tmp_path):
    models, wanted = seeded(lambda: {"g": nn.Linear(2, 6), "d": mlp()}), {"g": {}, "d": {}}
    (g, d), optimizers = models.values(), {k: SGD(m.parameters(), 0.1) for k, m in models.items()}
    options = {"optimizer": optimizers[leader], "schedule": ls.schedule.steps(2)}
    with quiet(), ls.watch(models, tmp_path, **options):
        for step, (x, _) in enumerate(batches(), 1):
            fake = g(torch.randn(12, 2))
            for parameter in d.parameters() if step > 1 else ():
                parameter.grad.data.zero_()
            wanted["d"][step] = back(d(x).square().mean()) + back(d(fake.detach()).abs().mean())
            optimizers["d"].step()
            g.zero_grad()
            wanted["g"][step] = back((d(fake) - 1).square().mean())
            optimizers["g"].step()
    assert traced(tmp_path, "loss") == pytest.approx(wanted.pop(leader))
    [(other, losses)] = wanted.items()
    expected = {step: losses[step] for step in (2, 4)}
    assert Table(tmp_path).over_time(f"logs/loss/{other}") == pytest.approx(expected)


def test_lbfgs_has_the_first_loss_of_each_step(tmp_path):
    model, wanted = seeded(mlp), {}
    optimizer = LBFGS(model.parameters(), 0.1, 3)
    with quiet(), ls.watch(model, tmp_path):
        for step, (x, y) in enumerate(batches(), 1):
            closure = lambda: model.zero_grad() or back(LOSS(model(x), y))  # noqa: B023, E731
            wanted[step] = optimizer.step(closure)
    assert traced(tmp_path, "loss") == pytest.approx(wanted)


@pytest.mark.parametrize("through_data", [False, True])
def test_updates_by_hand(through_data, tmp_path):
    losses = {}

    def program(watch):
        truth = Truth(model := mlp())
        watch(model)
        for step, (x, y) in enumerate(batches(), 1):
            losses[step] = uneven(model, x, y, None)
            truth.note()
            with torch.no_grad():
                for weight in model.parameters():
                    (weight.data if through_data else weight).sub_(0.1 * weight.grad)
            model.zero_grad()
        return truth

    assert compare(program, tmp_path)[0].traced("loss") == pytest.approx(losses)


def test_updates_by_hand_of_a_few_rows(tmp_path):
    model, wanted = seeded(lambda: nn.Embedding(1000, 8)), {}
    with quiet(), ls.watch(model, tmp_path):
        for step in range(1, 5):
            model.zero_grad()
            wanted[step] = back(model(torch.tensor([step])).square().sum())
            model.weight.data -= 0.1 * model.weight.grad
    assert traced(tmp_path, "loss") == pytest.approx(wanted)


@pytest.mark.parametrize("trains", [True, False])
def test_updates_by_hand_from_autograd_grad_are_steps_and_loading_weights_is_none(trains, tmp_path):
    model = seeded(mlp)
    with warnings.catch_warnings(record=True), ls.watch(model, tmp_path):
        warnings.simplefilter("always")
        for x, y in batches(count=5):
            value, weights = LOSS(model(x), y), list(model.parameters())
            changes = torch.autograd.grad(value, weights) if trains else weights
            for weight, change in zip(weights, changes, strict=True):
                weight.data -= 0.1 * change
    assert Table(tmp_path).steps[-1] == 5 * trains


def test_updates_by_hand_beside_an_optimizer_that_only_clears_the_gradients(tmp_path):
    model, wanted = seeded(mlp), {}
    optimizer = SGD(model.parameters(), 0.1)
    with quiet(), ls.watch(model, tmp_path):
        for step, (x, y) in enumerate(batches(count=6), 1):
            optimizer.zero_grad()
            wanted[step] = back(LOSS(model(x), y))
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
    assert traced(tmp_path, "loss") == pytest.approx({step: wanted[step] for step in (4, 5, 6)})


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_optimizer_for_each_parameter_inside_the_backward_pass(set_to_none, tmp_path):
    losses = {}

    def program(watch):
        truth = Truth(model := mlp())
        optimizers = {each: Adam([each], 0.01) for each in model.parameters()}

        def update(parameter):
            truth.note(parameters=[parameter])
            optimizers[parameter].step()
            optimizers[parameter].zero_grad(set_to_none)

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        watch(model)
        for step, (x, y) in enumerate(batches(), 1):
            losses[step] = back(LOSS(model(x), y))
        return truth

    assert compare(program, tmp_path)[0].traced("loss") == pytest.approx(losses)


def test_gradients_from_vmap_are_traced_and_the_absent_loss_is_explained(tmp_path):
    model, norms = seeded(mlp), {}
    optimizer = SGD(model.parameters(), 0.1)

    def loss_of(weights, x, y):
        return cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])

    with our_warnings() as said, ls.watch(model, tmp_path):
        for step, (x, y) in enumerate(batches(), 1):
            weights = {name: each.detach() for name, each in model.named_parameters()}
            found = torch.vmap(torch.func.grad(loss_of), (None, 0, 0))(weights, x, y)
            for name, parameter in model.named_parameters():
                parameter.grad = found[name].mean(0)
            norms[step] = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
            optimizer.step()
    assert traced(tmp_path, "grad_global_norm") == pytest.approx(norms)
    assert not traced(tmp_path, "loss") and any("The loss is absent" in each for each in said)


def test_a_function_shows_the_task_and_the_targets_as_a_module_does(tmp_path):
    for name, loss in {"module": LOSS, "function": None}.items():
        model = seeded(mlp)
        with quiet(), ls.watch(model, tmp_path / name, loss=loss):
            train(model, SGD(model.parameters(), 0.1), loss or cross_entropy, batches(count=12))
    module, function = (records(tmp_path / name)[-1] for name in ("module", "function"))
    assert "constant_loss" in module.moment.task and function.moment.task == module.moment.task
    assert Table(tmp_path / "function").cells == Table(tmp_path / "module").cells


class Scoring(nn.Sequential):
    def forward(self, x, y):
        return functional.mse_loss(self[0](x), y)


def test_a_watched_model_saves_and_scripts_as_an_unwatched_one(tmp_path):
    def saved():
        torch.save(model, file := io.BytesIO())
        return file.getvalue()

    model, x, y = Scoring(nn.Linear(6, 1)), torch.ones(4, 6), torch.ones(4, 1)
    torch.jit.script(model)
    optimizer, before = SGD(model.parameters(), 0), saved()
    places = torch.autograd, torch.amp.GradScaler, torch._C._nn, torch.jit._recursive
    originals = [dict(vars(place)) for place in places]
    with quiet(), ls.watch(model, tmp_path):
        for _ in range(2):
            model(x, y).backward()
            optimizer.step()
            assert saved() == before
            assert torch.jit.script(model)(x, y) == model(x, y)
    assert Table(tmp_path).steps[-1] == 2 and not vars(model._forward_hooks)
    for place, original in zip(places, originals, strict=True):
        assert all(vars(place)[name] is value for name, value in original.items())
