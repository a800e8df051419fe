import csv
import json
import weakref

import h5py
import numpy as np
import pandas as pd
import pytest

import tb_layerstats as ls
from tb_layerstats.cli import main
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Moment
from tests.diagnosis.synthetic import AWKWARD_NAMES, Run, in_torch, write_records
from tests.plugin.logs import write_run, write_spike


def export(logdir, path):
    assert main(["export", str(logdir), "-o", str(path)]) == 0
    return path


@pytest.fixture
def logs(tmp_path):
    # More records than one piece holds, and values that only float64 keeps.
    Run(records=40).set("a", "kernel", weight_norm=1 / 3e60).write(tmp_path / "logs/one/train")
    Run(["x", "out"], records=3).write(tmp_path / "logs/two/train")
    return tmp_path / "logs"


def test_csv_is_the_table_of_read(logs, tmp_path):
    path = export(logs, tmp_path / "out.csv")
    table = pd.read_csv(path, keep_default_na=False, converters={"value": float})
    assert table.to_dict("list") == {name: c.tolist() for name, c in ls.read(logs).items()}
    assert list(table) == ["run", "step", "epoch", "layer", "tensor", "statistic", "value"]


def test_json_is_the_table_of_read(logs, tmp_path):
    table = json.loads(export(logs, tmp_path / "out.json").read_text())
    assert table == {name: column.tolist() for name, column in ls.read(logs).items()}


def test_the_trace_is_that_of_read(logs, tmp_path, capsys):
    command = ["export", str(logs), "--trace", "-o", str(tmp_path / "out.csv")]
    assert main(command) == 2 and "hold no trace" in capsys.readouterr().err
    write_spike(write_run(logs / "traced", ["a", "b"], [0]), ["a", "b"], 200, spike=101, nan=190)
    assert main(command) == 0
    table = pd.read_csv(tmp_path / "out.csv", keep_default_na=False, converters={"value": float})
    assert len(table) == 3 * 200 + 2 * 88
    for name, column in ls.read(logs, trace=True).items():
        np.testing.assert_array_equal(table[name].to_numpy(column.dtype), column)


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_flags_choose_as_the_keywords_of_read_do(logs, tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    flags = [
        "--runs",
        "one",
        "two",
        "--layers",
        "x",
        "--layers",
        "",
        "--statistics",
        "*_norm",
        "l*",
    ]
    assert main(["export", str(logs), "-o", str(path), *flags]) == 0
    if suffix == ".csv":
        table = pd.read_csv(path, keep_default_na=False, converters={"value": float}).to_dict(
            "list"
        )
    else:
        table = json.loads(path.read_text())
    expected = ls.read(logs, layers=["x", ""], statistics=["*_norm", "l*"])
    assert table == {name: column.tolist() for name, column in expected.items()}
    assert set(table["layer"]) == {"x", ""}


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("o.csv", ["--runs", "three"], "--runs 'three' matches nothing. Choose from 'one/train',"),
        ("o.csv", ["--layers", "a", "y"], "--layers 'y' matches nothing. Choose from '', 'a',"),
        ("o.json", ["--statistics", "snr"], "'grad_snr'"),
        ("o.h5", ["--statistics", "grad_snr"], "Leave out --layers and --statistics"),
    ],
)
def test_wrong_flags_fail_before_anything_is_written(logs, capsys, output, flags, message):
    assert main(["export", str(logs), "-o", str(logs / "new" / output), *flags]) == 2
    assert message in capsys.readouterr().err and not (logs / "new").exists()


def test_export_does_not_hold_all_runs(tmp_path, monkeypatch):
    for run in range(5):
        Run(records=1).write(tmp_path / f"logs/{run}")
    alive, counts, real = weakref.WeakSet(), [], History.decode

    def decode(*arguments):
        alive.add(history := real(*arguments))
        counts.append(len(alive))
        return history

    monkeypatch.setattr(History, "decode", decode)
    export(tmp_path / "logs", tmp_path / "out.json")
    assert counts == [1, 2, 2, 2, 2]


