"""Limits, live runs and several readers, against a real TensorBoard."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.plugin.logs import dense_names, make_record, make_rows, write_run
from tests.plugin.server import LOADERS, eventually, tensorboard

NAMES = dense_names(2)


def test_the_plugin_imports_no_framework():
    frameworks = {"tensorflow", "keras", "torch"}
    code = f"import sys, tb_layerstats.plugin; assert not {frameworks} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_users_own_sample_size_wins_and_is_named(tmp_path):
    log, rows = write_run(tmp_path, NAMES, range(50)), make_rows(300, spike=295)
    for start in range(0, 300, 10):
        log.trace(rows[start : start + 10])
    with tensorboard(tmp_path, "--samples_per_plugin=layerstats=20,images=5") as server:
        server.wait_for(".", 49)
        eventually(lambda: (server.get("run", run=".")["traced"] or [0])[-1] == 300)
        run = server.get("run", run=".")
    assert len(run["steps"]) == 20
    assert "--samples_per_plugin" in run["notices"][0]
    assert "spikes are not checked" in run["notices"][1] and run["marks"] == []


@pytest.mark.parametrize("loader", [pytest.param("rust", marks=pytest.mark.long), "python"])
def test_both_loaders_keep_more_than_100_histograms(loader, tmp_path):
    write_run(tmp_path, NAMES[:1], range(130), histograms=True)
    with tensorboard(tmp_path, LOADERS[loader]) as server:
        server.wait_for(".", 129)
        found = server.get("distributions", run=".", layer=NAMES[0])["distributions"]
    assert len(found[0]["steps"]) == 130


@pytest.mark.long
def test_a_series_past_256_mib_is_thinned_with_a_notice(tmp_path):
    log = write_run(tmp_path, NAMES, range(270), notes=("x" * 2**20,))
    log.record(make_record(270, NAMES))  # its size says nothing about the others
    with tensorboard(tmp_path, LOADERS["rust"]) as server:
        server.wait_for(".", 270)
        run = server.get("run", run=".")
        series = server.get("series", run=".", statistic="weight_norm")
    log.path.unlink()
    assert 200 < len(run["steps"]) < 256
    assert f"Thinned to {len(run['steps'])} measurements" in run["notices"][0]
    expected = [6 * (1 + 0.5 * step / (step + 300)) for step in series["steps"]]
    assert series["series"][0]["values"] == pytest.approx(expected)


@pytest.mark.parametrize("loader", ["rust", pytest.param("python", marks=pytest.mark.long)])
def test_several_readers_follow_a_run_that_is_being_written(tmp_path, loader):
    log = write_run(tmp_path / "live", NAMES, range(60))
    data = log.path.read_bytes()
    log.path.write_bytes(b"")

    def follow(server):
        """Every answer is a whole and right beginning of the run."""
        steps = []
        while steps[-1:] != [59]:
            answer = server.get("series", run="live", statistic="weight_norm")
            assert len(answer["steps"]) >= len(steps)
            steps = answer["steps"]
            assert steps == list(range(len(steps)))
            expected = [6 * (1 + 0.5 * step / (step + 300)) for step in steps]
            assert answer["series"][0]["values"] == pytest.approx(expected)
            assert server.get("run", run="live")["notices"] == []

    def append(start, stop):
        with log.path.open("ab") as file:
            file.write(data[start:stop])

    # Each piece ends in the middle of a record.
    cuts = [int(len(data) * records / 60) for records in (20.5, 40.5)]
    append(0, cuts[0])
    with ThreadPoolExecutor(4) as pool, tensorboard(tmp_path, LOADERS[loader]) as server:
        server.wait_for("live", 19)
        readers = [pool.submit(follow, server) for _ in range(4)]
        append(*cuts)
        server.wait_for("live", 39)
        append(cuts[1], None)
        server.wait_for("live", 59)
        for reader in readers:
            reader.result()
