"""The pictures of the task, which of them a finding rests on, and the checklist."""

import dataclasses
import math
import typing
from pathlib import Path

import numpy as np
import pytest

from tb_layerstats.diagnosis import Diagnosis
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.checklist import checklist
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures import task_parts
from tb_layerstats.storage.damage import Damage, Flaw
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import load_runs
from tb_layerstats.storage.trace import NO_NORMS, Block, Trace
from tb_layerstats.task.outcomes import MOVED, STILL, Experiments, Outcome, unknown
from tb_layerstats.task.resume import Losses, Rates, Resume
from tb_layerstats.task.summary import (
    Batches,
    DataAudit,
    Loop,
    OutputSummary,
    ScaledChange,
    Stream,
    Task,
    Values,
)
from tb_layerstats.task.targets.summary import Baseline, Column, Shifts, TargetSummary
from tests.diagnosis.shown import assert_its_picture_has_data
from tests.diagnosis.synthetic import Run, in_torch
from tests.plugin.logs import make_rows

PARTS = typing.get_args(TaskPart)
UNIT = Values(-3, 3, 0.0, 1)
FIT = OutputSummary("out", "mse", "values", outputs=UNIT, targets=UNIT, loss=0.5, constant_loss=1)
STREAM = Stream(1024, True, UNIT, classes={"0": 0.5, "1": 0.5}, distinct=1024)


def history_of(run=None, rows=None, fits=(FIT,), **parts):
    run = run or Run()
    task = Task(fits=fits, **parts).encoded()
    run.moments = [dataclasses.replace(moment, task=task) for moment in run.moments]
    run.trace = None if rows is None else Trace([Block(1, rows, NO_NORMS)])
    return in_torch(run.history())


def values(chart):
    return {row.label: row.value for row in chart.rows}


def test_every_rule_has_decided_on_its_picture():
    pictures = {name: rule.picture for name, rule in (RULES | HINTS).items()}
    assert [name for name, picture in pictures.items() if not picture] == ["target_has_gradient"]
    # On two parts, only answers of `validation_shift` and `update_too_large` rest.
    assert {*pictures.values(), "classes", "updates"} == {*PARTS, "", "layer", "curves", "steps"}
    assert tuple(task_parts(history_of())) == PARTS


SEEN = {"calls": 8, "batches": 8, "compared": 8, "is_complete": True, "rows": 256}
BROADCAST = dataclasses.replace(FIT, broadcasts=True)
ALIKE_RANKS = Batches(64, 32, ranks=2, compared=64, alike_ranks=1, is_data_parallel=True)
ANSWERS = [
    ("bad_targets", "positions", {"targets": TargetSummary(**SEEN, empty_rows=256)}),
    ("bad_targets", "positions", {"targets": TargetSummary(**SEEN, hidden_class=99)}),
    ("bad_targets", "targets", {"fits": (dataclasses.replace(FIT, goes_negative=True),)}),
    (
        "bad_targets",
        "steps",
        {"targets": TargetSummary(**SEEN, empty_step=7), "rows": make_rows(900, nan=7)},
    ),
    ("label_leak", "alignment", {"targets": TargetSummary(**SEEN, column=Column(64, 3))}),
    (
        "label_leak",
        "alignment",
        {"targets": TargetSummary(**SEEN, shifts=Shifts(same="tokens", is_declared=True))},
    ),
    (
        "validation_shift",
        "classes",
        {"training": STREAM, "validation": dataclasses.replace(STREAM, classes={"2": 1})},
    ),
    (
        "validation_shift",
        "validation",
        {"training": STREAM, "validation": Stream(256, inputs=Values(0.0, 255, 70, 80))},
    ),
    ("shape_mismatch", "shapes", {"fits": (dataclasses.replace(BROADCAST, output_shape=(1,)),)}),
    ("shape_mismatch", "", {"fits": (BROADCAST,)}),
    ("data_order", "order", {"training": dataclasses.replace(STREAM, repeats=0.9)}),
    ("data_order", "", {"training": Stream(1024, is_sorted=True)}),
    ("not_optimized", "loop", {"loop": Loop(True, idle_backwards=9)}),
    ("not_optimized", "loop", {"loop": Loop(True, unregistered=("hidden",))}),
    ("not_optimized", "", {"loop": Loop(True, never_trained=True)}),
    (
        "update_too_small",
        "loop",
        {"loop": Loop(True, scaled_change=ScaledChange("a", 1e3, 4e3, 1))},
    ),
    ("ranks_differ", "ranks", {"loop": Loop(True, ranks=2, ranks_apart=0.2)}),
    ("repeated_data", "batches", {"data": DataAudit(True, Batches(64, 32, times_in_a_row=4))}),
    ("repeated_data", "batches", {"data": DataAudit(True, ALIKE_RANKS)}),
    ("nonfinite", "steps", {"rows": make_rows(900, nan=500)}),
]


@pytest.mark.parametrize("rule, picture, parts", ANSWERS)
def test_each_kind_of_answer_has_its_own_picture(rule, picture, parts):
    history = history_of(**parts)
    [finding] = [each for each in Diagnosis(history).findings if each.rule == rule]
    assert finding.picture == picture
    if picture:
        assert_its_picture_has_data(history, finding)


def test_the_outputs_stand_against_what_each_loss_takes():
    scores = OutputSummary(
        "b", "ce", "softmax_logits", "softmax", False, (3,), (), Values(0.0, 1, 0.3)
    )
    first, second = task_parts(history_of(fits=(FIT, scores)))["outputs"].charts
    assert (first.caption, second.caption) == ("out (Module) → mse", "b (Module) → ce")
    assert [(row.label, row.low, row.high) for row in second.rows] == [
        ("The loss takes", -math.inf, math.inf),
        ("Its softmax can give", 0, 1),
        ("Outputs", 0, 1),
    ]
    assert values(first)["Targets"] == 0


