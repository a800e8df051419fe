"""`ls.summary` against TensorBoard's own ops, through real event files."""

import io

import numpy as np
import pytest
import tensorflow as tf
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.pr_curve.summary import pb as stock_pr_curve

import tb_layerstats as ls
from tests.stats.arrays import awkward
from tests.support import summaries

RNG = np.random.default_rng(0)


@pytest.fixture
def written(tmp_path):
    """Sets a default writer, and gives a function that reads {tag: [(step, array)]} back."""
    writer = tf.summary.create_file_writer(str(tmp_path))

    def read():
        writer.flush()
        return {tag: values for (_, tag), values in summaries(tmp_path).items()}

    with writer.as_default():
        yield read
    writer.close()


@pytest.fixture(params=["eager", "traced"])
def mode(request):
    return tf.function if request.param == "traced" else lambda function: function


def test_every_op_writes_what_the_stock_one_does(written, mode, tmp_path):
    pixels, clips = RNG.random((4, 5, 6, 3), "float32"), RNG.uniform(-1, 1, (2, 50, 1))

    @mode
    def write(summary, scope):
        with tf.name_scope(scope):
            summary.scalar("a scalar", tf.constant(0.25), step=3, description="*text*")
            summary.histogram("histogram", tf.constant(pixels), step=3, buckets=12)
            summary.image("image", tf.constant(pixels), step=3)
            summary.audio("audio", tf.constant(clips, tf.float32), 8000, step=3)

    write(ls.summary, "ours")
    write(tf.summary, "stock")
    found = written()
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag in ("a scalar", "histogram", "image", "audio"):
        [(step, ours)], [(_, stock)] = found[f"ours/{tag}"], found[f"stock/{tag}"]
        assert step == 3
        assert ours.tolist() == (pytest.approx(stock) if tag == "histogram" else stock.tolist())
        assert events.SummaryMetadata(f"ours/{tag}") == events.SummaryMetadata(f"stock/{tag}")


@pytest.mark.parametrize(("most", "count"), [(0, 0), (3, 3), (None, 4)])
def test_images_and_clips_may_be_float64_and_any_number_of_them_is_written(written, most, count):
    ls.summary.image("image", RNG.random((4, 5, 6, 3)), 0, most)
    ls.summary.audio("audio", RNG.uniform(-1, 1, (4, 50, 1)), 8000.0, 0, most)
    [(_, images)], [(_, clips)] = written()["image"], written()["audio"]
    assert (len(images[2:]), len(clips)) == (count, count)


def test_the_histogram_has_the_stock_buckets(written):
    arrays = [awkward(seed) for seed in range(25)]
    arrays += [np.zeros(0), np.full(9, 2.5), np.float32(3), np.arange(31), np.arange(-90, 1) / 10]
    for step, array in enumerate(arrays):
        ls.summary.histogram("ours", array, step)
        tf.summary.histogram("stock", array, step)
    found = written()
    for (_, ours), (_, stock) in zip(found["ours"], found["stock"], strict=True):
        np.testing.assert_array_equal(ours[:, 2], stock[:, 2])
        np.testing.assert_allclose(ours[:, :2], stock[:, :2], atol=1e-12 * abs(stock[:, :2]).max())


def test_the_histogram_takes_every_real_dtype(written, mode):
    names = (
        "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
    )
    for name in names.split():
        mode(ls.summary.histogram)(name, tf.cast([0, 0, 1], name), 0, 2)
    found = {tag: values[0][1].tolist() for tag, values in written().items()}
    assert found == dict.fromkeys(names.split(), [[0, 0.5, 2], [0.5, 1, 1]])  # noqa: RUF024


def test_the_histogram_leaves_nan_and_inf_out(written, mode):
    mode(ls.summary.histogram)("h", tf.constant([0, np.nan, 4, np.inf, 1, -np.inf]), 0, 2)
    assert written()["h"][0][1].tolist() == [[0, 2, 2], [2, 4, 1]]


def test_variables_and_tensors_of_unknown_shape(written):
    import keras

    for name, variable in (("tf", tf.Variable([1.0, 3.0])), ("keras", keras.Variable([1.0, 3.0]))):
        ls.summary.histogram(name, variable, 0, 1)
        tf.function(lambda: ls.summary.histogram(name, variable, 1, 1))()  # noqa: B023
    masked = tf.function(lambda x: ls.summary.histogram("masked", x[x > 0], 0, 1))
    masked(tf.constant([1.0, -2.0, 3.0]))
    found = [array.tolist() for values in written().values() for _, array in values]
    assert found == [[[1, 3, 2]]] * 5


def test_the_pr_curve_is_the_stock_one(written, mode):
    labels, scores = RNG.random(500) < 0.3, RNG.random(500, "float32")
    mode(ls.summary.pr_curve)("pr", tf.constant(labels), tf.constant(scores), 0)
    stock = stock_pr_curve("pr", labels, scores, num_thresholds=201).value[0].tensor
    np.testing.assert_allclose(written()["pr"][0][1], tf.make_ndarray(stock), rtol=1e-6)


def test_a_figure_becomes_an_image(written):
    figure = Figure(figsize=(3, 2), dpi=50, facecolor="red")
    ls.summary.figure("figure", figure, 0)
    width, height, png = written()["figure"][0][1]
    assert (width, height) == (b"150", b"100")
    assert Image.open(io.BytesIO(png)).getpixel((5, 5))[:3] == (255, 0, 0)


def test_record_if_and_the_default_step_are_honoured(written, mode):
    step = tf.Variable(0, dtype=tf.int64)
    write = mode(lambda: ls.summary.histogram("h", [1.0, 2.0]))
    tf.summary.experimental.set_step(step)
    try:
        with tf.summary.record_if(lambda: tf.equal(step % 2, 0)):
            answers = [bool(write()) for _ in range(5) if step.assign_add(1) is not None]
    finally:
        tf.summary.experimental.set_step(None)
    assert answers == [False, True, False, True, False]
    assert [step for step, _ in written()["h"]] == [2, 4]


def test_without_a_writer_nothing_is_written():
    assert not ls.summary.histogram("h", [1.0], 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ls.summary.histogram("h", ["a"], 0), "needs real numbers"),
        (lambda: ls.summary.histogram("h", [1j], 0), "needs real numbers"),
        (lambda: ls.summary.histogram("h", [1], 0, buckets=-1), "buckets must be"),
        (lambda: ls.summary.scalar("s", [1, 2], 0), "needs one number"),
        (lambda: ls.summary.image("i", np.zeros((4, 4)), 0), r"\(k, height, width, channels\)"),
        (lambda: ls.summary.pr_curve("p", [1], [0.1, 0.9], 0), "one label for each score"),
        (lambda: ls.summary.figure("f", np.zeros(3), 0), "matplotlib Figure"),
        (tf.function(lambda: ls.summary.figure("f", Figure(), 0)), "inside tf.function"),
        (lambda: ls.summary.scalar("s", 1), "No step set"),
    ],
)
def test_wrong_arguments_are_explained(written, call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()
