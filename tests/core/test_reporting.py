"""What a run prints and hands to `on_finding`, and what it does about faults."""

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.core.reporter import Told
from tests.core import numpy_backend
from tests.core.numpy_backend import Model, Trainer, batch
from tests.support import Table, our_warnings, quiet

DATA = batch(0, 200)


def poison(model):
    model.weights["out", "kernel"][0, 0] = np.nan


def with_dead_units():
    model = Model()
    model.weights["hidden", "bias"] -= 100
    return model


def test_a_healthy_run_says_nothing_and_trains_as_it_would_unobserved(tmp_path, capsys):
    found, model, twin = [], Model(), Model()
    with quiet():
        Trainer().fit(model, tmp_path, [50] * 4, data=DATA, on_finding=found.append)
    for _ in range(200):
        twin.step()
    np.testing.assert_equal(model.weights, twin.weights)
    assert not found and not capsys.readouterr().out


def test_a_finding_is_told_once_and_while_training_goes_on(tmp_path, capsys):
    model, found = with_dead_units(), []

    def note(finding):
        found.append((finding.rule, finding.layer, model.updates < 400))

    Trainer().fit(model, tmp_path, [50] * 8, data=DATA, on_finding=note)
    assert found == [("dead_units", "hidden", True)]
    assert capsys.readouterr().out.count("dead_units") == 1
    assert [finding.rule for finding in ls.diagnose(tmp_path)] == ["dead_units"]


def test_a_new_handler_hears_of_what_was_printed_before(tmp_path, capsys):
    model, printed, found = with_dead_units(), set(), []
    for _ in range(2):
        options = {"data": DATA, "on_finding": found.append, "told": Told(printed)}
        Trainer().fit(model, tmp_path, [50] * 4, **options)
    assert [finding.rule for finding in found] == ["dead_units"] * 2
    assert capsys.readouterr().out.count("dead_units") == 1


def test_a_handler_that_raises_is_a_warning(tmp_path):
    with our_warnings() as said:
        Trainer().fit(with_dead_units(), tmp_path, [50] * 4, data=DATA, on_finding=lambda _: 1 / 0)
    assert len(said) == 1 and "on_finding" in said[0]
    assert Table(tmp_path).steps[-1] == 200


@pytest.mark.filterwarnings("ignore:invalid value")
def test_check_numerics_measures_the_first_bad_step(tmp_path):
    with our_warnings() as said:
        Trainer(after_step={12: poison}).fit(Model(), tmp_path, [20], check_numerics=True)
    assert len(said) == 1 and "step 13 has a non-finite gradient" in said[0]
    assert Table(tmp_path).steps == [0, 13, 20]


@pytest.mark.parametrize(
    ("owner", "method", "lost", "kept"),
    [
        (numpy_backend.Probe, "run", "activation_mean", "grad_norm"),
        (numpy_backend.Tap, "set_mode", "grad_norm", "activation_mean"),
        (numpy_backend.Tap, "learning_rates", "learning_rate", "grad_norm"),
    ],
)
def test_a_fault_in_one_part_warns_once_and_loses_only_that_part(
    tmp_path, monkeypatch, owner, method, lost, kept
):
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    with our_warnings() as said:
        Trainer().fit(Model(), tmp_path, [10] * 3, data=DATA)
    table = Table(tmp_path)
    assert len(said) == 1 and "ZeroDivisionError" in said[0]
    assert table.steps == [0, 10, 20, 30]
    assert table.tensors(kept) and not table.tensors(lost)
