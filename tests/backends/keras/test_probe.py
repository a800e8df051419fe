"""The probe computes what `predict` does, on data as `fit()` takes it, in a step's memory."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers
from sklearn.metrics import average_precision_score

import tb_layerstats as ls
from tb_layerstats.storage.logdir import load_folder
from tests.backends.keras.models import BATCH, IMAGES, LONG, N, X, Y, fit, reset, stack
from tests.support import Table, quiet


class OwnPooling(layers.Layer):
    def call(self, x):
        return tf.reduce_mean(x, [1, 2])


@pytest.mark.parametrize(
    "pooling", [pytest.param(layers.GlobalAveragePooling2D, marks=LONG), OwnPooling]
)
def test_half_precision_sums_are_as_exact_as_under_xla(pooling, tmp_path):
    images = np.random.default_rng(0).uniform(1, 2, (8, 96, 96, 2)).astype("float32")
    model = stack(pooling(name="pool", dtype="mixed_float16"), shape=(96, 96, 2), jit_compile=True)
    with quiet():
        fit(model, ls.LayerStats(tmp_path), x=images, y=Y[:8], epochs=1)
    assert Table(tmp_path)[1, "pool", "output", "activation_mean"] == pytest.approx(1.5, abs=5e-3)


def test_a_grouped_convolution(tmp_path):
    convolution = layers.Conv2D(6, 3, groups=3, name="conv")
    model = stack(convolution, layers.Flatten(), shape=(8, 8, 3))
    with quiet():
        fit(model, ls.LayerStats(tmp_path), x=IMAGES, y=Y, epochs=1)
    right = convolution(IMAGES).numpy().std()
    assert Table(tmp_path)[6, "conv", "output", "activation_std"] == pytest.approx(right, 1e-4)


@pytest.mark.parametrize(
    "kind", [pytest.param("one-hot", marks=LONG), "sparse", pytest.param("multilabel", marks=LONG)]
)
def test_channels_first_units_and_classes(kind, tmp_path):
    reset()
    images = IMAGES.transpose(0, 3, 1, 2)[..., :5]
    classes = images.argmax(axis=1)
    one_hot = np.eye(3, dtype="float32")[classes]
    first = {"data_format": "channels_first"}
    model = keras.Sequential(
        [
            keras.Input((3, 8, 5)),
            layers.Conv2D(
                4, 1, bias_initializer=lambda *_, **__: tf.constant([-99.0, 3, 3, 3]), **first
            ),
            layers.ReLU(name="relu"),
            layers.Conv2D(3, 1, **first),
            layers.Activation("sigmoid", name="out")
            if kind == "multilabel"
            else layers.Softmax(axis=1, name="out"),
        ]
    )
    loss, y = keras.losses.CategoricalCrossentropy(axis=1), one_hot.transpose(0, 3, 1, 2)
    if kind == "sparse":
        y = classes

        def loss(labels, scores):
            scores = tf.transpose(scores, (0, 2, 3, 1))
            return keras.losses.sparse_categorical_crossentropy(labels, scores)

    model.compile(keras.optimizers.Adam(0.05), "bce" if kind == "multilabel" else loss)
    fit(model, ls.LayerStats(tmp_path), x=images, y=y, validation_data=(images, y))
    table = Table(tmp_path)
    assert table[0, "relu", "output", "dead_fraction"] == 0.25
    scores = model.predict(images, verbose=0).transpose(0, 2, 3, 1)
    right = average_precision_score(one_hot.reshape(-1, 3), scores.reshape(-1, 3))
    for statistic in ("average_precision", "val_average_precision"):
        assert table[12, "out", "output", statistic] == pytest.approx(right, abs=1e-3)


class Sizes(layers.Layer):
    """Notes the size of each batch that it meets outside training."""

    seen = []  # noqa: RUF012

    def call(self, x, training=False):
        if training:
            return x
        note = lambda value: Sizes.seen.append(len(value)) or np.int32(0)  # noqa: E731
        return x + tf.cast(tf.reshape(tf.numpy_function(note, [x], tf.int32), []), x.dtype)


@pytest.mark.parametrize("length", [512, pytest.param(None, marks=LONG)])
@pytest.mark.parametrize("given", [False, pytest.param(True, marks=LONG)])
def test_attention_never_sees_more_examples_at_once_than_in_training(length, given, tmp_path):
    x = np.zeros((12, 512, 4), "float32")
    inputs = keras.Input((length, 4))
    attended = layers.MultiHeadAttention(4, 2)(*[Sizes()(inputs)] * 2)
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(attended))
    model.compile("sgd", "mse")
    Sizes.seen.clear()
    fit(
        model,
        ls.LayerStats(tmp_path, data=x if given else None),
        x=x,
        y=x[:, 0],
        batch_size=2,
        epochs=1,
    )
    assert 0 < max(Sizes.seen) <= 2
    assert Table(tmp_path)[6, "", "", "probe_size"] == 12


def test_a_small_model_takes_the_whole_probe_at_once(tmp_path):
    Sizes.seen.clear()
    fit(stack(Sizes()), ls.LayerStats(tmp_path), epochs=1)
    assert max(Sizes.seen) == N > BATCH


def two_inputs():
    inputs = [keras.Input((2,)), keras.Input((4,))]
    return keras.Model(inputs, layers.Dense(1, name="out")(layers.Concatenate()(inputs)))


class SparseOnly(layers.Layer):
    def call(self, x):
        return tf.sparse.sparse_dense_matmul(x, tf.ones((6, 1)))

    def compute_output_spec(self, x):
        return keras.KerasTensor((None, 1))


def one_input(*hidden, **options):
    return keras.Sequential([keras.Input((6,), **options), *hidden, layers.Dense(1, name="out")])


MIXED = pd.DataFrame(np.float64(X)).astype({0: bool, 1: int})
FORMS = {
    "a list of inputs": (two_inputs, [X[:, :2], X[:, 2:]]),
    "a table of mixed types": (one_input, MIXED),
    "a SciPy matrix": (lambda: one_input(SparseOnly(), sparse=True), scipy.sparse.csr_matrix(X)),
    "a tensor of float64": (one_input, tf.constant(X, tf.float64)),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_is_taken_as_fit_takes_it(form, tmp_path):
    make, x = FORMS[form]
    model = make()
    model.compile("sgd", "mse")
    with quiet():
        fit(model, ls.LayerStats(tmp_path, data=x), x=x, y=X[:, 0], epochs=1)
    right = model.predict(x, verbose=0).mean()
    assert Table(tmp_path)[6, "out", "output", "activation_mean"] == pytest.approx(right, abs=1e-5)


def test_examples_with_an_unknown_label_count_only_for_what_needs_no_label(tmp_path):
    labels, known = np.where(np.arange(N) % 4, Y % 2, -1), np.arange(N) % 4 > 0
    model = stack()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
    with quiet():
        fit(model, ls.LayerStats(tmp_path), x=X, y=labels, epochs=1)
    table, hidden = Table(tmp_path), model.layers[0](X).numpy()
    estimator, share = ls.estimators.Adaptive(), labels[known].mean()
    assert table[6, "hidden", "output", "info_xt"] == pytest.approx(estimator(hidden)[0], 1e-4)
    right = estimator(hidden[known], labels[known])[1]
    assert table[6, "hidden", "output", "info_ty"] == pytest.approx(right, abs=1e-4)
    entropy = -share * np.log2(share) - (1 - share) * np.log2(1 - share)
    assert table[6, "", "", "label_entropy"] == pytest.approx(entropy)


def test_soft_targets_without_precision_recall_get_a_note(tmp_path):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(2, "sigmoid")])
    model.compile("sgd", "binary_crossentropy")
    fit(model, ls.LayerStats(tmp_path), x=X, y=IMAGES[:, 0, :2, 0], epochs=1)
    assert not Table(tmp_path).tensors("average_precision")
    assert "Precision-recall is absent" in load_folder(str(tmp_path / "train")).moments[-1].notes[0]
