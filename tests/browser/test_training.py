"""The main job, end to end: one callback in fit(), and plain `tensorboard` beside it."""

import sysconfig
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import tb_layerstats as ls
from tests.browser.tab import Tab
from tests.plugin.server import tensorboard

EPOCHS, BATCHES = 4, 16


def train(logdir, on_epoch_begin):
    import keras

    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(32 * BATCHES, 8)).astype("float32")
    y = x[:, :3].argmax(axis=1)
    layers = [keras.layers.Dense(16, "tanh", name="hidden"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    watcher = keras.callbacks.LambdaCallback(on_epoch_begin=on_epoch_begin)
    model.fit(x, y, epochs=EPOCHS, verbose=0, callbacks=[ls.LayerStats(logdir), watcher])


@pytest.mark.filterwarnings("error:tb_layerstats.* failed")
def test_two_browsers_follow_a_real_training_run_and_draw_both_views(browser, tmp_path):
    def watch(epochs_done, logs=None):
        if epochs_done:
            tb.wait_for("a/train", epochs_done * BATCHES)
            for tab in tabs:
                tab.reload()
            for tab in tabs:
                tab.expect_time(epochs_done * BATCHES)

    def recorded(statistic, tensor):
        table = ls.read(tmp_path)
        rows = (table["statistic"] == statistic) & (table["tensor"] == tensor)
        return table["value"][rows & (table["layer"] == "hidden")].tolist()

    def drawn(title, column):
        return [float(row[column]) for row in tab.table(title) if row["layer"] == "hidden"]

    with tensorboard(tmp_path, command=[Path(sysconfig.get_path("scripts"), "tensorboard")]) as tb:
        tabs = [Tab(browser, tb) for _ in range(2)]
        train(tmp_path / "a", watch)
        watch(EPOCHS)
        assert len(recorded("grad_snr", "kernel")) == EPOCHS
        assert len(recorded("info_ty", "output")) == EPOCHS + 1

        tab = tabs[0]
        expect(tab.view("Information plane").lines("Information plane")).to_have_count(2)
        assert drawn("Information plane", "info_ty") == recorded("info_ty", "output")
        expect(tab.view("Gradient SNR").lines("Signal-to-noise ratio")).to_have_count(2)
        assert drawn("Signal-to-noise ratio", "value") == recorded("grad_snr", "kernel")
        for title in ("Weights: kernel", "Gradients: kernel", "Activations"):
            expect(tab.view("Layer").card(title).locator(".plot")).to_be_visible()
        for tab in tabs:
            assert tab.errors == []
            tab.page.close()
