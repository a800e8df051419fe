"""Which trouble hides which, and what a finding may claim of the others."""

import dataclasses
import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest

from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.diagnosis.answer import CLEAR, Found
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.diagnosis.causes import Trouble, causes_among
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.storage.record import LEFT_OUT, Layer
from tb_layerstats.task.summary import Loop, OutputSummary, Values
from tests.core.tracing import Story
from tests.diagnosis.synthetic import Run, in_torch
from tests.diagnosis.test_hints import with_task
from tests.diagnosis.test_leaps import bad_batches, building_up, nan_from
from tests.diagnosis.test_rules import kernels, stuck


def verdict(run, story=None):
    run.trace = story and story.trace()
    return [(f.rule, f.step) for f in Diagnosis(in_torch(run.history())).findings]


def in_eval(run, since, kind):
    run.layers[1] = Layer("b", kind)
    return with_task(run, loop=Loop(True, eval_since=since, eval_steps=90, eval_layer="b"))


@pytest.mark.parametrize("kind", ["Dropout", "BatchNormalization"])
@pytest.mark.parametrize("since", [50, 800])
def test_a_warning_never_hides_nan(kind, since):
    assert set(verdict(in_eval(nan_from(2), since, kind))) == {
        ("nonfinite", 200),
        ("eval_mode", since),
    }


@pytest.mark.parametrize(
    ("kind", "since", "expected"),
    [
        ("BatchNormalization", 50, ["eval_mode"]),
        ("BatchNormalization", 800, ["diverged", "eval_mode"]),
        ("Dropout", 50, ["eval_mode", "diverged"]),
    ],
)
def test_inference_mode_explains_only_later_leaps_under_batch_norm(kind, since, expected):
    assert [rule for rule, _ in verdict(in_eval(Run(), since, kind), building_up())] == expected


def test_only_an_error_that_can_cause_nan_hides_it():
    output = OutputSummary("out", "loss", "softmax_logits", "softmax", output_shape=(3,))
    assert verdict(with_task(nan_from(2), fits=(output,))) == [
        ("output_mismatch", 0),
        ("nonfinite", 200),
    ]
    spoilt = dataclasses.replace(
        output, gives="", targets=Values(nonfinite=1), loss_is_nonfinite=True
    )
    assert verdict(with_task(nan_from(2), fits=(spoilt,))) == [("bad_targets", 0)]


def test_nan_hides_what_follows_it_and_nothing_earlier():
    def dead_from(record):
        return verdict(nan_from(6).set("b", "output", slice(record, None), dead_fraction=1))

    assert dead_from(2) == [("dead_units", 200), ("nonfinite", 600)]
    assert dead_from(6) == [("nonfinite", 600)]


def test_an_earlier_spike_stays():
    def early(story):
        return story.spoil(201, 203, loss=6, norm=3)

    assert [rule for rule, _ in verdict(Run(), early(building_up()))] == ["spike", "diverged"]
    blown = early(Story()).spoil(701, 703, loss=1e9, norm=1e9)
    blown.spoil(704, 900, loss=np.nan, norm=np.nan)
    assert verdict(nan_from(8), blown) == [("spike", 201), ("nonfinite", 704)]
    churning = kernels(Run(), slice(6, None), update_ratio=0.5)
    assert verdict(churning, bad_batches()) == [("spike", 401), ("update_too_large", 600)]


def test_whatever_is_found_something_is_reported_and_only_a_symptom_is_not():
    run, rng = RunView(Run().history()), np.random.default_rng(0)
    for rules in itertools.combinations(RULES.values(), 3):
        troubles = [Trouble(r, Found("", "", rng.choice([0, 100, 500])), run) for r in rules]
        causes = causes_among(troubles)
        assert causes
        for hidden in set(troubles) - set(causes):
            assert any(
                hidden.shows in other.causes and other.found.step <= hidden.found.step
                for other in troubles
                if other is not hidden
            )


@pytest.mark.parametrize("lacking", ["", "activation_std", "grad_norm"])
def test_only_rules_that_answered_clear_are_ruled_out(lacking):
    output = OutputSummary("out", "mse", "values", loss=2, constant_loss=2)
    run = with_task(stuck(Run()), fits=(output,))
    for cells in run.cells.values():
        if lacking in cells:
            cells.clear()
    diagnosis = Diagnosis(run.history())
    [finding] = diagnosis.findings
    ruled_out = set(re.findall(r"\w+", finding.evidence.partition("was recorded: ")[2]))
    assert finding.rule == "not_learning"
    assert {diagnosis.answers[name] for name in ruled_out} == {CLEAR}
    assert ("dead_units" in ruled_out) == (lacking != "activation_std")
    assert ("vanishing_gradient" in ruled_out) == (lacking != "grad_norm")


