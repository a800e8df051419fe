"""Collapse and lost precision at their edges, on runs made of plain numbers."""

import numpy as np
import pytest

from tb_layerstats.diagnosis import diagnose_history
from tb_layerstats.storage.record import Layer
from tests.diagnosis.synthetic import Run
from tests.diagnosis.test_rules import LATE, NAMES, TRAINED, found, kernels, stuck, untrained

pytestmark = pytest.mark.filterwarnings("error")
ALWAYS = slice(None)


def flat(run, during=LATE, names=NAMES[1:], spread=1e-8):
    for name in names:
        run.set(name, "output", during, activation_spread=spread)
    return run


def attending(run, during=LATE, logit=5e3, entropy=0.05, at_first=3):
    run.set("a", "output", attention_max_logit=at_first, attention_entropy=3)
    return run.set("a", "output", during, attention_max_logit=logit, attention_entropy=entropy)


def faint(run, during=TRAINED):
    run.set("a", "kernel", during, grad_norm=1e-6)
    return run.set("b", "kernel", during, grad_norm=1e-4)


def with_loss(run, last):
    return run.set("", "", TRAINED, **{"logs/loss": np.linspace(1, last, len(run.moments) - 1)})


def severities(run):
    return [finding.severity for finding in diagnose_history(run.history())]


@pytest.mark.parametrize("spread", [0, 1e-8, 5e-4])
def test_a_collapse_is_blamed_on_the_layer_where_it_begins(spread):
    assert found(flat(stuck(Run()), spread=spread)) == [("collapsed", "b", 400)]


def test_a_constant_branch_is_not_where_a_collapse_begins():
    assert found(flat(stuck(Run()), names=["a", "c", "out"])) == [("collapsed", "c", 400)]


def test_a_model_that_ignores_its_input_from_the_start():
    for run in (stuck(Run()), untrained()):
        assert found(flat(run, ALWAYS)) == [("collapsed", "b", 0)]
    [finding] = diagnose_history(flat(stuck(Run()), ALWAYS, NAMES).history())
    assert "examples differ" in finding.advice


def test_what_is_no_collapse():
    assert found(flat(stuck(Run()), names=["out"])) == []
    assert found(flat(stuck(Run()), slice(2, 7))) == []
    assert found(flat(stuck(Run()), ALWAYS, spread=1e-4)) == []
    assert found(flat(with_loss(Run(), 0.01))) == found(flat(Run(), ALWAYS)) == []
    assert found(flat(untrained(), ALWAYS).set("b", "kernel", weight_norm=0)) == []


def test_a_model_that_stirs_again_has_recovered_only_if_its_loss_falls():
    def stirring(loss):
        run = flat(with_loss(Run(), loss), slice(2, None), spread=0.01)
        for name in NAMES[1:]:
            run.set(name, "output", slice(2, 7), activation_spread=1e-8)
        return run

    assert found(stirring(1)) == [("collapsed", "b", 200)]
    assert found(stirring(0.5)) == []


def test_a_large_logit_need_not_last_while_the_loss_stands():
    assert found(attending(stuck(Run()), slice(9, None))) == [("attention_collapse", "a", 900)]
    assert found(attending(with_loss(Run(), 0.5), slice(9, None))) == []


def test_with_batch_normalization_the_gradients_must_show_it_too():
    run = flat(stuck(Run()))
    run.layers[1] = Layer("b", "BatchNormalization")
    assert found(run) == []
    assert found(faint(run, LATE)) == [("collapsed", "b", 400)]


def test_a_collapse_and_its_symptoms_are_one_finding():
    assert found(faint(flat(stuck(Run())))) == [("collapsed", "b", 400)]
    assert found(faint(flat(stuck(Run()), ALWAYS))) == [("vanishing_gradient", "a", 100)]
    dying = flat(stuck(Run())).set("b", "output", slice(3, None), dead_fraction=1)
    assert found(dying) == [("dead_units", "b", 300)]
    assert found(attending(dying, logit=20, entropy=2)) == [("collapsed", "b", 400)]
    assert found(attending(dying)) == [("attention_collapse", "a", 400)]
    assert severities(dying) == ["error"]
    assert found(kernels(dying, slice(5, None), update_ratio=0.5)) == [
        ("attention_collapse", "a", 400),
        ("update_too_large", "a", 500),
    ]
    assert found(kernels(dying, LATE, update_ratio=0.5)) == [("update_too_large", "a", 400)]


@pytest.mark.parametrize(
    ("logit", "entropy", "loss", "expected"),
    [
        (2e4, 0.5, 0.1, ["error"]),
        (2e3, 0.5, 0.5, ["warning"]),
        (200, 0.05, 0.9, ["warning"]),
        (2e3, 0.05, 0.1, []),
        (2e3, 2.0, 1, []),
        (200, 0.05, 0.5, []),
        (200, 0.5, 1, []),
        (50, 0.0, 1, []),
    ],
)
def test_attention_collapses_by_its_logits_its_entropy_and_the_loss(logit, entropy, loss, expected):
    assert severities(attending(with_loss(Run(), loss), LATE, logit, entropy)) == expected


def test_huge_logits_from_the_start_are_a_fault_only_in_a_fresh_model():
    run = attending(stuck(Run()), ALWAYS)
    assert found(run) == [("attention_collapse", "a", 0)]
    for name in NAMES:
        run.set(name, "bias", weight_std=0.1)
    assert found(run) == []


@pytest.mark.parametrize("statistic", ["lost_update_fraction", "epsilon_fraction"])
def test_precision_is_lost_in_most_kernels_throughout_while_the_loss_stays(statistic):
    def run(loss=1, during=TRAINED, names=NAMES):
        healthy = kernels(with_loss(Run(), loss), TRAINED, **{statistic: 0.1})
        return kernels(healthy, during, names, **{statistic: 0.95})

    assert found(run()) == [("precision_loss", "a", 100)]
    slow = kernels(kernels(run(), weight_norm=2), TRAINED, update_ratio=1e-7)
    assert found(slow) == [("precision_loss", "a", 100)]
    assert found(faint(run())) == [("vanishing_gradient", "a", 100)]
    assert found(run(loss=0.3)) == found(run(during=LATE)) == found(run(names=["a"])) == []


def test_lost_updates_are_no_fault_in_a_warm_up_or_in_a_few_narrow_kernels():
    run = kernels(stuck(Run()), TRAINED, lost_update_fraction=1, epsilon_fraction=0)
    assert severities(run) == ["error"]
    assert found(run.set("", "", learning_rate=np.linspace(0, 1e-5, 10))) == []
    assert found(kernels(stuck(Run()), TRAINED, ["a"], lost_update_fraction=1)) == []


def test_in_a_run_of_the_first_release_these_names_are_the_users():
    run = kernels(attending(flat(stuck(Run()))), TRAINED, lost_update_fraction=1)
    assert found(run)
    run.is_first_release = True
    assert found(run) == []
