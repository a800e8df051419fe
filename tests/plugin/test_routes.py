"""The routes of a real TensorBoard, under each loader."""

import base64
import dataclasses
import zlib

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.plugin.routes import BUNDLE
from tb_layerstats.stats.catalog import STATISTICS
from tb_layerstats.storage import codec, record_pb2
from tb_layerstats.storage.metadata import RECORD_TAG
from tests.plugin.logs import Log, dense_names, make_record, make_rows, write_run, write_spike
from tests.plugin.server import LOADERS, eventually, tensorboard

NAMES = dense_names(3)
STEPS = list(range(0, 1500, 10))  # more than either loader keeps by default
ODD_NAME = "<img onerror=x>/=1+1 $x_1 層&a=b"


def sicken(tensor, statistics):
    if tensor.layer == "dense_1" and "dead_fraction" in statistics:
        statistics["dead_fraction"] = 1.0
    if (tensor.layer, tensor.name) == ("dense", "bias") and "grad_snr" in statistics:
        statistics |= {"window": 5, "extreme": 1e-300}
    if "logs/loss" in statistics:
        statistics["logs/odd"] = np.inf


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    write_spike(write_run(root / "long", NAMES, STEPS), NAMES, 1490, spike=701, nan=1400)
    write_run(root / "sick", NAMES, STEPS[:10], change=sicken, notes=("Too few examples.",))
    write_run(root / "層 =1+1", [ODD_NAME], [0, 10], histograms=True)
    Log(root / "stock").histogram(0, "weight", "dense", "kernel", [1.0, 2.0])

    restarted = write_run(root / "restarted", NAMES, [0, 10, 20, 30], histograms=True)
    restarted.histogram(15, "weight", "dense", "kernel", [5.0, 7.0])
    restarted.record(make_record(15, NAMES, seed=1))

    damaged = write_run(root / "damaged", NAMES, [0, 10])
    damaged.tensor(20, RECORD_TAG, codec.encode(make_record(20, NAMES))[:-9])
    newer = record_pb2.Envelope(version=99, record=b"?", checksum=zlib.crc32(b"?"))
    damaged.tensor(30, RECORD_TAG, newer.SerializeToString())
    damaged.tensor(35, RECORD_TAG, np.zeros(3))
    damaged.record(make_record(40, NAMES))
    return root


@pytest.fixture(scope="module", params=LOADERS)
def server(request, logdir):
    with tensorboard(logdir, LOADERS[request.param], "--path_prefix=/a/b") as server:
        ends = {"long": 1490, "sick": 90, "層 =1+1": 10, "restarted": 15, "damaged": 40}
        for run, step in ends.items():
            server.wait_for(run, step)
        eventually(lambda: server.get("run", run="long")["traced"])
        yield server


def test_runs_are_those_with_records_oldest_first(server):
    assert server.get("runs")[:5] == ["long", "sick", "層 =1+1", "restarted", "damaged"]


def test_the_catalog_has_every_statistic_and_rule(server):
    catalog = server.get("catalog")
    assert [statistic["name"] for statistic in catalog["statistics"]] == list(STATISTICS)
    assert [rule["name"] for rule in catalog["rules"]] == list(RULES)


