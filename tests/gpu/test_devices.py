"""One process with two GPUs: `DataParallel`, and a model that Accelerate has spread over both."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_layerstats as ls
from tb_layerstats.storage.record import FROM_PROBE, FROM_TRAINING
from tests.backends.torch import loops
from tests.backends.torch.loops import BATCH, mlp
from tests.backends.torch.test_models import Case, Net, bert, ids
from tests.gpu import promises
from tests.gpu.promises import STEPS, assert_harmless, assert_promises, assert_same_numbers
from tests.support import Table, our_warnings, quiet

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
long = pytest.mark.long
BOTH = [0, 1]


def in_parallel(wrap, make=mlp, watches_wrapper=False):
    """On the CPU the program has no wrapper. It validates once."""

    def program(watch, on):
        model = make().to(on.device)
        run = wrap(model) if on.device == "cuda" else model
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        watch(run if watches_wrapper else model)
        for x, y in on.batches():
            optimizer.zero_grad()
            F.cross_entropy(run(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            F.cross_entropy(run(x[:7] + 1), y[:7])
        return on.truth(model)

    return program


def wrapped(model):
    return nn.DataParallel(model, BOTH)


def last_moment(run):
    return loops.records(run.table.logdir)[-1].moment


@pytest.mark.parametrize("watches_wrapper", [False, pytest.param(True, marks=long)])
def test_data_parallel_records_what_one_device_does(watches_wrapper, tmp_path):
    run = assert_promises(in_parallel(wrapped, watches_wrapper=watches_wrapper), tmp_path)
    recorded = {key[3] for key in run.table.cells}
    assert {"activation_std", "average_precision", "logs/val_loss", "grad_snr"} <= recorded
    assert last_moment(run).batch_size == BATCH


def test_a_shadow_gets_the_share_of_one_replica(tmp_path):
    def make():
        return Net(lambda s, x: s.body(x.view(BATCH // 2, 6) if len(x) > 4 else x), body=mlp())

    run = assert_harmless(in_parallel(wrapped, make), tmp_path)
    assert last_moment(run).activation_source == FROM_PROBE


@long
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda x: nn.parallel.data_parallel(model, x, BOTH),
        lambda model: wrapped(nn.Sequential(model, nn.Identity())),
    ],
    ids=["the function", "around another module"],
)
def test_a_model_that_is_seen_only_as_replicas_has_the_first_ones_examples(wrap, tmp_path):
    run = assert_harmless(in_parallel(wrap), tmp_path)
    x = torch.cat([x[: BATCH // 2] for x, _ in loops.batches(count=4)]).cuda()
    loops.assert_moments(run.table, STEPS, "2", loops.flat(run.model(x)))
    alone = promises.run(in_parallel(wrap), "cpu", tmp_path / "cpu").table
    for name in "logs/loss", "logs/val_loss", "grad_global_norm":
        assert run.table.over_time(name) == pytest.approx(alone.over_time(name), rel=1e-4)
    assert not last_moment(run).batch_size


@pytest.mark.parametrize("is_inside", [False, pytest.param(True, marks=long)])
def test_the_first_replica_is_listened_to(is_inside, tmp_path):
    def make():
        model = nn.Sequential(wrapped(mlp()) if is_inside else mlp())
        model.register_forward_hook(lambda module, args, result: 2 * result)
        return model

    run = assert_harmless(
        in_parallel((lambda model: model) if is_inside else wrapped, make), tmp_path
    )
    x = loops.batches()[0][0][: BATCH // 2]
    loops.assert_moments(run.table, 0, "0/1", loops.flat(loops.seeded(mlp)[:2](x)))
    record = loops.records(tmp_path)[1]
    assert record.moment.activation_source == FROM_TRAINING
    assert {t.shape for t in record.layout.tensors if t.key == ("0/1", "output")} == {(8,)}


@long
def test_check_numerics_sees_every_replica(tmp_path):
    model, data = mlp().cuda(), list(promises.Machine("cuda", 3).batches())
    data[1][0][-1] = torch.nan
    with our_warnings(), ls.watch(model, tmp_path, check_numerics=True):
        loops.train(wrapped(model), torch.optim.SGD(model.parameters()), F.cross_entropy, data)
    assert Table(tmp_path)[2, "", "", "first_nonfinite_step"] == 2


@long
def test_the_trainer_of_transformers_wraps_the_model_by_itself(tmp_path):
    transformers = pytest.importorskip("transformers")
    x, y = loops.batches(size=48)[0]
    data = [{"input_ids": row, "labels": label} for row, label in zip(ids(x), y, strict=True)]
    options = {"per_device_train_batch_size": 6, "logging_steps": 1, "num_train_epochs": 1}
    options |= {"report_to": [], "save_strategy": "no", "dataloader_pin_memory": False}

    def trained(callbacks=None):
        model = loops.seeded(bert)
        for module in model.modules():  # The replicas' threads would race for the one generator.
            module.p = 0 if isinstance(module, nn.Dropout) else None
        arguments = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train()
        return trainer

    with quiet():
        alone, trainer = trained(), trained([ls.transformers.LayerStats(tmp_path / "logs")])
    assert trainer.args.n_gpu > 1
    loops.assert_identical(trainer.model, alone.model)
    table, logs = Table(tmp_path / "logs"), trainer.state.log_history[:-1]
    for ours, theirs in ("loss", "loss"), ("grad_global_norm", "grad_norm"):
        expected = {each["step"]: each[theirs] for each in logs}
        assert table.traced(ours) == pytest.approx(expected, abs=1e-3)
    assert "classifier" in table.layers("activation_std")
    assert table.tensors("average_precision")
    assert not loops.records(tmp_path / "logs")[-1].moment.notes


@pytest.mark.parametrize("place", [1, pytest.param("cpu", marks=long)])
def test_a_device_map(place, tmp_path):
    """With "cpu", the first layer is offloaded."""
    accelerate = pytest.importorskip("accelerate")

    def make():
        model = mlp()
        model[0].requires_grad_(place != "cpu")
        return model

    def program(watch, on):
        if on.device == "cpu":
            return Case(make, [])(watch, on)
        model = accelerate.dispatch_model(make(), {"0": place, "1": 0, "2": 0})
        model.to = lambda device: model
        return Case(lambda: model, [])(watch, on)

    run = assert_harmless(program, tmp_path / "gpu")
    if place == "cpu":
        assert run.table.layers("activation_std", 6) == ["0", "1", "2"]
        assert run.table.layers("grad_snr", 6) == ["2"]
    else:
        assert_same_numbers(run.table, promises.run(program, "cpu", tmp_path / "cpu").table)


def test_a_model_that_goes_to_the_host_before_the_end_keeps_its_last_gradients(tmp_path):
    def program(watch, on):
        model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3)).to(on.device)
        optimizer = torch.optim.Adam(model.parameters())
        watch(model)
        for x, y in on.batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return on.truth(model.cpu())

    tables = [
        promises.run(program, each, tmp_path / each, schedule=None).table
        for each in ("cuda", "cpu")
    ]
    assert ("0", "weight") in tables[0].tensors("update_ratio", promises.STEPS)
    promises.assert_same_numbers(*tables)
