"""What each view draws, against the same thing computed in NumPy."""

import io
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from matplotlib.text import Text
from PIL import Image, ImageSequence

import tb_layerstats as ls
from tb_layerstats.figures.style import layer_colors
from tb_layerstats.replay.names import VIEWS
from tb_layerstats.storage.logdir import load_runs
from tests.replay.runs import X, Y, classifier
from tests.support import quiet

STEP = 12


@pytest.fixture(scope="module")
def panels(replay):
    with quiet():
        figure = replay.draw([*VIEWS, "features:wide"], STEP)
    assert isinstance(figure, Figure)
    return dict(zip([*VIEWS, "wide"], figure.axes, strict=True))


def points(ax):
    return next(np.array(c.get_offsets()) for c in ax.collections if isinstance(c, PathCollection))


def segments(ax):
    return [c.get_segments() for c in ax.collections if isinstance(c, LineCollection)]


def texts(artist):
    return [text.get_text() for text in artist.findobj(Text)]


def assert_bars(ax, groups):
    """Heights are log(2 × count), up to a common factor."""
    bars = [p.get_data() for p in ax.patches if isinstance(p, StepPatch) and p.get_fill()]
    edges = bars[0].edges
    counts = np.array([np.histogram(g.clip(edges[0], edges[-1]), edges)[0] for g in groups])
    heights = np.array([bar.values - bar.baseline for bar in bars])
    expected = np.log(np.maximum(2 * counts, 1))
    np.testing.assert_allclose(heights / heights.max(), expected / expected.max(), atol=1e-9)