def test_the_loss_is_smoothed_and_its_baseline_is_in_its_units():
    rows = make_rows(900)
    rows["loss"] *= 32
    mean = float(rows["loss"][:8].mean()) / 32
    labels = TargetSummary(baseline=Baseline(3, 0.01, mean, 0.001, (1, 8), (32,)))
    [chart] = task_parts(history_of(rows=rows, fits=(), targets=labels))["loss"].charts
    assert [level.value for level in chart.levels] == [3 * 32]
    assert chart.lines[0].steps == list(range(9, 901, 9))
    np.testing.assert_allclose(chart.lines[0].values, rows["loss"].reshape(100, 9).mean(1), 1e-5)

    # Training's sum cannot be set against the baseline of a mean, so the output has its own chart.
    logged, own = task_parts(history_of(rows=rows))["loss"].charts
    assert not logged.levels
    assert [set(line.values) for line in own.lines] == [{0.5}, {1}]


def test_a_leak_is_placed_among_the_layers_in_the_order_in_which_they_return():
    run = Run(["embed", "block", "block/attention", "block/mlp", "out"])
    leak = Experiments(Outcome(MOVED, 0, 0.33, 1e-4, "block/attention"))
    sizes, layers = task_parts(history_of(run, experiments=leak))["future"].charts
    assert list(values(sizes).values()) == [0.33, 1e-4]
    assert [(row.label.split()[0], row.value, row.tone) for row in layers.rows] == [
        ("embed", 1, "measured"),
        ("block/attention", 2, "fault"),
        ("block/mlp", 3, "reference"),
        ("block", 4, "reference"),
        ("out", 5, "reference"),
    ]


def test_what_could_not_be_told_is_not_drawn_as_fine():
    tried = Experiments(unknown("It may be chance."), Outcome(STILL, 100, 0.0, 1e-4))
    parts = task_parts(history_of(experiments=tried, training=STREAM))
    assert (parts["future"].charts, parts["future"].notes) == ([], ["It may be chance."])
    assert values(parts["mixing"].charts[0])["The outputs moved"] == 0
    assert not parts["loop"].charts and not parts["overlap"].charts
    assert values(parts["classes"].charts[0]) == {"0, training": 0.5, "1, training": 0.5}

    young = task_parts(history_of(Run(records=2, every=5), loop=Loop(True)))["loop"].charts[0]
    assert [row.text for row in young.rows] == ["not checked", "not checked", "0"]


def test_a_resume_shows_both_of_its_sides():
    resume = Resume(True, 400, weights_back=1, rates=Rates(1e-4, 1e-3), losses=Losses(2, 0.5, 1.9))
    run = Run()
    run.moments = [
        dataclasses.replace(m, optimizer_steps=m.step - 400 * (m.step > 400)) for m in run.moments
    ]
    charts = task_parts(history_of(run, resume=resume))["resume"].charts
    expected = [[2, 0.5, 1.9], [1e-4, 1e-3], [1], [400, 100, 100]]
    assert [[*values(chart).values()] for chart in charts] == expected


@pytest.mark.parametrize("fixture", ["format-1", "trace-1", "logs-1"])
def test_a_released_log_says_what_it_lacks(fixture):
    [history] = load_runs(Path(__file__).parents[1] / "fixtures" / fixture)
    parts = task_parts(history)
    assert all(part.charts or part.notes[0] for part in parts.values())
    if not history.tasks():
        assert {name for name, part in parts.items() if part.charts} <= {"loss"}
        assert "holds no summary of the data" in parts["inputs"].notes[0]


def test_a_hint_that_gives_way_to_a_graver_finding_is_not_clear():
    scores = OutputSummary("out", "ce", "softmax_logits", "softmax", output_shape=(3,))
    states = {c.rule: c.state for c in checklist(Diagnosis(history_of(fits=(scores,))))}
    assert (states["output_mismatch"], states["odd_output"]) == ("found", "not checked")


def test_a_damaged_log_clears_nothing_and_denies_nothing():
    records = history_of(resume=Resume(True)).records
    assert task_parts(History("", records))["resume"].notes == ["Training was not resumed."]
    damaged = History("", records, damage=[Damage(Flaw.DAMAGED, "")])
    assert {check.state for check in checklist(Diagnosis(damaged))} == {"not checked"}
    notes = [part.notes for part in task_parts(damaged).values()]
    assert all("The log is damaged" in each[-1] and "not resumed" not in each[0] for each in notes)


def test_a_run_without_records_has_no_pictures_and_no_checks():
    assert (task_parts(History("", [])), checklist(Diagnosis(History("", [])))) == ({}, [])


def test_the_checklist_has_every_rule_and_an_explained_trouble_is_not_clear():
    run = Run().set("b", "output", dead_fraction=1).set("a", "kernel", update_ratio=1e-6)
    stale = Loop(True, stale_updates=4)
    checks = {c.rule: c for c in checklist(Diagnosis(history_of(run, loop=stale)))}
    assert list(checks) == [*RULES, *HINTS]
    assert checks["stale_gradients"].state == "found"
    dead, slow, spike = checks["dead_units"], checks["slow_layer"], checks["spike"]
    assert (dead.state, dead.reason) == ("explained", "Explained by “Gradients never cleared”.")
    assert [(finding.layer, finding.picture) for finding in dead.findings] == [("b", "layer")]
    assert (slow.state, slow.is_hint) == ("found", True)
    assert spike.state == "not checked" and spike.reason.startswith("The run has no trace.")
    assert checks["symmetric_init"].state == "clear"
