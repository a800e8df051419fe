"""A learning rate that is too high or too low, on runs made of plain numbers."""

from dataclasses import replace

import numpy as np
import pytest

from tb_layerstats.diagnosis import diagnose_history
from tb_layerstats.diagnosis.evidence import steps
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.pictures import task_parts
from tb_layerstats.task.summary import OutputSummary, Recipe, Task
from tests.core.tracing import Story
from tests.diagnosis.synthetic import Run
from tests.diagnosis.test_instability import attending, flat
from tests.diagnosis.test_leaps import bad_batches, building_up, nan_from
from tests.diagnosis.test_rules import LATE, NAMES, TRAINED, kernels, stuck

pytestmark = pytest.mark.filterwarnings("error")


def trained(run, optimizer, rate, story=None, **task):
    encoded = Task(**task).encoded()
    run.moments = [replace(each, optimizer=optimizer, task=encoded) for each in run.moments]
    if story:
        story.rate[:] = rate
        run.trace = story.trace()
    return run.set("", "", learning_rate=rate)


def rules(run):
    return [finding.rule for finding in diagnose_history(run.history())]


def swelling(run, factor):
    return kernels(run, weight_norm=2 * np.geomspace(1, factor, 10))


def level(first, last, count=900):
    story = Story(count, noise=0.01)
    story.loss = np.linspace(first, last, count) * story.rng.lognormal(0, 0.01, count)
    return story


def test_the_sizes_of_steps_by_hand():
    story = level(2, 1)
    adam, sgd = (RunView(trained(Run(), name, 0.25, story).history()) for name in ("AdamW", "SGD"))
    assert steps.reach(adam) == 0.25 * 8 and np.isnan(steps.reach(sgd))
    weights = np.sqrt(sum(5 * (1 + depth / 4) ** 2 for depth in range(4)))
    expected = 0.25 * np.linalg.norm(story.norms, axis=1) / weights
    assert steps.plain_steps(sgd) == pytest.approx(expected, rel=1e-5)
    assert np.isnan(steps.plain_steps(adam)).all()
    run = Run()
    for name in NAMES:
        run.set(name, "kernel", TRAINED, grad_mean_norm=3, grad_std_norm=1)
        run.set(name, "bias", TRAINED, grad_mean_norm=4, grad_std_norm=1)
    assert steps.agreement(RunView(run.history())) == pytest.approx([np.sqrt(25 / 2 * 32)] * 9)


@pytest.mark.parametrize(
    ("optimizer", "rate", "expected"),
    [("AdamW", 0.1, "update_too_large"), ("AdamW", 0.01, ""), ("Adagrad", 0.1, "")],
)
def test_a_transformer_that_collapses_at_a_high_rate(optimizer, rate, expected):
    sharp, constant = attending(stuck(Run())), attending(flat(stuck(Run())), logit=5)
    assert rules(trained(sharp, optimizer, rate)) == [expected or "attention_collapse"]
    assert rules(trained(constant, optimizer, rate)) == [expected or "collapsed"]
    assert rules(trained(attending(Run(), logit=5), optimizer, rate)) == []


@pytest.mark.parametrize(("factor", "expected"), [(3, "update_too_large"), (1.1, "dead_units")])
def test_without_attention_the_weights_must_have_grown(factor, expected):
    dying = swelling(Run(), factor).set("b", "output", LATE, dead_fraction=1)
    assert rules(trained(dying, "Adam", 0.3)) == [expected]


def test_units_that_were_dead_from_the_start_are_not_put_down_to_the_rate():
    dead = swelling(Run(), 3).set("b", "output", dead_fraction=1)
    assert rules(trained(dead, "Adam", 0.3)) == ["dead_units"]


def test_a_loss_that_relapses_while_the_weights_swell():
    def run(factor, last):
        story = level(1, last)
        story.loss[:40] = np.linspace(3, 1, 40)
        return trained(swelling(Run(), factor), "Adam", 0.3, story)

    [found] = (f for f in diagnose_history(run(5, 1.8).history()) if f.rule == "update_too_large")
    [chart] = task_parts(run(5, 1.8).history())[found.picture].charts
    assert chart.rows[0].value == pytest.approx(0.3 * 8) and "unit by 2.4," in found.evidence
    assert "update_too_large" not in rules(run(2, 1.8)) + rules(run(5, 0.5))


