"""Whatever `keras.callbacks.TensorBoard` writes, `LayerStats` writes too."""

import inspect
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image

import tb_layerstats as ls
from tb_layerstats.backends.keras.stock.weight_summaries import weight_image
from tests.backends.keras.models import IMAGES, LONG, X, Y, assert_same_state, fit, reset, stack
from tests.support import OLD_KERAS, quiet, summaries


def test_the_stock_arguments_keep_their_order_and_defaults():
    stock = list(inspect.signature(keras.callbacks.TensorBoard).parameters.values())
    ours = list(inspect.signature(ls.LayerStats).parameters.values())[: len(stock)]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in stock]
    assert issubclass(ls.LayerStats, keras.callbacks.TensorBoard)


@pytest.mark.parametrize(
    ("options", "steps_per_execution"),
    [
        pytest.param({}, 1, marks=LONG),
        ({"histogram_freq": 2, "write_images": True, "write_steps_per_second": True}, 1),
        pytest.param(
            {"update_freq": "batch", "write_graph": False, "write_steps_per_second": True},
            1,
            marks=LONG,
        ),
        pytest.param({"update_freq": 4, "histogram_freq": 1}, 1, marks=LONG),
        pytest.param({"update_freq": 1}, 2, marks=LONG),
        pytest.param({"profile_batch": (2, 3)}, 1, marks=LONG),
    ],
    ids=str,
)
def test_the_stock_runs_tags_steps_and_values(options, steps_per_execution, tmp_path):
    def train(callback):
        reset()
        model = stack(metrics=["accuracy"], steps_per_execution=steps_per_execution)
        fit(model, callback, epochs=3, validation_data=(X, Y))
        model.evaluate(X, Y, verbose=0, callbacks=[callback])
        model.predict(X, verbose=0, callbacks=[callback])
        return model, summaries(callback.log_dir)

    plain, stock = train(keras.callbacks.TensorBoard(str(tmp_path / "stock"), **options))
    with quiet():
        model, ours = train(ls.LayerStats(tmp_path / "ours", **options))
    assert_same_state(model, plain)
    assert ("train", "batch_loss" if "update_freq" in options else "epoch_loss") in stock
    for (run, tag), points in stock.items():
        if OLD_KERAS and tag.startswith(("kernel/", "bias/")):
            # Older Keras releases put all layers under one tag. Ours is that of newer ones.
            assert (run, f"sequential/out/{tag}") in ours
            continue
        mine = dict(ours[run, tag])
        if OLD_KERAS and options.get("update_freq") == 4 and tag.startswith("batch_"):
            points = [(step, v) for step, v in points if step % 4 == 0]  # it wrote every batch
        # With update_freq=n, the stock callback drops an epoch's output unless n divides its step.
        gaps = options.get("update_freq") == 4 and not tag.startswith("batch_")
        assert set(dict(points)) <= set(mine) if gaps else set(dict(points)) == set(mine), tag
        for step, value in points:
            if value.dtype.kind == "f" and not tag.endswith("per_second"):
                np.testing.assert_allclose(mine[step], value, rtol=1e-6, atol=1e-12, err_msg=tag)
    assert [step for step, _ in ours["train", "epoch_loss"]] == [0, 1, 2]
    assert (("train", "keras") in ours) == options.get("write_graph", True)
    profiles = [len(list((tmp_path / name).rglob("*.xplane.pb"))) for name in ("stock", "ours")]
    assert profiles[0] == profiles[1]


def test_our_own_tags(tmp_path):
    fit(stack(), ls.LayerStats(tmp_path), validation_data=(X, Y))
    found = {key: [step for step, _ in points] for key, points in summaries(tmp_path).items()}
    for tag in ("weights/hidden/kernel", "activations/hidden", "layerstats/record"):
        assert found["train", tag] == [0, 6, 12]
    assert found["train", "gradients/out/bias"] == [6, 12]
    for tag in ("precision_recall/out", "average_precision/out", "pr_curve/out/class_2"):
        assert (found["train", tag], found["validation", tag]) == ([0, 6, 12], [6, 12])
    assert len(list(tmp_path.glob("train/*tfevents*"))) == 1


def test_convolution_kernels_get_images(tmp_path):
    hidden = [layers.Conv2D(4, 3, name="a"), layers.Conv2D(5, 2, name="b"), layers.Flatten()]
    callback = ls.LayerStats(tmp_path, histogram_freq=1, write_images=True)
    fit(stack(*hidden, shape=(8, 8, 3)), callback, x=IMAGES, y=Y, epochs=1)
    images = {
        tag.split("/")[-3]: np.asarray(Image.open(io.BytesIO(points[0][1][2])))
        for (_, tag), points in summaries(tmp_path).items()
        if tag.endswith("kernel/image")
    }
    assert (images["a"].shape, images["b"].shape) == ((7, 7, 3), (4 * 3 - 1, 5 * 3 - 1))
    assert all((image.min(), image.max()) == (0, 255) for image in images.values())


def test_a_tile_shows_one_input_and_output():
    kernel = np.zeros((2, 2, 4, 5))
    kernel[0, 1, 2, 3] = 7
    kernel[1, 1, 0, 0] = np.nan
    assert np.argwhere(weight_image(kernel)).tolist() == [[2 * 3, 3 * 3 + 1]]


class Logging(layers.Layer):
    def call(self, x):
        tf.summary.scalar("inside", tf.reduce_mean(x))
        return x


def test_summaries_inside_a_layer_are_written_with_steps_that_advance(tmp_path):
    model = stack(Logging(name="logging"))
    with quiet():
        for _ in range(2):
            fit(model, ls.LayerStats(tmp_path, update_freq=5), validation_data=(X, Y))
        fit(model)  # its trace outlives the writer
    found = {(run, tag.split("/")[-1]): v for (run, tag), v in summaries(tmp_path).items()}
    for tag in ("inside", "batch_loss"):
        assert [step for step, _ in found["train", tag]] == [5, 10, 15, 20]
    assert len({float(value) for _, value in found["train", "inside"]}) == 4
    assert [step for step, _ in found["validation", "inside"]][:2] == [5, 10]


def test_a_subclass_can_add_to_the_logs(tmp_path):
    class Mine(ls.LayerStats):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, {**logs, "extra": 7.0})

    fit(stack(), Mine(tmp_path))
    assert [float(value) for _, value in summaries(tmp_path)["train", "epoch_extra"]] == [7, 7]
