"""The rules that read the trace. benchmarks/leaps.py tries them on real training."""

from dataclasses import replace

import numpy as np
import pytest

from tb_layerstats.diagnosis import Diagnosis, diagnose_history
from tb_layerstats.diagnosis.marks import marks_of
from tb_layerstats.storage.history import History
from tb_layerstats.task.summary import (
    BadInputs,
    DataAudit,
    OutputSummary,
    Recipe,
    Stream,
    Task,
    Values,
)
from tests.core.tracing import Story
from tests.diagnosis.synthetic import Run
from tests.diagnosis.test_rules import TRAINED, kernels


def findings(story, run=None, **options):
    records = (run or Run()).records()
    return diagnose_history(History("run", records, trace=story.trace(**options)))


def bad_batches(story=None):
    return (story or Story()).spoil(401, 403, loss=6, norm=3).spoil(401, 403, norm=5, layer=1)


def building_up():
    story = Story()
    for i in range(12):
        story.spoil(395 + i, norm=1.8 ** (i + 1), layer=2).spoil(397 + i, loss=0.4 + 0.02 * 1.8**i)
    return story.spoil(409, 900, loss=2.3 * story.rng.lognormal(0, 0.02, 492))


def rate_jump():
    story = Story().spoil(402, 420, loss=5, norm=8)
    story.rate[400:] = 0.1
    return story


@pytest.mark.parametrize("seed", range(5))
def test_bad_batches_give_their_step_place_and_layer(seed):
    [found] = findings(bad_batches(Story(seed=seed)))
    assert (found.rule, found.step, found.layer, found.severity) == ("spike", 401, "b", "warning")
    assert "batch 151 of epoch 2" in found.evidence and "bad batch" in found.evidence
    assert "came back after 3 steps" in found.evidence
    assert found.advice.startswith("Look at the examples in batch 151 of epoch 2")


def test_a_step_that_is_high_by_chance_is_not_where_it_began():
    [found] = findings(bad_batches(Story().spoil(400, loss=0.65)))
    assert found.step == 401 and "bad batch" in found.evidence


def test_nan_in_the_inputs_explains_a_leap_that_is_dated_just_before_it():
    story = Story().spoil(400, loss=1.5).spoil(401, 900, loss=2.3, norm=np.nan).spoil(420, loss=2.5)
    run, task = Run(), Task(data=DataAudit(True, bad_inputs=BadInputs(401))).encoded()
    run.moments = [replace(moment, task=task) for moment in run.moments]
    assert [(found.rule, found.step) for found in findings(story, run)] == [("nonfinite", 401)]


@pytest.mark.parametrize(("swings", "rules"), [(True, []), (False, ["spike"])])
def test_a_policy_gradients_loss_swings_wider_as_its_episodes_grow(swings, rules):
    story = Story()
    wide = np.resize([9, 14, 11, 16, -5, 12, -7, 20] if swings else [9, 14, 11, 20], 40)
    story.spoil(1, 900, loss=story.rng.normal(0, 0.3, 900) + 8 * 0.95 ** np.arange(900))
    assert [found.rule for found in findings(story.spoil(401, 440, loss=wide))] == rules


def test_a_loss_that_ends_in_nan_is_not_said_to_end_at_a_number():
    trace = building_up().spoil(420, 900, loss=np.nan, norm=np.nan).trace()
    found = Diagnosis(History("run", Run().records(), trace=trace)).answers["diverged"]
    assert found.evidence.endswith("later it is at NaN or Inf.")


def test_unstable_weights_name_the_layer_that_rose_first():
    [found] = findings(building_up())
    assert (found.rule, found.layer, found.severity) == ("diverged", "c", "error")
    assert 397 <= found.step <= 402
    assert "unstable weights" in found.evidence and "has not come back" in found.evidence
    assert found.advice.startswith("Lower the learning rate (now 0.001) to")


