"""Where a second stretch of training takes up the count, and what it keeps of the first."""

import copy
import os

import pytest

import tb_layerstats as ls
from tb_layerstats.core.resume import Position, TrainingState
from tests.core.numpy_backend import Model, Observed, Trainer
from tests.support import Table, contents, quiet

EPOCH = 10


@pytest.fixture
def checkpoints(tmp_path):
    """Trains for four epochs, and gives the model as it was after each step."""
    saved = {}

    def save(model):
        saved[model.updates] = copy.deepcopy(model)

    Trainer(after_step=dict.fromkeys(range(41), save)).fit(Model(), tmp_path, [EPOCH] * 4)
    return saved


@pytest.mark.parametrize(
    ("step", "known", "epoch"),
    [
        pytest.param(40, {}, 5, id="the last weights"),
        pytest.param(20, {}, 3, id="earlier weights"),
        pytest.param(25, {"optimizer_steps": 25}, 3, id="the optimizer's count"),
        pytest.param(20, {"step": 20}, 3, id="a given step"),
        pytest.param(40, {"earlier": Position(40, 4)}, 5, id="a second fit"),
        pytest.param(
            20, {"earlier": Position(40, 4), "optimizer_gain": -20}, 3, id="a restored checkpoint"
        ),
    ],
)
def test_a_resume_keeps_what_came_before_and_replaces_the_rest(
    tmp_path, checkpoints, step, known, epoch
):
    before = Table(tmp_path)
    losses = before.traced("loss")
    with quiet():
        state = TrainingState(**known, epochs_left=1)
        Trainer().fit(checkpoints[step], tmp_path, [3], state)
    after = Table(tmp_path)
    assert after.steps == sorted({*range(0, step, EPOCH), step, step + 3})
    assert after.epochs[step + 3] == epoch
    assert all(after[key] == value for key, value in before.cells.items() if key[0] < step)
    traced = after.traced("loss")
    assert list(traced) == list(range(1, step + 4))
    assert all(traced[each] == losses[each] for each in traced if each <= 40)


def test_an_epoch_places_weights_that_no_record_knows(tmp_path, checkpoints):
    state = TrainingState(epoch=2, epoch_length=EPOCH, epochs_left=1)
    Trainer().fit(Model(seed=1), tmp_path, [EPOCH], state)
    assert Table(tmp_path).epochs == {0: 0, 10: 1, 20: 2, 30: 3}


def test_a_resume_in_the_middle_of_an_epoch_ends_that_epoch_on_time(tmp_path, checkpoints):
    state = TrainingState(25, 2, epoch_length=EPOCH, epochs_left=2)
    Trainer().fit(checkpoints[25], tmp_path, [5, EPOCH], state)
    table = Table(tmp_path)
    assert table.steps == [0, 10, 20, 25, 30, 40]
    assert [table[step, "", "", "window"] for step in (30, 40)] == [5, 10]


def test_a_checkpoint_that_is_loaded_before_the_first_step_still_counts(tmp_path, checkpoints):
    observed = Observed(checkpoints[40], tmp_path)
    observed.run.on_train_begin(TrainingState(0))
    observed.run.on_train_begin(TrainingState(40))
    observed.steps(2)
    observed.close()
    assert Table(tmp_path).steps == [0, 10, 20, 30, 40, 42]


def test_an_interrupted_run_keeps_its_steps_and_does_not_measure_the_last(tmp_path):
    observed = Observed(Model(), tmp_path, schedule=ls.schedule.steps(10))
    observed.run.on_train_begin(TrainingState(0))
    observed.steps(14)
    observed.close(interrupted=True)
    table = Table(tmp_path)
    assert table.steps == [0, 10] and list(table.traced("loss")) == list(range(1, 15))


def test_a_forked_child_that_goes_on_training_measures_and_writes_nothing(tmp_path):
    calls = []
    observed = Observed(Model(), tmp_path, statistics={"calls": lambda _: calls.append(1)})
    observed.run.on_train_begin(TrainingState(0))
    observed.steps(3)
    before = contents(tmp_path)
    if not (child := os.fork()):
        try:
            calls.clear()
            observed.steps(40)
            observed.run.on_logs({"reward": 1})
            observed.run.on_epoch_end({"loss": 1}, scalars=True)
            observed.close()
            os._exit(len(calls))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and contents(tmp_path) == before
