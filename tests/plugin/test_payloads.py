"""What the routes answer, without a server."""

import base64
import dataclasses
import json

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.diagnosis import diagnose_history
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.plugin import payloads
from tb_layerstats.stats import catalog
from tests.diagnosis.synthetic import Run, in_torch


def as_sent(payload):
    return json.loads(json.dumps(payload, allow_nan=False))


def test_the_catalog_says_how_to_show_a_statistic_and_a_rule():
    sent = as_sent(payloads.catalogs())
    assert {s["name"]: s for s in sent["statistics"]}["dead_fraction"] == {
        "name": "dead_fraction",
        "on": "activation",
        "group": "Activations",
        "label": "Dead units",
        "about": "Units that are zero on every probe example.",
        "unit": "%",
        "scale": "linear",
        "fold": "max",
        "listed": True,
    }
    [rule] = (rule for rule in sent["rules"] if rule["name"] == "update_too_small")
    assert {"precision_loss", "dead_units"} < set(rule.pop("yields_to"))
    assert rule == {
        "name": "update_too_small",
        "title": "Updates too small",
        "needs": ["update_ratio"],
        "stage": "optimizer",
        "scope": "model",
        "picture": "layer",
        "explains": ["not_learning"],
    }


def test_a_run_states_its_framework_and_what_its_tensors_are():
    run = as_sent(payloads.describe(in_torch(Run(["a"]).history())))
    fields = [[t[f] for f in ("name", "purpose", "is_main", "is_kernel")] for t in run["tensors"]]
    assert run["framework"] == "torch"
    assert fields[1:3] == [["weight", "matrix", True, True], ["offset", "bias", False, False]]


@pytest.fixture
def later_release(monkeypatch):
    """Has a built-in of a name that was free when the run was recorded."""
    statistic = catalog.Statistic("sparsity", "weight", "Built-in sparsity", "", unit="%")
    monkeypatch.setitem(catalog.STATISTICS, "sparsity", statistic)


def test_a_users_statistic_stays_theirs_when_a_built_in_takes_its_name(later_release):
    run = Run(["a"], 2).set("a", "kernel", sparsity=7)
    run.moments = [dataclasses.replace(m, own_statistics=("sparsity",)) for m in run.moments]
    history = run.history()
    described = as_sent(payloads.describe(history))["descriptions"]
    assert [(s["name"], s["label"], s["group"], s["unit"]) for s in described] == [
        ("sparsity", "sparsity", "Your own", ""),
        ("logs/loss", "loss", "Training logs", ""),
    ]
    assert payloads.series(history, "sparsity")["series"][0]["values"] == [7, 7]
    assert np.isnan(history.built_in("sparsity")).all()
    assert ls.figures.curves(history, "sparsity").get_ylabel() == "sparsity"
    assert ls.figures.heatmap(history, "sparsity").figure.axes[1].get_ylabel() == "sparsity"


def test_the_curve_that_a_vanishing_gradient_cites_is_the_ratio_of_its_text():
    run = Run().set("a", "kernel", grad_norm=1e-7).set("b", "kernel", grad_norm=1e-6)
    history = run.set("", "", **{"logs/loss": 2}).history()
    (finding,) = diagnose_history(history)
    cited = as_sent(payloads.cited(history, finding))
    pulls = {
        layer: cells["grad_norm"][-1] * cells["weight_norm"][-1]
        for (layer, tensor), cells in run.cells.items()
        if tensor == "kernel"
    }
    shares = np.frombuffer(base64.b64decode(cited["series"][0]["values"]))
    assert shares[-1] == pytest.approx(pulls["a"] / max(pulls.values()), rel=1e-6)
    assert cited["threshold"] == 1e-4 and f"is {number(shares[-1])} of" in finding.evidence
