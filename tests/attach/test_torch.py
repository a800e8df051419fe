"""What `run` and `auto` find in a PyTorch program, set against a `watch` in the right place."""

import contextlib
import copy
import io
import itertools
import logging
import pickle
import sys
import weakref
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import tb_layerstats as ls  # noqa: E402
from tb_layerstats.attach.session import Session  # noqa: E402
from tb_layerstats.attach.torch import attached  # noqa: E402
from tb_layerstats.collector import young_collections_only  # noqa: E402
from tests.backends.torch import loops  # noqa: E402
from tests.backends.torch.loops import Unwatched, batches, mlp, seeded, train  # noqa: E402
from tests.support import Table, our_warnings, quiet  # noqa: E402

DATA = batches()
X, Y = DATA[0]


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Once something is compiled, calls can no longer be made audible."""
    torch.compiler.reset()
    nn.Module._compiled_call_impl = None
    yield
    nn.Module._compiled_call_impl = None


@contextlib.contextmanager
def finding(folder, **options):
    session = Session(str(folder / "found"), **options)
    with attached(session):
        yield session


def tables(session):
    """It also checks that nothing else has left a folder."""
    folders = [Path(run.directory) for run in session.runs if run.state != "new"]
    assert sorted(Path(session._log_dir).glob("*")) == sorted(folders)
    return [Table(folder) for folder in folders]


def found_in(program, folder, **options):
    with quiet(), finding(folder, **options) as session:
        seeded(program)
    return tables(session)


def rules(table):
    return [(each.rule, each.layer) for each in ls.diagnose(table.logdir)]


def against_watch(program, folder):
    """Returns the tables with `watch` and without it. The program returns its models."""
    recorders = []

    def watch(model, **keywords):
        recorders.append(ls.watch(model, folder / "watched", **keywords))

    with our_warnings() as expected:
        models = seeded(lambda: program(watch))
        recorders.pop().close()
    states = loops.random_states()
    with our_warnings() as said, finding(folder) as session:
        others = seeded(lambda: program(Unwatched))
    assert said == expected
    assert loops.random_states() == states
    for one, other in zip(models, others, strict=True):
        loops.assert_identical(one, other)
    assert not loops.hooks_on(*others) - loops.hooks_on()
    [table] = tables(session)
    return Table(folder / "watched"), table


def adam(*models):
    return torch.optim.Adam(itertools.chain(*(each.parameters() for each in models)), 0.01)


def made_ready_after_the_optimizer(watch):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    checkpoint = {name: value + 1 for name, value in model.state_dict().items()}
    model = pickle.loads(pickle.dumps(model))
    optimizer = adam(model)
    for _ in range(1):  # As in a sweep, the trial call is inside a loop that trains.
        model(torch.zeros(2, 6))
        model.load_state_dict(checkpoint)
        watch(model)
        train(model, optimizer, nn.CrossEntropyLoss(), DATA)
    return [model]


def with_helpers(watch):
    model, labeller, teacher = mlp(), nn.Linear(6, 3), nn.Linear(6, 3)
    target, average = copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)
    optimizer = adam(model)
    watch(model)
    for x, _ in DATA:
        with torch.no_grad():
            wanted = labeller(x)
        wanted = wanted + target(x).detach()
        optimizer.zero_grad()
        F.mse_loss(model(x), wanted + teacher(x)).backward()
        optimizer.step()
        average.update_parameters(model)
    return [model]


def with_judges(watch):
    """Both get gradients in training mode. One is called first, and one also takes the output."""
    model, big, features = mlp(), nn.Linear(6, 3), nn.Linear(3, 4)
    optimizer = adam(model)
    watch(model)
    for x, _ in DATA:
        optimizer.zero_grad()
        wanted = big(x)
        F.mse_loss(features(model(x)), features(wanted)).backward()
        optimizer.step()
    return [model]


def two_under_one_optimizer(watch):
    encoder, decoder = nn.Sequential(nn.Linear(6, 2), nn.Tanh()), nn.LazyLinear(6)
    optimizer = adam(encoder, decoder)
    watch({"encoder": encoder, "decoder": decoder})
    for x, _ in DATA:
        optimizer.zero_grad()
        F.mse_loss(decoder(encoder(x)), x).backward()
        optimizer.step()
    return [encoder, decoder]


def forgotten_encoder(watch):
    target_encoder, decoder = nn.Linear(6, 2), nn.Linear(2, 6)
    optimizer = adam(decoder)
    watch({"target_encoder": target_encoder, "decoder": decoder})
    for x, _ in DATA:
        optimizer.zero_grad()
        F.mse_loss(decoder(target_encoder(x)), x).backward()
        optimizer.step()
    return [target_encoder, decoder]


class Adversaries:
    def __init__(self):
        self.generator, self.critic = nn.Linear(2, 6), nn.Sequential(nn.Linear(6, 1))
        self.of_generator, self.of_critic = adam(self.generator), adam(self.critic)

    def train_critic(self, x):
        self.of_critic.zero_grad()
        F.softplus(-self.critic(x)).mean().backward()
        self.of_critic.step()

    def train_generator(self):
        self.of_generator.zero_grad()
        self.critic(self.generator(torch.randn(12, 2))).mean().backward()
        self.of_generator.step()


def one_starts_later(watch):
    pair = Adversaries()
    watch({"generator": pair.generator, "critic": pair.critic})
    for step, (x, _) in enumerate(DATA):
        pair.train_critic(x)
        if step > 1:
            pair.train_generator()
    return [pair.generator, pair.critic]


def one_warms_up_alone(watch):
    actor, critic = mlp(), nn.Linear(6, 1)
    of_actor, of_critic = adam(actor), adam(critic)
    watch({"actor": actor, "critic": critic})
    for x, _ in DATA[:2]:
        critic(x).square().mean().backward()
        of_critic.step()
        of_critic.zero_grad()
    for x, y in DATA:
        (critic(x).square().mean() + F.cross_entropy(actor(x), y)).backward()
        for optimizer in of_critic, of_actor:
            optimizer.step()
            optimizer.zero_grad()
    return [actor, critic]


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Linear(6, 6).requires_grad_(False), mlp()

    def scores(self, x):
        return self.head(self.backbone(x))


def root_never_called(watch):
    agent = Agent()
    optimizer = adam(agent.head)
    watch(agent)
    train(agent.scores, optimizer, F.cross_entropy, DATA)
    return [agent]


class Focal(nn.Module):
    def forward(self, logits, classes):
        chosen = logits.log_softmax(1).gather(1, classes[:, None])
        return -((1 - chosen.exp()) ** 2 * chosen).mean()


def own_loss_and_scaler(watch):
    model, criterion, scaler = mlp(), Focal(), torch.amp.GradScaler("cpu", 64.0)
    optimizer = adam(model)
    watch(model, loss=criterion)
    for x, y in DATA:
        optimizer.zero_grad()
        scaler.scale(criterion(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return [model]


def by_hand(watch):
    model = mlp()
    watch(model)
    for x, y in DATA:
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
    return [model]


def with_a_closure(watch):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
    watch(model)

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(X), Y)).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return [model]


def second_stage(watch):
    model = mlp()
    watch(model)
    train(model, adam(model[2]), F.cross_entropy, DATA)
    train(model, adam(model), F.cross_entropy, DATA)
    model[2] = nn.Linear(8, 3)
    train(model, adam(model[2]), F.cross_entropy, DATA)
    return [model]


def optimizer_of_another_model(watch):
    model, other = mlp(), mlp()
    watch(model)
    train(model, adam(other), F.cross_entropy, DATA)
    return [model]


def never_stepped(watch):
    model = mlp()
    optimizer = adam(model)
    watch(model)
    for x, y in DATA:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
    return [model]


def no_backward(watch):
    model = mlp()
    optimizer = adam(model)
    watch(model)
    for x, y in DATA:
        F.cross_entropy(model(x), y)
        optimizer.step()
    return [model]


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = [nn.Linear(6, 6)], nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.hidden[0](x))


def layers_in_a_list(watch):
    model = Listed()
    watch(model)
    train(model, adam(model), F.cross_entropy, DATA)
    return [model]


SICK = [forgotten_encoder, optimizer_of_another_model, never_stepped, layers_in_a_list]
PROGRAMS = [
    *(made_ready_after_the_optimizer, with_helpers, two_under_one_optimizer, one_starts_later),
    *(root_never_called, own_loss_and_scaler, by_hand, with_a_closure, second_stage, no_backward),
    one_warms_up_alone,
]


def assert_same(table, watched):
    assert list(table.cells) == list(watched.cells)
    assert table.cells == pytest.approx(watched.cells, nan_ok=True)
    assert table.traced("loss") == watched.traced("loss")
    assert rules(table) == rules(watched)


@pytest.mark.parametrize("program", PROGRAMS + SICK)
def test_the_log_is_that_of_a_watch_in_the_right_place(program, tmp_path):
    watched, table = against_watch(program, tmp_path)
    assert_same(table, watched)
    assert table.steps[0] == 0
    assert program not in SICK or rules(table)[0][0] == "not_optimized"


def forgotten_head(watch):
    body, head = nn.Linear(6, 4), nn.Linear(4, 3)
    optimizer = adam(body)
    watch({"head": head, "body": body})
    for x, y in DATA:
        optimizer.zero_grad()
        F.cross_entropy(head(body(x)), y).backward()
        optimizer.step()
    return [body, head]


def own_loss_is_a_term(watch):
    model, criterion, scaler = mlp(), Focal(), torch.amp.GradScaler("cpu", 64.0)
    optimizer = adam(model)
    watch(model)
    for x, y in DATA:
        optimizer.zero_grad()
        scaler.scale(criterion(model(x), y) + model[0].weight.square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return [model]


@pytest.mark.parametrize("program", [forgotten_head, own_loss_is_a_term, with_judges])
def test_a_wrong_guess_is_put_right_at_the_first_backward_pass(program, tmp_path):
    watched, table = against_watch(program, tmp_path)
    for statistic in "loss", "grad_global_norm":
        assert table.traced(statistic) == watched.traced(statistic)
    start = {k: v for k, v in watched.cells.items() if k[0] == 0 and k[3] == "weight_norm"}
    assert start and start.items() <= table.cells.items()
    assert table.layers("activation_mean", 0) == watched.layers("activation_mean", 0)
    assert rules(table) == rules(watched)


def test_a_model_that_only_its_optimizer_shows_has_no_gradient_in_the_first_step(tmp_path):
    def program():
        layer = nn.Linear(6, 3)
        optimizer = adam(layer)
        for x, y in DATA:
            optimizer.zero_grad()
            torch.autograd.backward(F.cross_entropy(x @ layer.weight.T + layer.bias, y))
            nn.utils.clip_grad_norm_(layer.parameters(), 1e-3)
            optimizer.step()

    with our_warnings(), finding(tmp_path, keywords={"data": X}) as session:
        program()
    [table] = tables(session)
    norms = table.traced("grad_global_norm")
    assert table.steps == [0, 4] and list(norms) == [2, 3, 4] and min(norms.values()) > 0.01


def test_inference_attribution_and_attacks_are_no_runs(tmp_path, capfd):
    def program():
        model = mlp()
        for is_training in True, False:
            model.train(is_training)
            for x, y in DATA * 2:
                model(x)
                F.cross_entropy(model(x.clone().requires_grad_()), y).backward()
        noise = torch.zeros_like(X, requires_grad=True)
        attack, idle = torch.optim.SGD([noise], 0.1), adam(model)
        for _ in range(8):
            F.cross_entropy(model(X + noise), Y).backward()
            attack.step()
        features, image = mlp(), nn.Parameter(X.clone())
        painter = torch.optim.SGD([image], 0.1)
        for _ in range(8):
            features(image).square().mean().backward()
            painter.step()
        return idle

    assert found_in(program, tmp_path) == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("keeps", [False, True])
def test_a_sweep_gives_a_run_each_and_holds_no_model(keeps, tmp_path):
    made = [(model, adam(model)) for model in (mlp(), nn.Linear(6, 3), mlp()) if keeps]
    references, states = [], []
    with quiet(), finding(tmp_path) as session, young_collections_only():
        for trial in range(3):
            model = made[trial][0] if keeps else mlp()
            optimizer = made[trial][1] if keeps else adam(model)
            references.append(weakref.ref(model))
            for x, y in DATA:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
            states.append([run.state for run in session.runs])
            assert [each() is not None for each in references] == [keeps] * trial + [True]
            optimizer = optimizer if trial else None  # It goes before or after the next is made.
    assert states == [["ended"] * trial + ["training"] for trial in range(3)]
    assert [table.steps for table in tables(session)] == [[0, 4]] * 3


def test_folds_that_reset_one_model_are_a_run_each(tmp_path, capfd):
    def program():
        model = mlp()
        start = copy.deepcopy(model.state_dict())
        train(model, adam(model), F.cross_entropy, DATA)
        model.load_state_dict(start)
        train(model, adam(model), F.cross_entropy, DATA)
        optimizer = adam(model)
        for layer in model[::2]:
            layer.reset_parameters()
        train(model, optimizer, F.cross_entropy, DATA)

    found = found_in(program, tmp_path)
    assert [list(table.traced("loss")) for table in found] == [[1, 2, 3, 4]] * 3
    assert [table.steps for table in found] == [[0], [0], [0, 4]]
    said = capfd.readouterr().err
    assert said.count("Recorded 4 steps") == 3 and "interrupted" not in said


def test_a_new_model_around_a_trained_part_has_its_own_run(tmp_path):
    def program():
        encoder = nn.Linear(6, 4)
        first, second = (nn.Sequential(encoder, nn.Linear(4, width)) for width in (6, 3))
        earlier = adam(first)
        train(first, earlier, F.cross_entropy, DATA)
        train(second, adam(second), F.cross_entropy, DATA)

    assert [table.steps for table in found_in(program, tmp_path)] == [[0, 4]] * 2


def test_models_in_a_list_are_named_by_their_places(tmp_path):
    def program():
        members = [mlp(), mlp()]
        optimizer = adam(*members)
        for x, y in DATA[:1]:
            sum(F.cross_entropy(member(x), y) for member in members).backward()
            optimizer.step()

    [table] = found_in(program, tmp_path)
    assert table.layers("grad_norm")[::2] == ["members_0/0", "members_1/0"]


def test_after_endless_brief_runs_only_a_longer_one_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr("tb_layerstats.attach.torch.runs._MOST_BRIEF", 1)
    with our_warnings() as said, finding(tmp_path) as session:
        for steps in 2, 2, 35:
            model = mlp()
            train(model, adam(model), F.cross_entropy, (DATA * 9)[:steps])
    assert [list(table.traced("loss")) for table in tables(session)] == [[1, 2], [33, 34, 35]]
    assert len(said) == 1 and "pass it to watch()" in said[0]


def test_a_partner_with_a_late_optimizer_begins_a_joint_run(tmp_path):
    def program():
        generator = mlp()
        of_generator = adam(generator)
        train(generator, of_generator, F.cross_entropy, DATA)
        critic = nn.Linear(3, 1)
        of_critic = adam(critic)
        for x, _ in DATA:
            for optimizer, sign in (of_critic, 1), (of_generator, -1):
                optimizer.zero_grad()
                F.softplus(sign * critic(generator(x))).mean().backward()
                optimizer.step()

    alone, joint = found_in(program, tmp_path)
    assert alone.steps == joint.steps == [0, 4]
    assert joint.layers("grad_norm") == ["generator/0", "generator/2", "critic"]


def test_a_model_that_was_only_timed_and_adapted_weights_are_no_runs(tmp_path):
    def program():
        timed = mlp()
        for x, y in DATA * 2:
            F.cross_entropy(timed(x), y).backward()
        model = mlp()
        optimizer, weights = adam(model), dict(model.named_parameters())
        for x, y in DATA:
            optimizer.zero_grad()
            grads = torch.autograd.grad(F.cross_entropy(model(x), y), [*weights.values()])
            adapted = {name: weights[name] - g for name, g in zip(weights, grads, strict=True)}
            F.cross_entropy(torch.func.functional_call(model, adapted, x), y).backward()
            optimizer.step()

    assert [table.steps for table in found_in(program, tmp_path)] == [[0, 4]]


@pytest.mark.parametrize(
    ("warm_up", "is_loaded", "expected"),
    [(99, False, [([0], [("not_optimized", "")])]), (99, True, []), (5, False, [([0, 3], [])])],
)
def test_a_loop_that_only_ever_plays_is_reported(warm_up, is_loaded, expected, tmp_path):
    def program():
        model = mlp()
        optimizer = adam(model)
        if is_loaded:
            model.load_state_dict(mlp().state_dict())
        for step, (x, y) in enumerate(DATA * 2):
            with torch.no_grad():
                model(x)
            if step >= warm_up:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()

    assert [(table.steps, rules(table)) for table in found_in(program, tmp_path)] == expected


def test_steps_end_a_program_that_never_updates(tmp_path, monkeypatch):
    monkeypatch.setattr("tb_layerstats.attach.torch.runs._MOST_IDLE_PASSES", 4)
    with our_warnings(), finding(tmp_path, steps=3) as session:
        model = mlp()
        for x, y in [*DATA, DATA[0]]:
            F.cross_entropy(model(x), y).backward()
        assert session.runs[0].state == "at its last step"
    assert rules(Table(session.runs[0].directory)) == [("not_optimized", "")]


def test_rivals_that_take_turns_keep_their_runs(tmp_path):
    def program():
        rivals = [(model, adam(model)) for model in (mlp(), mlp())]
        for _ in range(3):
            for model, optimizer in rivals:
                train(model, optimizer, F.cross_entropy, DATA[:2])

    found = found_in(program, tmp_path)
    assert [list(table.traced("loss")) for table in found] == [[1, 2, 3, 4, 5, 6]] * 2


def test_a_model_from_before_goes_on_in_its_run_after_a_notebooks_cell(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with quiet(), finding(tmp_path) as session:
        for _ in range(2):
            train(model, optimizer, F.cross_entropy, DATA)
            session.become_idle()
            assert [run.state for run in session.runs] == ["ended"]
    [table] = tables(session)
    assert table.steps == [0, 4, 8] and table.layers("activation_mean", 0)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_model_that_the_program_watches_is_left_to_it(steps_before, tmp_path):
    with quiet(), finding(tmp_path) as session:
        model = mlp()
        optimizer = adam(model)
        train(model, optimizer, F.cross_entropy, DATA[:steps_before])
        with ls.watch(model, tmp_path / "own"):
            train(model, optimizer, F.cross_entropy, DATA)
        train(model, optimizer, F.cross_entropy, DATA)
    *ours, own = session.runs
    assert (own.is_adopted, own.state) == (True, "ended")
    assert [Table(run.directory).steps for run in ours] == [[0, 2]] * bool(steps_before)
    assert len(Table(tmp_path / "own").traced("loss")) == 4


@pytest.mark.parametrize("watches", [False, True])
def test_the_last_step_is_told(watches, tmp_path):
    with finding(tmp_path, steps=3) as session:
        model = mlp()
        optimizer = adam(model)
        if watches:
            ls.watch(model, tmp_path / "own")
        train(model, optimizer, F.cross_entropy, DATA[:3])
        [run] = session.runs
        assert run.state == "at its last step" and Table(run.directory).steps == [0, 1, 2, 3]


def test_nothing_of_the_search_is_left_in_an_ordinary_step(tmp_path):
    files = set()
    with finding(tmp_path):
        model = mlp()
        optimizer = adam(model)
        train(model, optimizer, F.cross_entropy, DATA * 3)
        sys.setprofile(
            lambda frame, *_: files.add(Path(frame.f_code.co_filename).parent.parts[-2:])
        )
        try:
            train(model, optimizer, F.cross_entropy, DATA[:1])
        finally:
            sys.setprofile(None)
    assert ("torch", "loop") in files and ("attach", "torch") not in files


def test_copies_and_scripts_are_as_without_us_and_all_is_put_back(tmp_path):
    def saved():
        model, file = mlp(), io.BytesIO()
        optimizer = adam(model)
        train(model, optimizer, F.cross_entropy, DATA[:1])
        torch.save([model, copy.deepcopy(optimizer)], file)
        return file.getvalue(), torch.jit.script(model)(X).tolist()

    def attributes():
        return [dict(vars(kind)) for kind in (nn.Module, torch.Tensor, torch.optim.Optimizer)]

    expected, before = seeded(saved), attributes()
    with finding(tmp_path):
        assert seeded(saved) == expected
    assert attributes() == before


def test_parameters_can_still_be_swapped(tmp_path):
    """PyTorch does that to convert or load sharded and quantised ones."""
    with finding(tmp_path):
        model, teacher, own = mlp(), nn.Linear(6, 3), mlp()
        ls.watch(own, tmp_path / "own").close()
        optimizer = adam(model)
        for x, _ in DATA[:2]:
            F.mse_loss(model(x), teacher(x).detach()).backward()
            optimizer.step()
        for parameter in teacher.bias, own[2].bias:
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.ones(3)))
            assert parameter.tolist() == [1, 1, 1]


class OwnCall(nn.Sequential):
    """The compiler then traces PyTorch's own `__call__`, as for the layers of Transformers."""

    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.parametrize("what", ["module", "function", "in place"])
