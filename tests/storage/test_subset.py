import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tb_layerstats as ls
from tb_layerstats.storage.record import Moment
from tests.diagnosis.synthetic import Run, write_events, write_records
from tests.plugin.logs import write_run, write_spike
from tests.storage.samples import sample
from tests.support import ROOT, quiet


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    top = tmp_path_factory.mktemp("logs")
    Run(["block/a", "block/b", "out"], records=3).write(top / "one/train")
    Run(["x", "out"], records=2).write(top / "two/train")
    write_spike(write_run(top / "traced", ["a", "b"], [0]), ["a", "b"], 200, spike=101, nan=190)
    return top


@pytest.mark.parametrize(
    ("keywords", "query"),
    [
        ({"runs": "one/"}, "run == 'one/train'"),
        ({"runs": ("tw*", "one/train")}, "run != 'traced'"),
        ({"layers": "block"}, "layer in ['block/a', 'block/b']"),
        ({"layers": "block.a"}, "layer == 'block/a'"),
        ({"layers": ["*/bias", ""]}, "tensor in ['bias', '']"),
        ({"statistics": ["logs/*", "grad_snr"]}, "statistic in ['logs/loss', 'grad_snr']"),
        ({"layers": "x", "statistics": "info_ty"}, "layer == 'x' and statistic == 'info_ty'"),
        ({"trace": True, "statistics": "loss"}, "statistic == 'loss'"),
        ({"trace": True, "statistics": "grad_*"}, "statistic in ['grad_norm', 'grad_global_norm']"),
        ({"trace": True, "layers": "b"}, "layer == 'b'"),
        ({"trace": True, "layers": ""}, "layer == ''"),
    ],
)
def test_a_subset_is_those_rows_of_the_whole(logs, keywords, query):
    whole = pd.DataFrame(ls.read(logs, trace="trace" in keywords))
    expected = whole.query(query).reset_index(drop=True)
    assert 0 < len(expected) < len(whole)
    pd.testing.assert_frame_equal(pd.DataFrame(ls.read(logs, **keywords)), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"runs": 3}, TypeError, "runs= takes a glob pattern .* Received: runs=3"),
        ({"layers": ["a", None]}, TypeError, r"Received: layers=\['a', None\]"),
        ({"statistics": []}, ValueError, "Leave it out to get everything"),
        ({"runs": ["one", "on"]}, ValueError, "runs='on' matches nothing. Choose from 'one/train'"),
        ({"runs": "two", "layers": "block"}, ValueError, "Choose from '', 'x', 'out'"),
        ({"statistics": "loss"}, ValueError, "'logs/loss'"),
        ({"statistics": "logs/loss", "trace": True}, ValueError, "Choose from 'loss', "),
        ({"runs": "two", "layers": "x", "trace": True}, ValueError, "none to choose from"),
    ],
)
def test_a_wrong_pattern_is_an_error_with_its_cure(logs, keywords, error, message):
    with pytest.raises(error, match=message):
        ls.read(logs, **keywords)


def test_other_runs_are_not_opened(tmp_path):
    Run(records=2).write(tmp_path / "good")
    write_events(tmp_path / "damaged", [b"?"])
    write_events(tmp_path / "stock", [b""], tag="other")
    with quiet():
        assert set(ls.read(tmp_path, runs="good")["run"]) == {"good"}
    with pytest.raises(ValueError, match="no Layer Stats records in stock"):
        ls.read(tmp_path, runs="stock")


def test_a_record_without_what_is_asked_for_still_replaces_earlier_ones(tmp_path):
    records = list(Run(records=3).records())
    write_records(tmp_path, [*records, *list(Run(["x"], records=3).records())[2:]])
    assert set(ls.read(tmp_path, layers="a")["step"]) == {0, 100}


def test_the_first_release_is_read_in_part():
    whole = ls.read(ROOT / "tests/fixtures/format-1")
    part = ls.read(ROOT / "tests/fixtures/format-1", statistics="weight_norm")
    np.testing.assert_array_equal(
        part["value"], whole["value"][whole["statistic"] == "weight_norm"]
    )


def test_what_is_left_out_takes_no_memory(tmp_path):
    record = sample(layers=100)
    write_records(tmp_path, [replace(record, moment=Moment(step)) for step in range(100)])
    name = record.layout.layers[0].name
    ls.read(tmp_path, layers=name, statistics="weight_norm")
    tracemalloc.start()
    try:
        table = ls.read(tmp_path, layers=name, statistics="weight_norm")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(table["value"]) == 200
    assert peak < sum(path.stat().st_size for path in tmp_path.iterdir()) / 2