def test_a_jump_of_the_rate_is_named():
    [found] = findings(rate_jump())
    assert (found.rule, found.step) == ("spike", 402)
    assert "jumped from 0.001 to 0.1" in found.evidence and "schedule" in found.advice


def test_a_leap_at_the_very_end_is_not_called_divergence():
    [found] = findings(Story().spoil(890, 900, loss=9))
    assert found.rule == "spike" and "when the run ended" in found.evidence


def test_a_gradient_can_leap_alone():
    [found] = findings(Story().spoil(300, norm=500, layer=0))
    assert (found.rule, found.step, found.layer) == ("spike", 300, "a")
    assert "gradient's norm leapt" in found.evidence


def test_divergence_stands_for_its_symptoms_and_yields_to_its_cause():
    dead = Run().set("b", "output", slice(5, None), dead_fraction=1)
    assert [f.rule for f in findings(building_up(), dead)] == ["diverged"]
    churning = kernels(Run(), TRAINED, update_ratio=0.5)
    assert [f.rule for f in findings(building_up(), churning)] == ["update_too_large"]
    assert [f.rule for f in findings(bad_batches(), churning)] == ["update_too_large", "spike"]


def test_one_batch_of_every_epoch_is_no_rare_example():
    story = heavy_tail()
    for step in (180, 430, 680):
        story.spoil(step, loss=12)
    assert [f.rule for f in findings(story)] == ["spike"]
    assert findings(story, epoch_length=333) == []


def language_model(seed=0):
    """Its loss is quiet, and garbage takes it to less than twice where it began."""
    story = Story(seed=seed, noise=0.04)
    story.loss += 2 * story.rng.lognormal(0, 0.04, 900)
    return story


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("steps", [[371], [150, 300, 450], [371, 390, 520, 610, 777, 830]])
def test_every_batch_of_garbage_is_marked_and_explained(steps, seed):
    story = language_model(seed)
    for step in steps:
        story.spoil(step, step + 1, loss=7)
    [found] = findings(story)
    marks = marks_of(History("run", Run().records(), trace=story.trace()), [found])
    assert [(mark.kind, mark.step) for mark in marks] == [("spike", step) for step in steps]
    for mark in marks:
        assert "to 7" in mark.about and "bad batch" in mark.about
        assert f"step {mark.step}" in found.evidence
        assert f"batch {mark.step % 250} of epoch" in found.advice


def test_under_class_weights_an_outlier_may_be_a_rare_class():
    run, task = Run(), Task(recipe=Recipe(weighs_classes=True)).encoded()
    run.moments = [replace(each, task=task) for each in run.moments]
    assert findings(language_model().spoil(371, loss=7), run) == []
    assert [f.rule for f in findings(bad_batches(), run)] == ["spike"]


def test_leaps_of_different_causes_each_get_their_advice():
    [found] = findings(rate_jump().spoil(700, loss=9))
    assert "bad batch" in found.evidence and "jump of the learning rate" in found.evidence
    assert "batch 200 of epoch 3" in found.advice and "schedule" in found.advice


def heavy_tail():
    story = Story()
    story.loss += story.rng.pareto(2.5, 900).clip(max=8) / 3
    return story


def short_last_batches():
    return language_model().spoil(250, loss=5).spoil(750, loss=6)


def penalty_now_and_then():
    story = language_model()
    story.loss[99::100] += 3
    return story


def growing_returns():
    story = Story()
    story.loss = (
        70 * np.repeat([1, 1, 3, 2.5, 6, 5, 9, 14, 12], 100) * story.loss / story.loss.min()
    )
    story.loss /= 0.4 + 1.9 * np.exp(-np.arange(900) / 60)
    return story


def test_a_flat_loss_that_leaps_once_has_diverged():
    story = Story()
    story.loss = story.rng.lognormal(0, 0.05, 900) * np.repeat([2, 7], 450)
    assert [f.rule for f in findings(story)] == ["diverged"]


