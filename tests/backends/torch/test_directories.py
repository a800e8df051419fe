"""A directory loses nothing: to a failed script, a second run, a fork, a kill or a later watch."""

import copy
import gc
import os
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder, load_runs
from tests.backends.torch.loops import batches, mlp, train
from tests.support import Table, contents, our_warnings, quiet

LOSS = nn.CrossEntropyLoss()


def fit(model, steps, optimizer=None):
    train(model, optimizer or Adam(model.parameters()), LOSS, batches(count=steps))


def finished(folder, steps=5):
    with ls.watch(model := mlp(), folder, loss=LOSS):
        fit(model, steps)
    return model


def last_steps(folder):
    return {run.run: run.trace.steps[-1] for run in load_runs(folder, earlier=True)}


def in_a_child(function):
    """The child ends as a killed process does, without running any handler."""
    if not (child := os.fork()):
        status = 1
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            function()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("fails", [False, True])
def test_a_script_that_never_trains_leaves_the_directory_as_it_was(tmp_path, fails, capsys):
    finished(tmp_path)
    before, _ = contents(tmp_path), capsys.readouterr()
    with quiet():
        recorder = ls.watch(model := mlp(), tmp_path, loss=LOSS)
        model(torch.ones(2, 6))
        recorder.end_epoch({"accuracy": 0.1})
        recorder.__exit__(FileNotFoundError if fails else None)
    out, err = capsys.readouterr()
    assert contents(tmp_path) == before and not out
    assert f"Nothing was recorded in {tmp_path}, as no training step was seen." in err


def test_each_new_run_keeps_the_earlier_ones_whole(tmp_path):
    finished(tmp_path, 6)
    first = Table(tmp_path)
    cells, losses = first.cells, first.traced("loss")
    with quiet():
        finished(tmp_path, 4)
        finished(tmp_path, 2)
    assert last_steps(tmp_path) == {".": 2, "earlier-1": 6, "earlier-2": 4}
    kept = Table(tmp_path / "earlier-1")
    assert kept.cells == cells and kept.traced("loss") == losses
    assert {entry.run for entry in ls.diagnose(tmp_path, hints=True)} == {"."}


def test_sgd_from_an_unmeasured_step_is_a_new_run_and_from_a_measured_one_a_resume(tmp_path):
    with ls.watch(model := mlp(), tmp_path):
        fit(model, 3, optimizer := SGD(model.parameters(), 0.1))
        unmeasured = copy.deepcopy(model)
        fit(model, 2, optimizer)
    for each in model, unmeasured:
        with quiet(), ls.watch(each, tmp_path):
            fit(each, 2, SGD(each.parameters(), 0.1))
    assert last_steps(tmp_path) == {".": 2, "earlier-1": 7}


def test_the_count_of_another_models_optimizer_makes_no_resume(tmp_path):
    finished(tmp_path)
    model = nn.Linear(6, 3)
    fit(model, 2, optimizer := Adam(model.parameters()))
    with quiet(), ls.watch(model, tmp_path):
        fit(model, 1, optimizer)
    assert last_steps(tmp_path) == {".": 3, "earlier-1": 5}


def test_a_forked_child_leaves_the_run_alone(tmp_path):
    calls = []
    own = {"calls": lambda _: calls.append(1)}
    with ls.watch(model := mlp(), tmp_path, loss=LOSS, statistics=own) as recorder:
        fit(model, 3, optimizer := Adam(model.parameters()))
        recorder.record()
        before = contents(tmp_path)

        def trial():
            calls.clear()
            with quiet(), recorder:
                fit(model, 40, optimizer)
                recorder.end_epoch({"accuracy": 1})
                recorder.record()
            assert not calls

        in_a_child(trial)
        assert contents(tmp_path) == before
        fit(model, 2, optimizer)
    assert last_steps(tmp_path) == {".": 5}


@pytest.mark.parametrize("saves_optimizer", [True, False])
def test_after_a_kill_the_trace_is_whole_or_its_gap_is_told(tmp_path, saves_optimizer):
    run, checkpoint = tmp_path / "run", tmp_path / "saved.pt"
    optimizer = Adam((model := mlp()).parameters())

    def killed():
        ls.watch(model, run, loss=LOSS)
        fit(model, 75, optimizer)
        torch.save([model.state_dict(), saves_optimizer and optimizer.state_dict()], checkpoint)
        fit(model, 3, optimizer)

    in_a_child(killed)
    model.load_state_dict(torch.load(checkpoint)[0])
    with our_warnings() as said, ls.watch(model, run, loss=LOSS, initial_step=75):
        fit(model, 5)
    [history] = load_runs(run)
    assert history.trace_gaps() == ([] if saves_optimizer else [(65, 75)])
    told = [] if saves_optimizer else [True]
    assert ["lacks steps 65 to 75" in each for each in said] == told
    assert ["lacks steps 65 to 75" in each for each in history.notices] == told


def test_models_that_take_turns_are_all_recorded(tmp_path):
    with quiet():
        first = ls.watch(a := mlp(), tmp_path / "a")
        fit(a, 2)
        gc.collect()
        with first, ls.watch(b := mlp(), tmp_path / "b"):
            for model in b, a, b, a:
                fit(model, 2)
    assert last_steps(tmp_path) == {"a": 6, "b": 4}


def test_a_run_that_is_displaced_while_it_trains_goes_on_in_its_new_folder(tmp_path):
    with our_warnings() as said, ls.watch(a := mlp(), tmp_path):
        fit(a, 2)
        finished(tmp_path, 3)
        fit(a, 2)
    assert ["goes on in" in each for each in said] == [True]
    assert last_steps(tmp_path) == {".": 3, "earlier-1": 4}
    assert load_folder(str(tmp_path / "earlier-1")).trace.steps.tolist() == [1, 2, 3, 4]


def test_a_sweep_frees_the_models_that_it_has_dropped_and_no_other(tmp_path):
    weights, recorders = [], []
    for trial in range(4):
        model = mlp()
        if trial == 1:  # Our hooks lead to this holder too, by way of the model.
            vars(model)["holder"] = holder = {"model": model}
        recorders.append(ls.watch(model, tmp_path / str(trial), loss=LOSS))
        weights.append(weakref.ref(model[0].weight))
        fit(model, 2)
    fit(holder["model"], 1)
    recorders[1].close()
    recorders.pop().close()
    recorders.clear()
    gc.collect()
    assert [each() is None for each in weights] == [True, False, True, False]
    assert last_steps(tmp_path) == {"0": 2, "1": 3, "2": 2, "3": 2}
