"""Sound runs that come close to the limits of the rules on the task."""

import dataclasses

import numpy as np
import pytest

from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.storage.trace import ROW, Block, Flag, Trace
from tb_layerstats.task.summary import Loop, OutputSummary, Stream, Task, Values
from tests.diagnosis.synthetic import Run, in_torch

FIT = OutputSummary("out", "mse", "values", outputs=Values(-2, 2), targets=Values(-3, 3), loss=0.1)


def findings(*changes, run=None, is_live=False, **parts):
    """Each record's fit has its own changes, and the last of them hold to the end."""
    run = run or Run()
    for i, moment in enumerate(run.moments):
        fit = dataclasses.replace(FIT, **changes[min(i, len(changes) - 1)])
        run.moments[i] = dataclasses.replace(moment, task=Task(fits=(fit,), **parts).encoded())
    return Diagnosis(in_torch(run.history()), is_live).findings


def test_outputs_are_pinned_only_if_they_stay_so():
    pinned = {"outputs": Values(-0.9, 0.998)}
    assert findings({}, pinned, {}) == []
    assert [found.rule for found in findings({}, pinned)] == ["output_mismatch"]


def test_a_range_that_clips_little_is_no_fault_once_the_rest_is_learnt():
    clips = {"gives": "relu", "reachable_loss": 0.001}
    assert findings(clips | {"loss": 1}, clips | {"loss": 0.002}) == []


def test_a_softmax_for_a_value_is_to_be_removed():
    [found] = findings({"gives": "softmax"})
    assert found.advice == "Give the output no activation."


@pytest.mark.parametrize(("loss", "rules"), [(0.1, []), (1, ["not_learning"])])
def test_under_class_weights_a_flat_loss_may_be_a_low_one(loss, rules):
    run = Run().set("", "", **{"logs/loss": loss})
    found = findings({"loss": loss, "constant_loss": 1}, run=run, training=Stream(is_weighted=True))
    assert [each.rule for each in found] == rules


@pytest.mark.parametrize(("slope", "rules"), [(0, []), (0.003, ["update_too_small"])])
def test_a_rate_may_fall_on_a_noisy_plateau(slope, rules):
    rows = np.zeros(900, ROW)
    rows["step"], rows["flags"] = np.arange(1, 901), Flag.HAS_LOSS
    rows["learning_rate"] = np.where(rows["step"] < 200, 1e-2, 1e-6)
    noise = np.random.default_rng(0).normal(0, 0.2, 900)
    rows["loss"] = 0.85 + slope * np.maximum(200 - rows["step"], 0) + noise
    run = Run()
    run.trace = Trace([Block(1, rows)])
    assert [f.rule for f in findings({"loss": 0.85, "constant_loss": 1}, run=run)] == rules


def test_a_first_update_may_still_be_accumulating():
    loop = Loop(is_seen=True, idle_backwards=8)
    assert findings({}, loop=loop, is_live=True) == []
    assert [found.rule for found in findings({}, loop=loop)] == ["not_optimized"]


@pytest.mark.parametrize(("value", "rules"), [(0.0, []), (1.0, ["bad_targets"])])
def test_a_residual_is_compared_with_zeros(value, rules):
    stream = Stream(100, is_whole=True, targets=Values(value, value, value, 0.0))
    assert [found.rule for found in findings({}, training=stream)] == rules


def test_a_summed_loss_is_told_in_the_baselines_units():
    [found] = findings(
        {"loss": 1.1, "constant_loss": 1}, run=Run().set("", "", **{"logs/loss": 35})
    )
    assert (
        "the loss is 1.1, and always predicting the targets' mean or median gets 1."
        in found.evidence
    )
