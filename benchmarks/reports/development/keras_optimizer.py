"""Reported bugs in the optimizer of Keras programs, each with its mended twin."""

import keras
import numpy as np
from keras import layers, ops

from benchmarks.reports.catalog import report
from benchmarks.reports.data import (
    column,
    digits,
    segments,
    split,
    two_classes,
)
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.keras_parts import (
    SPARSE,
    adam,
    cnn,
    fit,
    mlp,
)
from benchmarks.reports.keras_setups import small_unet


@report("https://github.com/geifmany/cifar-vgg/issues/1", "update_too_large")
def momentum_at_a_high_rate(run, fixed):
    """SGD with momentum runs at so high a rate that a convolutional network never learns."""
    data = digits(run.seed, (8, 8, 1)).inputs(lambda x: (x - 0.3) / 0.38)
    optimizer = keras.optimizers.SGD(0.01 if fixed else 0.5, momentum=0.9, nesterov=True)  # fault
    return class_error(fit(run, cnn(), SPARSE, optimizer, data), data.val_y)


@report("https://github.com/keras-team/keras/pull/18722", "update_too_small")
def decay_over_an_unknown_length(run, fixed):
    """A generator's cardinality is negative, and a decay over that many steps starts at its end."""

    # Keras now refuses such a length, so this schedule computes what its own once did.
    class Cosine(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            length = 6.0 * (44 if fixed else -2)  # fault
            return 2e-3 * (
                1 + ops.cos(np.pi * ops.minimum(ops.cast(step, "float32"), length) / length)
            )

    data = digits(run.seed)
    return class_error(fit(run, mlp(64, 10, "softmax"), SPARSE, adam(Cosine()), data), data.val_y)


@report("https://github.com/keras-team/keras/issues/3040", "update_too_large", "input_scale")
def line_fit_overshoots(run, fixed):
    """For inputs up to 200 the rate is too high, and each step of a line fit overshoots further."""
    x = column(np.random.default_rng(run.seed).permutation(200))
    data, optimizer = split(x, 2 * x), keras.optimizers.SGD(1e-5 if fixed else 1e-3)  # fault
    outputs = fit(run, mlp(1, 1, None, ()), "mse", optimizer, data, 4, batch_size=2)
    return squared_error(outputs, data.val_y)


@report("https://github.com/tensorflow/tensorflow/issues/34380", "update_too_small")
def adadelta_at_its_default(run, fixed):
    """An autoencoder barely moves under Adadelta's defaults, and learns under Adam."""
    data, model = digits(run.seed).with_inputs_as_targets(), mlp(64, 64, "sigmoid", (32,))
    optimizer = adam(0.01) if fixed else "adadelta"  # fault
    outputs = fit(run, model, "binary_crossentropy", optimizer, data)
    return squared_error(outputs, data.val_y)


@report("https://github.com/keras-team/keras/issues/2711", "update_too_small")
def rate_too_low(run, fixed):
    """The learning rate is too low for the loss to move."""
    data, optimizer = two_classes(run.seed), keras.optimizers.SGD(0.1 if fixed else 1e-4)  # fault
    outputs = fit(run, mlp(64, 1, "sigmoid"), "binary_crossentropy", optimizer, data)
    return class_error(outputs, data.val_y)


@report("https://github.com/keras-team/keras/issues/4066", "update_too_large")
def adam_locks_on_one_class(run, fixed):
    """Adam runs far above its default rate, and the network ends up predicting one class."""
    data = digits(run.seed, (8, 8, 1))
    outputs = fit(run, cnn(), SPARSE, adam(1e-3 if fixed else 0.2), data)  # fault
    return class_error(outputs, data.val_y)


@report(
    "https://github.com/omoindrot/tensorflow-triplet-loss/issues/51",
    "update_too_large",
    "collapsed",
)
def hard_triplets_collapse(run, fixed):
    """At a high rate, the hardest triplets pull all embeddings to one point."""

    def loss(y, codes):
        squares = ops.sum((codes[:, None] - codes[None]) ** 2, axis=2)
        distances = ops.sqrt(squares + 1e-12)
        alike = ops.cast(ops.equal(y, ops.transpose(y)), "float32")
        nearest = ops.min(distances + 1e6 * alike, axis=1)
        return ops.relu(ops.max(distances * alike, axis=1) - nearest + 0.5)

    data, model = digits(run.seed), mlp(64, 16)
    codes = fit(run, model, loss, adam(1e-3 if fixed else 0.1), data.targets(column), 8)  # fault
    known = np.asarray(model(data.x))
    centers = np.stack([known[data.y == label].mean(0) for label in range(10)])
    return class_error(-((codes[:, None] - centers) ** 2).sum(2), data.val_y)


@report("https://github.com/jakeret/tf_unet/issues/244", "update_too_small")
def unet_under_plain_momentum(run, fixed):
    """A U-Net predicts black masks under SGD with momentum, and learns under Adam."""
    data, model = segments(run.seed, (8, 8, 1)), small_unet(lambda: [layers.ReLU()])
    optimizer = adam() if fixed else keras.optimizers.SGD(1e-3, momentum=0.2)  # fault
    return class_error(fit(run, model, "binary_crossentropy", optimizer, data), data.val_y)
