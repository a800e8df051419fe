"""Reported bugs in the loss of Keras programs, each with its mended twin."""

import keras
import numpy as np
from keras import layers, ops

from benchmarks.reports.catalog import report
from benchmarks.reports.data import (
    column,
    digits,
    one_hot,
    pairs,
    regression,
    segments,
    several_labels,
    split,
    two_classes,
)
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.keras_parts import (
    adam,
    cnn,
    contrastive,
    fit,
    mlp,
    siamese,
    variational,
)


@report("https://github.com/keras-team/keras/issues/500", "output_mismatch")
def softmax_of_one_unit(run, fixed):
    """The output is a softmax over one unit, which is always 1."""
    data = regression(run.seed).targets(lambda y: 0.5 + y / 10)
    model = mlp(8, 1, "sigmoid" if fixed else "softmax")  # fault
    return squared_error(fit(run, model, "mse", adam(), data), data.val_y)


@report("https://github.com/tensorflow/docs/pull/2102", "output_mismatch")
def logits_taken_for_probabilities(run, fixed):
    """The last layer gives logits, and the loss is not told so."""
    data = digits(run.seed)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=fixed)  # fault
    return class_error(fit(run, mlp(64, 10), loss, adam(), data), data.val_y)


@report("https://github.com/sounakdey/SigNet/issues/1", "nonfinite")
def distance_of_equal_images(run, fixed):
    """An unlike pair happens to have equal embeddings, and the root of 0 has no finite slope."""
    data = pairs(run.seed)
    data.x[np.flatnonzero(data.y == 0)[0]] = data.x[0, 0]
    distances = fit(run, siamese(1e-7 if fixed else 0), contrastive, adam(), data)  # fault
    return class_error(1 - distances, data.val_y)