def test_a_loss_that_is_not_finite_is_null_in_json_and_itself_in_csv(tmp_path):
    run = Run(records=4).set("", "", **{"logs/loss": [np.nan, 0.5, np.inf, np.nan]})
    run.keep_nan.add(("logs/loss", 3))
    logs = run.write(tmp_path / "logs")
    table = json.loads(export(logs, tmp_path / "o.json").read_text(), parse_constant=pytest.fail)
    pairs = zip(table["statistic"], table["value"], strict=True)
    assert [value for name, value in pairs if name == "logs/loss"] == [0.5, None, None]
    rows = csv.reader(export(logs, tmp_path / "o.csv").read_text().splitlines())
    assert [row[6] for row in rows if row[5] == "logs/loss"] == ["0.5", "inf", "nan"]


def test_names_stay_text_in_csv(tmp_path):
    run = Run([*AWKWARD_NAMES, "@a", "-b", "+c", "'d"], 2).set("=1+1", "bias", **{"=SUM(A1)": -2})
    run.write(tmp_path / "logs" / "=run")
    with export(tmp_path / "logs", tmp_path / "o.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    quoted = {"'=1+1", "'@a", "'-b", "'+c", "''d"}
    assert {row["layer"] for row in rows} == {"", *AWKWARD_NAMES, *quoted} - {"=1+1"}
    assert {row["run"] for row in rows} == {"'=run"}
    assert {row["value"] for row in rows if row["statistic"] == "'=SUM(A1)"} == {"-2.0"}


def test_hdf5_has_a_group_for_each_epoch_counted_from_zero(tmp_path):
    run = Run(["層", "frozen", "out"], records=13)
    run.moments[1:] = [Moment(32, 0, 32), *run.moments[1:-1]]  # one inside the first epoch
    run.set("frozen", "kernel", grad_mean_norm=np.nan, grad_std_norm=np.nan)
    names = {
        "weights_norm": "weight_norm",
        "gradmean": "grad_mean_norm",
        "gradstd": "grad_std_norm",
    }
    with h5py.File(export(run.write(tmp_path / "logs"), tmp_path / "o.h5")) as file:
        assert [int(key) for key in file] == list(range(11))
        assert list(file.attrs["layers"]) == ["層", "frozen", "out"]
        for key, group in file.items():
            assert group.attrs["step"] == 100 * (int(key) + 1)
            assert set(group) == set(names)
            for name, statistic in names.items():
                cells = [run.cells[layer.name, "kernel"][statistic] for layer in run.layers]
                np.testing.assert_allclose(group[name], np.array(cells)[:, int(key) + 2], 1e-6)


def test_hdf5_has_the_group_0_also_if_the_first_epoch_was_not_measured(tmp_path):
    records = list(Run(["a", "out"], records=5).records())[3:]
    with h5py.File(export(write_records(tmp_path / "logs", records), tmp_path / "o.h5")) as file:
        assert {key: group.attrs["step"] for key, group in file.items()} == {
            "0": -1,
            "2": 300,
            "3": 400,
        }
        for name in ("weights_norm", "gradmean", "gradstd"):
            np.testing.assert_array_equal(file["0"][name], [np.nan, np.nan])
            assert np.isfinite(file["2"][name]).all()


def test_hdf5_takes_the_main_weights_whatever_they_are_called(tmp_path):
    run = Run(["a", "out"], records=2)
    logs = write_records(tmp_path / "logs", in_torch(run.history()).records)
    with h5py.File(export(logs, tmp_path / "o.h5")) as file:
        assert list(file.attrs["layers"]) == ["a", "out"]
        assert file["0"]["weights_norm"][:].tolist() == [2.5, 3.5]


def test_hdf5_refuses_several_runs(logs, tmp_path, capsys):
    assert main(["export", str(logs), "-o", str(tmp_path / "o.h5")]) == 2
    assert "LOGDIR/two/train" in capsys.readouterr().err


def test_hdf5_refuses_a_run_without_epochs(tmp_path, capsys):
    run = Run(records=2)
    run.moments[1] = Moment(100, 0, 100)
    assert main(["export", str(run.write(tmp_path)), "-o", str(tmp_path / "o.h5")]) == 2
    assert "no measurement at the end of an epoch" in capsys.readouterr().err