def test_compiled_models_are_compiled_once(what, tmp_path):
    graphs = []
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    with our_warnings(), finding(tmp_path) as session:
        model = nn.Sequential(OwnCall(nn.Linear(6, 8)), nn.Linear(8, 3))
        optimizer = adam(model)
        if what == "in place":
            model.compile(**options)
        target = {"module": model, "function": lambda x: model(x)}.get(what)
        call = torch.compile(target, **options) if target else model
        train(call, optimizer, F.cross_entropy, DATA * 3)
        adam(mlp())
        train(call, optimizer, F.cross_entropy, DATA[:1])
    [table] = tables(session)
    assert len(graphs) == 1 and len(table.traced("grad_global_norm")) == 13
    assert table.layers("grad_norm") == ["0/0", "1"]
    assert bool(table.layers("activation_mean", 0)) == (what == "module")


def test_a_fault_warns_once_and_the_program_goes_on(tmp_path):
    with our_warnings() as said, finding(tmp_path, keywords={"data": 1}) as session:
        model = mlp()
        train(model, adam(model), F.cross_entropy, DATA)
    assert len(said) == 1 and "watching Sequential failed" in said[0]
    assert tables(session) == []


@pytest.mark.parametrize(
    "package", ["lightning.pytorch", pytest.param("pytorch_lightning", marks=pytest.mark.long)]
)
def test_lightning_has_one_run_for_several_fits_and_none_for_its_tuner(package, tmp_path):
    pl = pytest.importorskip(package)
    logging.getLogger(package).setLevel(logging.ERROR)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = mlp(), 0.01

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    def trainer(*callbacks):
        off = "enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"
        options = dict.fromkeys(off, False) | {"max_epochs": 1, "default_root_dir": tmp_path}
        return pl.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)

    loader = torch.utils.data.DataLoader(DATA, batch_size=None)
    with quiet(), finding(tmp_path) as session:
        module, first = seeded(Module), trainer()
        pl.tuner.Tuner(first).lr_find(module, loader, num_training=3, update_attr=False)
        first.fit(module, loader)
        trainer().fit(module, loader)
        assert first.callbacks == [] and [run.state for run in session.runs] == ["ended"]
        [table] = tables(session)
        if issubclass(ls.lightning.LayerStats, pl.Callback):
            trainer(ls.lightning.LayerStats(tmp_path / "own")).fit(seeded(Module), loader)
            assert [run.is_adopted for run in session.runs] == [False, True]
            assert Table(tmp_path / "own").cells.items() <= table.cells.items()
    assert table.epochs == {0: 0, 4: 1, 8: 2}