def assert_violins(ax, tensors):
    assert [label.get_text() for label in ax.get_xticklabels()] == list(tensors)
    drawn = zip(tensors.values(), ax.collections, ax.lines[::2], ax.lines[1::2], strict=True)
    for values, body, bar, dot in drawn:
        ordered, outline = np.sort(np.ravel(values)), body.get_paths()[0].vertices[:, 1]
        count = len(ordered)
        expected = ordered[[0, count // 4, 3 * count // 4, count // 2, -1]]
        found = [outline.min(), *bar.get_ydata(), *dot.get_ydata(), outline.max()]
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_the_boundary_is_where_the_probability_is_a_half(run, panels):
    [lines] = segments(panels["boundary"])
    assert run.probabilities(STEP, np.vstack(lines)) == pytest.approx(0.5, abs=0.01)
    assert np.array_equal(points(panels["boundary"]), X)
    image = panels["boundary"].images[0]
    left, right, bottom, top = image.get_extent()
    cells = ((X - [left, bottom]) / [right - left, top - bottom] * 145).astype(int)
    red, _, blue = np.array(image.get_array())[cells[:, 1], cells[:, 0]].T
    sure = np.abs(run.probabilities(STEP) - 0.5) > 0.1
    assert np.array_equal((red > blue)[sure], run.probabilities(STEP)[sure] > 0.5)


def test_a_two_unit_layer_shows_its_outputs_and_the_bent_grid(run, panels):
    ax = panels["features"]
    np.testing.assert_allclose(points(ax), run.forward(STEP)["narrow"][1], atol=1e-5)
    grid, border = segments(ax)
    plane = panels["boundary"]
    lowest = np.stack([np.linspace(*plane.get_xlim(), 145), np.full(145, plane.get_ylim()[0])], 1)
    np.testing.assert_allclose(grid[0], run.forward(STEP, lowest)["narrow"][1], atol=1e-5)
    kernel, bias = run.weights[STEP][4:]
    assert len(grid) == 26 and np.abs(np.vstack(border) @ kernel + bias).max() < 0.02


def test_a_wide_layer_is_projected_on_the_last_steps_components(run, panels):
    last, now = (run.forward(step)["wide"][1] for step in (18, STEP))
    axes = np.linalg.eigh(np.cov(last.T))[1][:, [-1, -2]]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    expected = (now - now.mean(axis=0)) @ axes
    np.testing.assert_allclose(points(panels["wide"]), expected, atol=1e-4)
    share = expected.var(axis=0).sum() / now.var(axis=0).sum()
    assert f"8 units, {share:.0%} of their variance" in texts(panels["wide"])


def test_a_very_wide_layer_keeps_its_components_through_the_sketch():
    model = classifier(width=5000)
    found = points(ls.Replay(model=model, data=X).draw("features:wide").axes[0])
    hidden = model.layers[0](X).numpy()
    exact = np.linalg.svd(hidden - hidden.mean(axis=0), full_matrices=False)
    exact = exact[0][:, :2] * exact[1][:2]
    distances = [np.linalg.norm(p[:, None] - p, axis=-1) for p in (found, exact)]
    np.testing.assert_allclose(*distances, rtol=0.2)


def test_histograms_by_class(run, panels):
    for name, values in (("probabilities", run.probabilities), ("example_losses", run.losses)):
        assert_bars(panels[name], [values(STEP)[label == Y] for label in (0, 1)])


def test_curves_show_the_logs_so_far_and_start_from_the_probe(run, panels):
    for ax, name in ((panels["loss"], "loss"), (panels["metric"], "accuracy")):
        lines = [line.get_xydata().tolist() for line in ax.lines]
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            assert [[step, run.logs[step][key]] for step in (6, 12)] in lines
            assert f"{label} {run.logs[STEP][key]:#.3g}" in texts(ax)
    starts = [line.get_xydata().tolist() for line in panels["loss"].lines]
    assert [[0, pytest.approx(run.losses(0).mean(), rel=1e-5)]] in starts


def test_violins(run, replay, panels):
    forward = run.forward(STEP)
    assert_violins(panels["weights"], dict(zip(forward, run.weights[STEP][::2], strict=True)))
    assert_violins(panels["preactivations"], {name: pair[0] for name, pair in forward.items()})
    assert_violins(panels["activations"], {name: pair[1] for name, pair in forward.items()})
    model = replay.model_at(STEP)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(Y[:, None], model(X)))
    kernels = {layer.name: layer.kernel for layer in model.layers}
    gradients = tape.gradient(loss, list(kernels.values()))
    assert_violins(panels["gradients"], dict(zip(kernels, gradients, strict=True)))
    assert "Of the loss, at fixed weights" in texts(panels["gradients"])


def test_layers_have_the_colours_of_the_runs_other_figures(run, panels):
    ax = panels["gradients"]
    expected = layer_colors(next(load_runs(run.path)).layers, ax)
    found = [to_rgb(body.get_edgecolor()[0]) for body in ax.collections]
    assert found == [to_rgb(expected[name]) for name in ("wide", "narrow", "out")]


def test_untrained_models_compare_on_one_scale_and_stay_as_they_were():
    def build(deviation):
        hidden = layers.Dense(8, kernel_initializer=keras.initializers.RandomNormal(0, deviation))
        after = [layers.BatchNormalization(), layers.ReLU(name="relu"), layers.Dropout(0.5)]
        return keras.Sequential([keras.Input((2,)), hidden, *after])

    models = {"$a^{": build(0.5), "_b": build(2)}
    variables = [variable for model in models.values() for variable in model.variables]
    before = [variable.numpy().tobytes() for variable in variables]
    with quiet():
        views = ["preactivations:$a^{", "preactivations:_b", "gradients", "weights", "activations"]
        figure = ls.Replay(model=models, data=X).draw(views)
        figure.savefig(io.BytesIO(), format="svg")
    left, right, gradients = figure.axes[:3]
    assert left.get_ylim() == right.get_ylim()
    dense, norm = models["_b"].layers[:2]
    assert_violins(right, {"_b/relu": norm(dense(X))})
    assert "Pre-activations: $a^{" in texts(left)
    assert "Of a random projection, at fixed weights" in texts(gradients)
    assert [variable.numpy().tobytes() for variable in variables] == before


def test_logits_of_many_classes_from_two_separate_inputs():
    inputs = {name: keras.Input((1,), name=name) for name in "uv"}
    model = keras.Model(inputs, layers.Dense(4)(layers.Concatenate()(list(inputs.values()))))
    x, y = {"u": X[:, :1], "v": X[:, 1:]}, np.arange(len(X)) % 4
    with quiet():  # not compiled, as in a loop of one's own
        replay = ls.Replay(model=model, data=(x, np.eye(4)[y]))
        boundary, shares, losses = replay.draw(["boundary", "probabilities", "example_losses"]).axes
    own = tf.nn.softmax(model(x)).numpy()[np.arange(len(y)), y]
    assert_bars(shares, [own[y == label] for label in range(4)])
    assert_bars(losses, [-np.log(own[y == label]) for label in range(4)])
    line = np.vstack(segments(boundary)[0])
    second, first = np.sort(model({"u": line[:, :1], "v": line[:, 1:]}))[:, -2:].T
    assert np.abs(first - second).max() < 0.05


def test_masked_positions_of_a_sequence_do_not_count():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 9, (40, 5)) * (np.arange(5) < rng.integers(1, 6, (40, 1)))
    y = rng.integers(0, 3, x.shape)
    embedding = layers.Embedding(9, 4, mask_zero=True, embeddings_initializer="he_normal")
    model = keras.Sequential([keras.Input((5,)), embedding, layers.Dense(3, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy")
    with quiet():
        figure = ls.Replay(model=model, data=(x, y)).draw(["probabilities", "example_losses"])
    own = np.take_along_axis(model(x).numpy(), y[..., None], -1)[..., 0]
    assert_bars(figure.axes[0], [own[(x > 0) & (y == label)] for label in range(3)])
    assert_bars(figure.axes[1], [np.average(-np.log(own), axis=1, weights=x > 0)])


def test_unknown_labels_do_not_count_and_smoothed_ones_do():
    model, known = classifier(), np.arange(len(Y)) % 3 > 0
    y = np.where(known, 0.1 + 0.8 * Y, -1)
    with quiet():
        boundary, shares = (
            ls.Replay(model=model, data=(X, y)).draw(["boundary", "probabilities"]).axes
        )
    assert np.array_equal(points(boundary), X[known])
    assert_bars(shares, [model(X).numpy()[known & (label == Y), 0] for label in (0, 1)])


class Eager(layers.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x * float(x.numpy().size > 0)


def test_text_and_a_layer_that_runs_only_eagerly():
    words = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    front = [keras.Input((1,), dtype="string"), words, layers.Embedding(4, 3), layers.Flatten()]
    model = keras.Sequential([*front, Eager(), layers.Dense(1, "sigmoid", name="out")])
    model.compile(loss="binary_crossentropy")
    x, y = tf.constant([["a b"], ["b"], ["a"], ["c a"]]), np.array([0, 1, 1, 0])
    with quiet():
        figure = ls.Replay(model=model, data=(x, y)).draw(["preactivations", "example_losses"])
    p = model(x).numpy().ravel().astype(np.float64)
    assert_violins(figure.axes[0], {"out": np.log(p / (1 - p))})
    assert_bars(figure.axes[1], [-np.log(1 - p[y == 0]), -np.log(p[y == 1])])


def test_many_long_names_stay_apart():
    names = [f"encoder_block_{depth}_feedforward" for depth in range(23)]
    model = keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=name) for name in names)])
    [ax] = ls.Replay(model=model).draw("weights").axes
    depths = [label.get_text().split("_")[2] for label in ax.get_xticklabels()]
    assert depths == [str(depth) for depth in range(0, 23, 2)] and "12 of 23" in ax.get_xlabel()