def test_series_holds_every_record_and_equals_read(server, logdir):
    answer = server.get("series", run="long", statistic="grad_snr")
    assert answer["steps"] == STEPS
    assert answer["epochs"] == [step // 100 for step in STEPS]
    table = ls.read(logdir / "long")
    assert [(s["layer"], s["tensor"]) for s in answer["series"]] == [
        (layer, tensor) for layer in NAMES for tensor in ("kernel", "bias")
    ]
    for series in answer["series"]:
        rows = (table["layer"] == series["layer"]) & (table["tensor"] == series["tensor"])
        expected = table["value"][rows & (table["statistic"] == "grad_snr")]
        assert series["values"] == [None, *expected]


@pytest.mark.parametrize(("statistic", "width"), [("grad_norm", 4), ("extreme", 8)])
def test_base64_loses_nothing(server, statistic, width):
    plain = server.get("series", run="sick", statistic=statistic)["series"][0]
    packed = server.get("series", run="sick", statistic=statistic, encoding="base64")["series"]
    values = np.frombuffer(base64.b64decode(packed[0]["values"]), f"<f{width}")
    np.testing.assert_array_equal(values, np.array(plain["values"], float))
    assert (values[1:] > 0).all()


def test_an_infinite_value_is_null(server):
    (series,) = server.get("series", run="sick", statistic="logs/odd")["series"]
    assert series == {"layer": "", "tensor": "", "values": [None] * 10}
    assert server.get("run", run="sick")["nonfinite_logs"] == {"logs/odd": STEPS[1:10]}


def test_run_describes_layers_floors_and_notes(server):
    run = server.get("run", run="sick")
    assert run["layers"][0] == {
        "name": "dense",
        "kind": "Dense",
        "activation": "relu",
        "family": "",
        "key": "dense@0",
    }
    assert run["fractional_epochs"] == pytest.approx([step / 100 for step in STEPS[:10]])
    assert run["estimators"] == ["Adaptive(noise=0.1)"]
    assert (run["notes"], run["notices"]) == (["Too few examples."], [])
    floors = {(s["layer"], s["tensor"]): s["values"][:2] for s in run["noise_floor"]}
    assert floors == {("", ""): [None, pytest.approx(31**-0.5)], ("dense", "bias"): [None, 0.5]}


def test_diffusion_begins_where_the_snr_falls_under_twice_the_floor(server):
    snr = server.get("series", run="long", statistic="grad_snr")["series"][0]["values"]
    first = next(s for s, v in zip(STEPS[1:], snr[1:], strict=True) if v < 2 * 31**-0.5)
    change = server.get("run", run="long")["diffusion"][0]
    assert change == {"layer": "dense", "tensor": "kernel", "step": first}


def test_findings_are_those_of_diagnose(server, logdir):
    expected = [dataclasses.replace(f, run="sick") for f in ls.diagnose(logdir / "sick")]
    assert [f.rule for f in expected] == ["dead_units"]
    assert server.get("findings", run="sick") == [dataclasses.asdict(f) for f in expected]


def test_a_restart_replaces_later_records_and_histograms(server):
    assert server.get("series", run="restarted", statistic="weight_norm")["steps"] == [0, 10, 15]
    found = server.get("distributions", run="restarted", layer="dense")["distributions"]
    assert [(d["kind"], d["tensor"], d["steps"]) for d in found] == [
        ("weight", "kernel", [0, 10, 15]),
        ("gradient", "kernel", [10]),
        ("activation", "output", [0, 10]),
    ]
    assert (found[0]["values"][-1][0], found[0]["values"][-1][-1]) == (5, 7)


def test_unreadable_records_are_skipped_with_a_notice(server):
    run = server.get("run", run="damaged")
    assert run["steps"] == [0, 10, 40]
    assert "2 damaged records" in run["notices"][0]
    assert "newer format" in run["notices"][1]


def test_the_trace_equals_read_and_has_its_marks(server, logdir):
    run = server.get("run", run="long")
    assert run["traced"] == [1, 1490]
    assert [(m["kind"], m["step"]) for m in run["marks"]] == [("spike", 701), ("nonfinite", 1400)]
    answer = server.get("trace", run="long", first=1398, last=1401)
    assert answer["steps"] == [1398, 1399, 1400, 1401]
    assert (answer["epochs"], answer["batches"]) == ([13, 13, 13, 14], [98, 99, 100, 1])
    table = ls.read(logdir / "long", trace=True)
    losses = table["value"][table["statistic"] == "loss"]
    assert answer["values"]["loss"] == [*losses[1397:1399], None, None]
    assert answer["nonfinite"]["loss"] == [1400, 1401]
    norms = server.get("layer_norms", run="long", first=700, last=701)
    assert (norms["steps"], norms["series"][1]["layer"]) == ([700, 701], "dense_1")
    assert np.frombuffer(base64.b64decode(norms["series"][1]["values"]), "<f4").tolist() == [2, 100]


def test_a_live_trace_is_followed_between_measurements_and_across_a_restart(server, logdir):
    name, rows = f"live{len(list(logdir.iterdir()))}", make_rows(50)
    log = write_run(logdir / name, NAMES, [0])
    server.wait_for(name, 0)
    revisions = {server.get("run", run=name)["revision"]}
    for start, stop in [(0, 20), (20, 50), (10, 15)]:
        log.trace(rows[start:stop])
        eventually(lambda stop=stop: server.get("run", run=name)["traced"] == [1, stop])
        revisions.add(server.get("run", run=name)["revision"])
    assert len(revisions) == 4
    assert server.get("trace", run=name)["steps"] == list(range(1, 16))


def test_odd_names_survive_the_query(server):
    assert server.get("run", run="層 =1+1")["layers"][0]["name"] == ODD_NAME
    assert len(server.get("distributions", run="層 =1+1", layer=ODD_NAME)["distributions"]) == 3


@pytest.mark.parametrize(
    ("route", "query", "status", "reason"),
    [
        ("run", {}, 400, "'run'"),
        ("run", {"run": ["long", "sick"]}, 400, "once"),
        ("run", {"run": "absent"}, 404, "'absent'"),
        ("findings", {"run": "stock"}, 404, "Layer Stats records"),
        ("series", {"run": "long"}, 400, "'statistic'"),
        ("series", {"run": "long", "statistic": ""}, 400, "'statistic'"),
        ("series", {"run": "long", "statistic": "grad_snrr"}, 404, "grad_snr,"),
        ("series", {"run": "long", "statistic": "grad_snr", "encoding": "hex"}, 400, "'hex'"),
        ("series", {"run": "long", "statistic": "grad_snr", "tensors": "few"}, 400, "'few'"),
        ("cited", {"run": "long", "rule": "spike", "layer": "conv"}, 404, "no finding"),
        ("compare", {"run": "long", "base": "absent"}, 404, "'absent'"),
        ("trace", {"run": "long", "first": "1e3"}, 400, "'1e3'"),
        ("layer_norms", {"run": "long", "last": "9" * 30}, 400, "last is a step"),
        ("distributions", {"run": "long", "layer": "conv"}, 404, "'conv'"),
    ],
)
def test_a_bad_query_gets_a_reason(server, route, query, status, reason):
    answer = server.fetch(route, **query)
    assert answer[0] == status
    assert reason in answer[1]


def test_the_static_route_serves_the_bundle_and_nothing_else(server):
    assert server.fetch("static/index.js") == (200, BUNDLE.read_text("utf-8"))
    for path in ["static/", "static/licenses.txt", "static/../routes.py", "static/..%2Froutes.py"]:
        assert server.fetch(path)[0] == 404