@pytest.mark.long
def test_fabric_and_accelerate_add_nothing_to_the_names(tmp_path):
    def program():
        fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
        model = mlp()
        train(*fabric.setup(model, adam(model)), F.cross_entropy, DATA)
        model, accelerator = mlp(), pytest.importorskip("accelerate").Accelerator(cpu=True)
        train(*accelerator.prepare(model, adam(model)), F.cross_entropy, DATA)

    found = found_in(program, tmp_path)
    assert [(t.steps, t.layers("activation_mean", 0)[:3]) for t in found] == [
        ([0, 4], ["0", "1", "2"])
    ] * 2


def test_the_trainer_of_transformers_gives_the_log_of_our_callback(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x, labels):
            return {"loss": F.cross_entropy(logits := self.net(x), labels), "logits": logits}

    def program(*callbacks):
        options = {"eval_strategy": "epoch", "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=1, use_cpu=True, **options
        )
        rows = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
        trainer = transformers.Trainer(
            seeded(Model), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[*callbacks]
        )
        trainer.train()

    with quiet(), finding(tmp_path) as session:
        program()
        [table] = tables(session)
        program(ls.transformers.LayerStats(tmp_path / "own"))
    assert [run.is_adopted for run in session.runs] == [False, True]
    assert_same(table, Table(tmp_path / "own"))
    assert list(table.over_time("logs/val_loss")) == [3]
