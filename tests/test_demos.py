"""Each demo, for an epoch or two."""

import gzip
import os
import sys

import nbclient
import nbformat
import numpy as np
import pytest
from PIL import Image

import tb_layerstats as ls
from demo import autoencoder, digits, fashion_mnist, information_bottleneck, replay
from tb_layerstats.lines import text_of
from tests.support import ROOT, Table, quiet, summaries


def run(demo, logdir, *arguments, epochs=1):
    with quiet():
        demo.main(["--logdir", str(logdir), "--epochs", str(epochs), *arguments])


def test_digits(tmp_path):
    run(digits, tmp_path)
    assert set(ls.read(tmp_path)["run"]) == {"tanh/train", "relu/train", "too_fast/train"}
    [found] = ls.diagnose(tmp_path)
    assert (found.run, found.rule) == ("too_fast/train", "update_too_large")
    assert "Adam(rate)" in text_of(found.source, found.source_checksum)
    assert Table(tmp_path / "tanh").layers("val_average_precision") == ["digit"]


@pytest.mark.long
def test_fashion_mnist_from_a_folder(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, 200 * 784, np.uint8)
    labels = np.arange(200, dtype=np.uint8) % 10
    for name in ("train", "t10k"):
        images = gzip.compress(bytes(16) + pixels.tobytes())
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(images)
        (tmp_path / f"{name}-labels-idx1-ubyte").write_bytes(bytes(8) + labels.tobytes())
    run(fashion_mnist, tmp_path / "run", "--data", str(tmp_path))
    assert Table(tmp_path / "run").layers("grad_snr") == ["conv_1", "conv_2", "hidden", "garment"]


@pytest.mark.long
def test_the_autoencoder_logs_both_models_and_its_own_summaries(tmp_path):
    run(autoencoder, tmp_path)
    layers = ["encoder/hidden", "encoder/code", "decoder/hidden", "decoder/pixels"]
    assert Table(tmp_path).layers("grad_snr") == layers
    written = summaries(tmp_path)
    [(_, image)] = written["examples", "reconstructions"]
    assert image[:2].tolist() == [b"480", b"96"]
    for tag, count in (("loss/per_example", 1797), ("loss/eights_only", 174)):
        [(step, buckets)] = written["examples", tag]
        assert (step, buckets[:, 2].sum()) == (29, count)


@pytest.mark.long
def test_the_three_runs_of_the_transformer_get_three_verdicts(tmp_path):
    pytest.importorskip("torch")
    from demo import instability

    with quiet():
        instability.main(["--logdir", str(tmp_path), "--steps", "200"])
    verdicts = [(found.run, found.rule) for found in ls.diagnose(tmp_path)]
    assert verdicts == [("corrupt", "spike"), ("too_fast", "update_too_large")]


@pytest.mark.long
def test_replay_makes_the_composed_animation(tmp_path):
    run(replay, tmp_path)
    with Image.open(tmp_path / "replay.gif") as gif:
        assert gif.n_frames == 2 and gif.width > 1200


@pytest.mark.long
def test_the_notebook_runs_and_shows_its_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), os.pathsep)
    notebook = nbformat.read(ROOT / "demo/notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    raw, both = (output.data for output in outputs if "data" in output)
    assert "Inputs out of scale" in raw["text/html"] and "input_scale" in raw["text/plain"]
    assert "scaled/train: No findings" in both["text/plain"]
    assert len(raw["text/html"]) < 500_000
    assert "raw/train" in (tmp_path / "runs/notebook/report.html").read_text("utf-8")


def test_the_papers_task_has_every_pattern_and_nearly_balanced_labels():
    x, y = information_bottleneck.make_task()
    assert len(np.unique(x, axis=0)) == 4096
    assert round(y.mean(), 3) == 0.512


@pytest.mark.long
def test_the_papers_run_measures_all_patterns_and_draws_both_figures(tmp_path, capsys):
    run(information_bottleneck, tmp_path, epochs=2)
    assert capsys.readouterr().out.count("peak to end") == 4
    table = ls.read(tmp_path)
    assert set(table["run"]) == {"tanh-0/train", "relu-0/train"}
    assert set(table["value"][table["statistic"] == "probe_size"]) == {4096}
    assert set(table["value"][table["statistic"] == "window"]) == {13}
    for name in ("information_plane", "gradient_snr"):
        with Image.open(tmp_path / f"{name}-0.png") as image:
            assert np.asarray(image.convert("L")).min() < 100