@pytest.mark.parametrize("growth", [np.geomspace(1, 5, 10), np.r_[1, [20] * 9]])
@pytest.mark.parametrize(("loss", "is_harmed"), [(0.92, False), (1.0, True)])
def test_weights_may_grow_while_noisy_targets_keep_the_loss_high(growth, loss, is_harmed):
    fit = OutputSummary("", "MSELoss", "values", loss=loss, constant_loss=1.0)
    run = kernels(Run(), weight_norm=2 * growth).set("", "", **{"logs/loss": loss})
    run = trained(run, "Adam", 0.3, level(loss, loss), fits=(fit,))
    assert ("update_too_large" in rules(run)) is is_harmed


def test_a_leap_is_put_down_to_a_high_rate_only_if_it_built_up():
    def run(story):
        return trained(swelling(Run(), 5), "Adam", 0.3, story)

    assert rules(run(building_up().spoil(420, 900, loss=0.4))) == ["update_too_large"]
    assert rules(run(bad_batches())) == ["spike"]


def test_steps_of_sgd_that_run_away():
    def run(rate, **task):
        story = level(2, 2).spoil(8, 900, loss=np.nan, norm=np.nan)
        story.norms[:7] *= np.geomspace(1, 1e3, 7)[:, None]
        return trained(nan_from(1), "SGD", rate, story, **task)

    [found] = diagnose_history(run(0.5).history())
    assert (found.rule, found.severity) == ("update_too_large", "error")
    assert "NaN or Inf at step 8" in found.evidence
    [sizes] = task_parts(run(0.5).history())[found.picture].charts[0].lines
    assert f"step 1 moved the weights by {sizes.values[0]:.2g} of" in found.evidence
    assert rules(run(1e-3)) == rules(run(0.5, recipe=Recipe(clips=True))) == ["nonfinite"]


def slow(last=1.9, snr=1.0, ratio=3e-4, fades=1.0, shrinks=1.0):
    run, story = kernels(swelling(Run(), shrinks), TRAINED, update_ratio=ratio), level(2, last)
    story.norms *= np.geomspace(1, fades, 900)[:, None]
    for name in NAMES:
        for tensor in "kernel", "bias":
            run.set(name, tensor, TRAINED, grad_mean_norm=np.linspace(1, snr, 9), grad_std_norm=1)
    return trained(run, "AdamW", 2e-5, story)


def test_batches_that_still_agree_while_little_is_learnt():
    [found] = diagnose_history(slow().history())
    assert found.rule == "update_too_small" and "5.7 times that of noise" in found.evidence
    assert found.advice == "Raise the learning rate (now 2e-5) tenfold or more."


@pytest.mark.parametrize(
    "change", [{"snr": 0.2}, {"last": 1.0}, {"fades": 0.1}, {"ratio": 5e-3}, {"shrinks": 0.8}]
)
def test_what_is_not_too_slow(change):
    assert rules(slow(**change)) == []


def test_a_warm_up_that_is_under_way_is_not_too_slow():
    assert rules(slow().set("", "", learning_rate=np.linspace(0, 1e-4, 10))) == []


def unlearnt(run):
    output = OutputSummary("out", "mse", "values", loss=2.0, constant_loss=2.0)
    return trained(run, "AdamW", 1e-6, level(2, 2), fits=(output,))


@pytest.mark.parametrize(
    ("ratio", "expected"), [(5e-6, "update_too_small"), (1e-4, "not_learning")]
)
def test_weights_that_cannot_have_moved(ratio, expected):
    run = kernels(swelling(Run(), 1), TRAINED, update_ratio=ratio).set(
        "out", "kernel", TRAINED, update_ratio=1e-3
    )
    assert rules(unlearnt(run.set("", "", window=np.nan))) == [expected]


def test_a_decay_that_wins_at_once():
    run = kernels(Run(), weight_norm=np.r_[4, np.ones(9)])
    [found] = diagnose_history(unlearnt(run).history())
    assert found.rule == "collapsed" and "weight decay" in found.advice
    assert rules(unlearnt(swelling(Run(), 0.2))) == ["not_learning"]


@pytest.mark.parametrize(("first", "expected"), [(2.05, []), (1.98, ["not_learning"])])
def test_a_short_run_may_be_on_its_first_plateau(first, expected):
    output = OutputSummary("out", "mse", "values", loss=2.0, constant_loss=2.0)
    run = trained(Run(every=15), "SGD", 0.01, level(first, 2, 135), fits=(output,))
    assert rules(run) == expected
