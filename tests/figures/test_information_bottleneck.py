"""The demo that reproduces the papers. Its full run is too long for the suite."""

import numpy as np
from PIL import Image

import tb_layerstats as ls
from demo import information_bottleneck as demo


def test_the_task_has_every_pattern_and_nearly_balanced_labels():
    x, y = demo.make_task()
    assert len(np.unique(x, axis=0)) == 4096
    assert round(y.mean(), 3) == 0.512


def test_a_short_run_measures_all_patterns_and_draws_both_figures(tmp_path, capsys):
    demo.main(["--log-dir", str(tmp_path), "--epochs", "2"])
    assert capsys.readouterr().out.count("peak to end") == 4
    table = ls.read(tmp_path)
    assert set(table["run"]) == {"tanh-0/train", "relu-0/train"}
    assert set(table["value"][table["statistic"] == "probe_size"]) == {4096}
    assert set(table["value"][table["statistic"] == "window"]) == {13}
    for name in ("information_plane", "gradient_snr"):
        with Image.open(tmp_path / f"{name}-0.png") as image:
            assert np.asarray(image.convert("L")).min() < 100