@pytest.mark.parametrize(("means", "expected"), [([1, 3, 6], "not checked"), ([1, 1, 6], "error")])
def test_a_leap_under_targets_that_shift_is_neither_judged_nor_marked(means, expected):
    run, first = Run(records=4, every=300), Stream(targets=Values(0.0, 2.0, 1.0, 0.5))
    for i, mean in enumerate([1, *means]):
        output = OutputSummary(expects="values", targets=Values(0.0, 9.0, float(mean), 0.5))
        run.moments[i] = replace(run.moments[i], task=Task(first, fits=(output,)).encoded())
    history = History("run", run.records(), trace=building_up().trace())
    [answer] = [each for each in diagnose_history(history, True) if each.rule == "diverged"]
    assert answer.severity == expected
    assert len(marks_of(history, [])) == (expected == "error")


def warm_restart():
    story = Story().spoil(402, 440, loss=1.6, norm=3)
    story.rate = np.tile(np.linspace(1e-2, 1e-5, 400), 3)[:900]
    return story


def unfreezing():
    story = Story().spoil(401, 430, loss=1.6).spoil(401, 900, norm=30, layer=0)
    story.norms[:400, 0] = -1
    return story


def adversaries():
    story = Story().spoil(401, 460, loss=5, norm=12)
    story.optimizers = 2
    return story


def skipped_steps():
    story = Story()
    story.norms[[0, 1, 2, 400, 401]] = -1
    story.loss[400] = np.inf
    return story


def near_zero():
    story = Story()
    story.loss, story.norms[200:] = story.loss * 1e-4 ** np.minimum(np.arange(900) / 200, 1), 1e-4
    return story.spoil(601, 640, loss=0.05, norm=2000)


def new_targets():
    story = Story()
    for step in range(201, 900, 200):
        story.spoil(step, step + 9, loss=2.5)
    return story


@pytest.mark.parametrize(
    "story",
    [
        *(warm_restart, unfreezing, adversaries, skipped_steps, near_zero, new_targets),
        *(heavy_tail, short_last_batches, penalty_now_and_then, growing_returns),
    ],
)
def test_what_is_no_alarm(story):
    assert findings(story()) == []


def nan_from(record):
    return kernels(Run(), slice(record, None), weight_nonfinite=1)


def test_the_first_nonfinite_step_is_exact():
    story = Story().spoil(437, 900, loss=np.nan, norm=np.nan)
    for run in (nan_from(5), Run(records=5)):  # The second was killed before it could measure.
        [found] = findings(story, run)
        assert (found.rule, found.step, found.severity) == ("nonfinite", 437, "error")
        assert "batch 187 of epoch 2" in found.evidence


def test_a_gradient_that_turns_nan_under_a_finite_loss_names_the_deepest_layer():
    story = Story().spoil(438, 900, loss=np.nan, norm=np.nan)
    [found] = findings(story.spoil(437, norm=np.nan, layer=slice(2)), nan_from(5))
    assert (found.step, found.layer) == (437, "b") and "still finite" in found.evidence


def test_a_bad_gradient_in_the_first_layer_alone_points_to_the_batch():
    def advice(layers):
        story = Story().spoil(437, 900, norm=np.nan, layer=slice(layers))
        [found] = findings(story, nan_from(5))
        return found.advice

    assert advice(1).startswith("Check batch 187 of epoch 2 for NaN and Inf.")
    assert advice(2).startswith("Look in this layer and its neighbours")


def test_a_norm_whose_square_overflows_is_not_yet_a_nonfinite_gradient():
    story = Story().spoil(435, loss=1e14, norm=1e15).spoil(436, loss=1e30, norm=np.inf)
    [found] = findings(story.spoil(437, 900, loss=np.inf, norm=np.nan), nan_from(5))
    assert found.step == 437 and "At step 435" in found.evidence
