import json

import numpy as np

from tb_layerstats.plugin import steps
from tb_layerstats.storage.history import History
from tb_layerstats.storage.trace import Block, Flag, LayerNorms, Trace
from tests.plugin.logs import make_record, make_rows


def test_a_million_steps_are_thinned_and_lose_no_extreme():
    rows = make_rows(1_000_000)
    odd = np.random.default_rng(1).permutation(np.arange(2000, 998_000, 3000))[:300].reshape(3, -1)
    rows["loss"][odd[0]], rows["grad_global_norm"][odd[1]], rows["loss"][odd[2]] = 9, 0.1, np.nan
    # An absent loss just before each NaN must not take its place.
    rows["loss"][odd[2] - 1], rows["flags"][odd[2] - 1] = np.nan, Flag.HAS_NORM
    history = History("a", [make_record(123_457, ["a"])], trace=Trace([Block(1, rows)]))

    answer = steps.trace(history, 0, 10**9)
    assert answer["count"] == 1_000_000 and len(json.dumps(answer)) < 1_000_000
    assert {1, 123_457, 1_000_000, *(odd.ravel() + 1)} <= set(answer["steps"])
    assert answer["nonfinite"]["loss"] == sorted(odd[2] + 1)
    sent = np.array(answer["values"]["loss"], np.float32)
    np.testing.assert_array_equal(sent, rows["loss"][np.array(answer["steps"]) - 1])
    assert steps.trace(history, 500_000, 501_999)["steps"] == list(range(500_000, 502_000))
    assert steps.trace(history, 9, 5)["steps"] == []


def test_a_range_inside_a_leap_learns_where_that_leap_began():
    kept = np.r_[52:140, 252:300, 400:410]
    norms = LayerNorms(kept, ("a",), np.ones((len(kept), 1), np.float32))
    rows = make_rows(500, spike=100)
    rows["loss"][290] = np.nan
    history = History("a", [make_record(0, ["a"])], trace=Trace([Block(1, rows, norms)]))
    onsets = [steps.layer_norms(history, first, 500)["onset"] for first in (0, 130, 200, 400, 450)]
    assert onsets == [100, 100, 291, None, None]