def reasons(run):
    return {entry.rule: entry.evidence for entry in Diagnosis(run.history()).not_checked}


def test_a_rule_that_is_not_checked_gives_the_true_reason():
    without_spread, blown = Run(), nan_from(1)
    for cells in without_spread.cells.values():
        cells.pop("activation_spread", None)
    assert "varies across examples" in reasons(without_spread)["collapsed"]
    assert "attention_collapse" not in reasons(without_spread)

    for cells in blown.cells.values():
        if cells.pop("grad_norm", None) is not None:
            cells["grad_nonfinite"][1:] = 8
        cells.pop("activation_std", None)
    assert reasons(blown)["vanishing_gradient"].startswith("NaN or Inf")
    assert reasons(blown)["dead_units"] == "No activations were recorded."
    assert reasons(Run(records=1))["spike"] == "The model has not been trained."
    assert "attention logits" in reasons(Run(["attention/query", "out"]))["attention_collapse"]


def test_what_the_memory_budget_left_out_is_not_clear():
    of_updates = {"precision_loss", "update_too_large", "update_too_small"}
    run = Run().set("b", "kernel", grad_sketched=1)
    assert not (of_updates | {"dead_units", "saturated_units"}) & reasons(run).keys()
    run.set("b", "kernel", slice(3, None), update_ratio=math.nan)
    assert all(reasons(run)[rule].endswith("of updates for b (Dense).") for rule in of_updates)
    run.moments[-1] = replace(run.moments[-1], notes=(note := f"{LEFT_OUT}d.",))
    assert reasons(run)["dead_units"] == reasons(run)["saturated_units"] == note


@pytest.mark.parametrize("inference", [0.5, 5])
def test_a_gap_that_could_not_be_tried_in_training_mode_is_not_clear(inference):
    output = OutputSummary("out", "mse", "values", loss=0.5, constant_loss=2)
    run = with_task(Run(), fits=(replace(output, inference_loss=inference),))
    assert ("train_eval_gap" in reasons(run)) == (inference > 1)


@pytest.mark.parametrize(("examples", "share"), [(4, 1), (32, 0.95)])
def test_a_probe_too_small_to_show_dead_units_does_not_clear_them(examples, share):
    run = Run().set("", "", probe_size=examples)
    assert "dead_units" not in reasons(run)
    assert "too few examples" in reasons(run.set("b", "output", dead_fraction=share))["dead_units"]


@pytest.mark.parametrize(
    ("record", "loss_before", "expected"),
    [(2, 2, ["dead_units"]), (7, 2, ["dead_units", "not_learning"]), (7, 1, ["dead_units"])],
)
def test_a_late_warning_does_not_explain_a_model_that_never_learnt(record, loss_before, expected):
    output = OutputSummary("out", "mse", "values", loss=2, constant_loss=2)
    run = with_task(Run().set("", "", slice(1, None), **{"logs/loss": 2}), fits=(output,))
    run.set("", "", slice(3, 6), **{"logs/loss": loss_before})
    run.set("b", "output", slice(record, None), dead_fraction=0.95)
    assert [rule for rule, _ in verdict(run)] == expected


def test_the_cure_for_what_was_not_checked_suits_the_run():
    output = OutputSummary("out", "mse", "values", loss=1, constant_loss=2)
    run = Run()
    run.layers[1] = Layer("b", "BatchNormalization")
    with_task(run, fits=(output,), loop=Loop(True, eval_since=9, eval_steps=90, eval_layer="b"))
    for cells in run.cells.values():
        cells.pop("grad_norm", None)
    gaps = {entry.rule: entry for entry in Diagnosis(in_torch(run.history())).not_checked}
    assert "observe" not in gaps["no_gradient"].advice
    assert gaps["train_eval_gap"].evidence == "Training itself ran in inference mode."


def test_a_log_without_a_task_does_not_blame_the_program():
    run = Run()
    run.is_first_release = True
    for rule in ("bad_targets", "input_scale", "validation_shift", "not_learning"):
        assert reasons(run)[rule] == "The log holds no summary of the data or the loss."
