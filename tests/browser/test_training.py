"""The main job, end to end: one callback in fit(), then plain `tensorboard`."""

import sysconfig
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

import tb_layerstats as ls
from tests.browser.tab import Tab
from tests.plugin.server import tensorboard


def test_both_views_are_drawn_from_a_real_training_run(browser, tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")
    y = x[:, :3].argmax(axis=1)
    layers = [keras.layers.Dense(16, "tanh", name="hidden"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=4, verbose=0, callbacks=[ls.LayerStats(tmp_path / "a")])
    table = ls.read(tmp_path)

    def recorded(statistic, tensor):
        rows = (table["statistic"] == statistic) & (table["tensor"] == tensor)
        return table["value"][rows & (table["layer"] == "hidden")].tolist()

    def drawn(title, column):
        return [float(row[column]) for row in tab.table(title) if row["layer"] == "hidden"]

    with tensorboard(tmp_path, command=[Path(sysconfig.get_path("scripts"), "tensorboard")]) as tb:
        tb.wait_for("a/train", 64)
        tab = Tab(browser, tb)
        expect(tab.view("Information plane").lines("Information plane")).to_have_count(2)
        assert drawn("Information plane", "info_ty") == recorded("info_ty", "output")
        expect(tab.view("Gradient SNR").lines("Signal-to-noise ratio")).to_have_count(2)
        assert drawn("Signal-to-noise ratio", "value") == recorded("grad_snr", "kernel")
        for title in ("Weights: kernel", "Gradients: kernel", "Activations"):
            expect(tab.view("Layer").card(title).locator(".plot")).to_be_visible()
        assert tab.errors == []
        tab.page.close()
