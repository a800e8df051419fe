"""The core measures through its protocols alone: here, a network of plain NumPy arrays."""

import contextlib
import math
from types import SimpleNamespace

import numpy as np
import pytest

from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import Gradients
from tb_layerstats.faults import Faults
from tb_layerstats.selection import EVERYTHING
from tb_layerstats.stats import catalog
from tb_layerstats.stats.gradients import GradientSums
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Moment, Tensor

VALUES = {"a": np.array([3.0, 4.0]), "b": np.array([0.0, 0.0])}


def weight(key, name):
    tensor = Tensor("layer", name, "weight", (2,), trainable=True)
    methods = {"describe": lambda: tensor, "read": lambda _: VALUES[name], "origin": lambda _: ""}
    return SimpleNamespace(layer="layer", name=name, key=key, **methods)


def measured(gradient=(1.0, 2.0), **statistics):
    network = SimpleNamespace(
        framework="numpy",
        reducer=Reducer(),
        selection=EVERYTHING,
        weights=lambda: [weight(key, name) for key, name in enumerate(VALUES)],
        nodes=list,
        notes=list,
        sources=None,
        probe_roots=list,
        own_random_streams=contextlib.nullcontext,
    )
    last = np.array(gradient)
    sums = dict.fromkeys((0, 1), lambda: GradientSums(1, last, float(last @ last), last=last))
    instrument = Instrument(network, Options(statistics=statistics), Faults())
    return History("", [instrument.measure(Moment(1), Gradients(1, sums)).record()])


def test_weights_and_gradients_reach_the_record():
    history = measured()
    assert history.get("weight_norm", "layer", "a") == [5]
    assert history.get("grad_global_norm") == pytest.approx([math.sqrt(10)])
    assert np.isnan(measured((np.nan, np.nan)).get("grad_global_norm")).all()


def test_one_declaration_adds_a_statistic_and_reserves_its_name(monkeypatch):
    largest = catalog.Statistic("largest", "weight", "Largest", "", lambda w: w.moments.high)
    monkeypatch.setitem(catalog.STATISTICS, "largest", largest)
    monkeypatch.setattr(catalog, "_formulas", catalog._formulas.__wrapped__)
    assert measured().built_in("largest")[1:, 0].tolist() == [4, 0]
    with pytest.raises(ValueError, match="built-in name 'largest'"):
        measured(largest=lambda observed: -1)


@pytest.mark.parametrize("absent", [None, math.nan])
def test_a_users_statistic_keeps_one_meaning_where_it_has_no_value(absent):
    def top(observed):
        return absent if (observed.name, observed.kind) == ("a", "weight") else observed.value.max()

    history = measured(top=top)
    np.testing.assert_array_equal(history.values("top")[1:, 0], [np.nan, 0])
    assert history.values("top/gradient")[1:, 0].tolist() == [2, 2]


def test_a_statistic_of_gradients_alone_keeps_its_plain_name():
    history = measured(top=lambda o: o.value.max() if o.kind == "gradient" else None)
    assert history.values("top")[1:, 0].tolist() == [2, 2]