def test_a_diverged_step_is_said_to_be_so(tmp_path):
    model = classifier()
    with ls.Recorder(tmp_path, model, data=(X, Y), snapshots=True) as recorder:
        model.set_weights([np.full_like(each, np.nan) for each in model.get_weights()])
        recorder.step()
    with quiet():
        views = ["boundary", "features:wide", "probabilities", "example_losses", "loss", "weights"]
        figure = ls.Replay(tmp_path).draw(views)
        figure.savefig(io.BytesIO(), format="png", dpi=20)
    assert all("NaN" in " ".join(texts(ax)) for ax in figure.axes)


def test_a_view_that_does_not_fit_says_why_and_names_those_that_do():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "relu"), layers.Dense(1)])
    model.compile(loss="mse")
    x = np.hstack([X, X[:, :1]])
    with pytest.raises(ValueError) as raised:
        ls.Replay(model=model, data=(x, X[:, 0])).draw(["weights", "boundary"])
    assert str(raised.value) == (
        "The view 'boundary' does not fit this model: it needs a model with two inputs, and this "
        "one has 3. The views that fit: features, example_losses, weights, preactivations, "
        "activations, gradients."
    )
    with pytest.raises(ValueError, match=r"needs examples.*that fit: weights\.$"):
        ls.Replay(model=model).draw("activations")
    with pytest.raises(ValueError, match="'head' matches no layer with weights: 'dense"):
        ls.Replay(model=model).draw("weights:head")