@report("https://github.com/tensorflow/tensorflow/issues/28901", "shape_mismatch")
def flat_targets_in_a_custom_loss(run, fixed):
    """A hand-written loss subtracts outputs of shape (n, 1) from targets of shape (n,)."""

    class Net(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(((y[:, None] if fixed else y) - y_pred) ** 2)  # fault

    data = regression(run.seed).targets(np.ravel)
    model = Net([keras.Input((8,)), layers.Dense(32, "relu"), layers.Dense(1)])
    return squared_error(fit(run, model, None, adam(), data), data.val_y)


@report("https://github.com/keras-team/keras/issues/17029", "output_mismatch")
def categorical_loss_on_one_unit(run, fixed):
    """Categorical cross-entropy over a single output is zero whatever the model says."""
    data = two_classes(run.seed)
    loss = f"{'binary' if fixed else 'categorical'}_crossentropy"  # fault
    return class_error(fit(run, mlp(64, 1, "sigmoid"), loss, adam(), data), data.val_y)


@report("https://github.com/mkocabas/focal-loss-keras/issues/17", "nonfinite")
def focal_log_of_zero(run, fixed):
    """A focal loss takes the logarithm of a probability that has rounded to zero."""

    def loss(y, chance):
        floor = 1e-7 if fixed else 0.0  # fault
        positive = y * (1 - chance) ** 2 * ops.log(chance + floor)
        return -positive - (1 - y) * chance**2 * ops.log(1 - chance + floor)

    data = digits(run.seed).inputs(lambda x: 4 * x).targets(lambda y: column(y % 2))
    model = mlp(64, 1, "sigmoid", (64, 64, 64))
    return class_error(fit(run, model, loss, adam(0.02), data, 10), data.val_y)


@report("https://github.com/AppliedDataSciencePartners/WorldModels/issues/12", "collapsed")
def posterior_collapses(run, fixed):
    """A VAE averages its error over the pixels, so the divergence wins and the code goes unused."""

    def loss(x, output):
        return 10 * (ops.sum if fixed else ops.mean)((x - output) ** 2, axis=1)  # fault

    data = digits(run.seed).with_inputs_as_targets()
    return squared_error(fit(run, variational(), loss, adam(), data, 8), data.val_y)


@report(
    "https://github.com/keras-team/keras/issues/13006",
    "shape_mismatch",
    "output_mismatch",
    "bad_targets",
)
def one_hot_labels_for_one_unit(run, fixed):
    """The labels come as two one-hot columns, and one sigmoid unit is compared with both."""

    # Keras now refuses these shapes, so the loss broadcasts as its own once did.
    def loss(y, chance):
        return -ops.mean(y * ops.log(chance + 1e-7) + (1 - y) * ops.log(1 - chance + 1e-7), axis=-1)

    truth = two_classes(run.seed)
    data = truth if fixed else truth.targets(lambda y: np.hstack([1 - y, y]))  # fault
    return class_error(fit(run, mlp(64, 1, "sigmoid"), loss, adam(), data), truth.val_y)


@report("https://github.com/keras-team/keras/issues/108", "output_mismatch")
def tanh_for_a_sum(run, fixed):
    """A regression ends in tanh, and the sums that it should predict go beyond 1."""
    x = np.random.default_rng(run.seed).uniform(0, 2, (1600, 2))
    data, model = split(x, column(x.sum(1))), mlp(2, 1, None if fixed else "tanh", ())  # fault
    optimizer = keras.optimizers.RMSprop(0.02)
    return squared_error(fit(run, model, "mae", optimizer, data), data.val_y)


@report("https://github.com/keras-team/keras/issues/741", "output_mismatch", "bad_targets")
def softmax_for_several_labels(run, fixed):
    """An example can have several labels, but a softmax makes them share a probability of 1."""
    data, model = several_labels(run.seed), mlp(64, 4, "sigmoid" if fixed else "softmax")  # fault
    loss = f"{'binary' if fixed else 'categorical'}_crossentropy"  # fault
    return class_error(fit(run, model, loss, adam(), data), data.val_y)


@report("https://github.com/keras-team/keras/issues/8993")
def loss_arguments_swapped(run, fixed):
    """A smoothed cross-entropy passes the outputs as the targets, and the targets as outputs."""

    def entropy(y, chances):
        return ops.categorical_crossentropy(*((y, chances) if fixed else (chances, y)))  # fault

    def loss(y, chances):
        return 0.9 * entropy(y, chances) + 0.1 * entropy(ops.ones_like(chances) / 10, chances)

    data = digits(run.seed, (8, 8, 1))
    return class_error(fit(run, cnn(), loss, adam(0.01), data.targets(one_hot)), data.val_y)


@report("https://github.com/kvfrans/variational-autoencoder/issues/5", "nonfinite")
def epsilon_lost_beside_one(run, fixed):
    """A VAE guards its logarithms with 1e-8, which float32 loses when it is added to 1."""

    def loss(x, chance):
        floor = 1e-6 if fixed else 1e-8  # fault
        terms = x * ops.log(floor + chance) + (1 - x) * ops.log(floor + 1 - chance)
        return -ops.sum(terms, axis=1)

    masks = segments(run.seed, (64,))
    data = masks._replace(x=masks.y, val_x=masks.val_y)
    return squared_error(fit(run, variational(), loss, adam(0.01), data, 12), data.val_y)


@report(
    "https://stats.stackexchange.com/revisions/2bda6552-783b-4fb7-ba2b-a03d2266e69b/view-source",
    "output_mismatch",
)
def majority_vote_through_a_softmax(run, fixed):
    """A network for the majority of some bits ends in a softmax over its one unit."""
    bits = np.random.default_rng(run.seed).random((1600, 11)) < 0.5
    data = split(bits, column(bits.sum(1) > 5))
    model = mlp(11, 1, "sigmoid" if fixed else "softmax", (10,))  # fault
    optimizer = keras.optimizers.RMSprop(0.01)
    return class_error(fit(run, model, "binary_crossentropy", optimizer, data, 8), data.val_y)