def test_a_gif_has_a_frame_for_each_step_like_the_figure(replay, tmp_path):
    shares, views = [], ["boundary", "loss"]
    with quiet():
        path = replay.animate(
            views, tmp_path / "new/run.gif", fps=5, dpi=50, progress=shares.append
        )
    with Image.open(path) as gif:
        frames = [
            (np.array(f.convert("RGB"), int), dict(f.info)) for f in ImageSequence.Iterator(gif)
        ]
    assert [info["duration"] for _, info in frames] == [200, 200, 200, 1500]
    assert shares == sorted(shares) and shares[-1] == 1
    replay.draw(views, STEP).savefig(tmp_path / "still.png", dpi=50)
    with Image.open(tmp_path / "still.png") as still:
        errors = [np.abs(f - np.array(still.convert("RGB"))).mean() for f, _ in frames]
    assert np.argmin(errors) == 2 and errors[2] < 1
    assert all((frame[0, 0] == 255).all() for frame, _ in frames)


@pytest.mark.parametrize("source", ["extra", "PATH"])
def test_an_mp4_with_ffmpeg_from_either_source(replay, tmp_path, monkeypatch, source):
    video = pytest.importorskip("imageio_ffmpeg")
    ffmpeg = video.get_ffmpeg_exe()
    monkeypatch.setenv("PATH", str(tmp_path))
    if source == "PATH":
        (tmp_path / "ffmpeg").symlink_to(ffmpeg)
        monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    path = replay.animate("weights", tmp_path / "-a b:c.mp4", steps=[0, 6, 18], fps=2.5, dpi=31)
    about, *frames = video.read_frames(str(path))
    assert (len(frames), about["fps"], about["size"]) == (3, 2.5, (132, 132))  # from 133


def test_a_failure_of_ffmpeg_is_reported_and_leaves_no_file(replay, tmp_path, monkeypatch):
    (tmp_path / "ffmpeg").write_text("#!/bin/sh\necho No space left >&2\nexit 1\n")
    (tmp_path / "ffmpeg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(OSError, match="ffmpeg failed: No space left"):
        replay.animate("weights", tmp_path / "out/a.mp4", steps=[0, 18])
    assert not list((tmp_path / "out").iterdir())


def test_wrong_arguments_are_refused_and_write_nothing(replay, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    for views, name, options, message in [
        ("boundry", "a.gif", {}, "Did you mean 'boundary'"),
        ([], "a.gif", {}, "Name 1 to 12 views"),
        ("loss", "a.avi", {}, r"must end in one of \.gif, \.mp4"),
        ("loss", "a.mp4", {}, r"needs ffmpeg.*\[video\].*PATH"),
        ("loss", "a.gif", {"steps": []}, "1 to 500"),
        ("loss", "a.gif", {"steps": [5]}, "no snapshot at step 5"),
        ("loss", "a.gif", {"dpi": 5000}, "at most 400"),
        ("loss", "a.gif", {"fps": 0}, "fps must be"),
        ("metric:f1", "a.gif", {}, "has no 'f1'. There are: .*'accuracy'"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.animate(views, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
