"""Reported bugs in the layers of Keras programs, each with its mended twin."""

import keras
import numpy as np
from keras import layers, ops

from benchmarks.reports.catalog import report
from benchmarks.reports.data import (
    column,
    digits,
    one_hot,
    segments,
    sentences,
    series,
    split,
)
from benchmarks.reports.errors import class_error, squared_error
from benchmarks.reports.keras_parts import (
    SPARSE,
    adam,
    fit,
    mlp,
    stack,
)
from benchmarks.reports.keras_setups import small_unet


@report("https://github.com/equinor/gordo/pull/346", "exploding_gradient", "nonfinite")
def relu_in_an_lstm(run, fixed):
    """With ReLU in place of tanh, nothing bounds an LSTM's state, and it overflows."""
    data = series(run.seed, 40).inputs(lambda x: 3 * x + 3)
    model = stack((40, 1), layers.LSTM(16, "tanh" if fixed else "relu"), layers.Dense(1))  # fault
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    return squared_error(fit(run, model, "mse", optimizer, data, 4), data.val_y)


@report("https://github.com/keras-team/keras-io/issues/2044", "not_learning")
def padding_not_masked(run, fixed):
    """An LSTM reads a long run of unmasked padding after each text, and forgets the text."""
    data = sentences(run.seed, 60).targets(column)
    embedding = layers.Embedding(21, 8, mask_zero=fixed)  # fault
    parts = embedding, layers.LSTM(8), layers.Dense(1, "sigmoid")
    outputs = fit(run, stack((60,), *parts), "binary_crossentropy", "adam", data, 4)
    return class_error(outputs, data.val_y)


@report("https://github.com/keras-team/keras/issues/10666", "train_eval_gap")
def moving_statistics_lag(run, fixed):
    """At the default momentum, batch normalization's moving statistics trail far behind."""
    data, parts = digits(run.seed).inputs(lambda x: 0.3 + 0.4 * x), []
    for _ in range(3):
        norm = layers.BatchNormalization(momentum=0.9 if fixed else 0.99)  # fault
        parts += [layers.Dense(32), norm, layers.ReLU()]
    model = stack((64,), *parts, layers.Dense(10, "softmax"))
    outputs = fit(run, model, SPARSE, adam(0.01), data, 7, batch_size=128)
    return class_error(outputs, data.val_y)


@report(
    "https://github.com/keras-team/keras-applications/issues/168", "not_optimized", "no_gradient"
)
def layers_inside_a_lambda(run, fixed):
    """The body is called from a `Lambda`, which hides its weights from the optimizer."""
    data, body = digits(run.seed), mlp(64, 8)
    wrapped = body if fixed else layers.Lambda(lambda x: body(x), output_shape=(8,))  # fault
    model = stack((64,), wrapped, layers.Dense(10, "softmax"))
    return class_error(fit(run, model, SPARSE, adam(), data), data.val_y)


@report("https://github.com/zhixuhao/unet/issues/98")
def unet_without_normalization(run, fixed):
    """A U-Net with no batch normalization predicts black masks for images of low contrast."""

    def activate():
        return [layers.ReLU(), *[layers.BatchNormalization(momentum=0.9)] * fixed]  # fault

    data = segments(run.seed, (8, 8, 1)).inputs(lambda x: 0.6 + 0.1 * x)
    outputs = fit(run, small_unet(activate), "binary_crossentropy", adam(1e-3), data, 5)
    return class_error(outputs, data.val_y)


@report("https://github.com/ibab/tensorflow-wavenet/pull/88", "future_leak")
def wavenet_sees_the_next_sample(run, fixed):
    """A WaveNet's 1 × 1 convolutions are made two wide, and so take in the next sample."""
    hops = np.random.default_rng(run.seed).choice([1, 2, 5], (1280, 13), p=[0.8, 0.1, 0.1])
    waves = (hops.cumsum(1) + np.arange(1280)[:, None]) % 10
    data, samples = split(one_hot(waves), waves[:, 1:]), keras.Input((None, 10))
    x, skips = layers.Conv1D(16, 2, padding="causal")(samples), []
    for rate in 1, 2:
        convolution = layers.Conv1D(32, 2, padding="causal", dilation_rate=rate)
        signal, gate = ops.split(convolution(x), 2, axis=-1)
        gated = ops.tanh(signal) * ops.sigmoid(gate)
        skips.append(layers.Conv1D(16, 1 if fixed else 2, padding="same")(gated))  # fault
        x = x + skips[-1]
    model = keras.Model(samples, layers.Dense(10, "softmax")(ops.relu(skips[0] + skips[1])))
    fit(run, keras.Model(samples, model.output[:, :-1]), SPARSE, adam(0.01), data)
    # As in generation, the sample to predict is not there yet.
    return class_error(np.asarray(model(data.val_x[:, :-1]))[:, -1], data.val_y[:, -1])


@report("https://github.com/keras-team/keras/issues/13891", "dead_units", "collapsed")
def few_relus_give_a_constant(run, fixed):
    """A regression through a few ReLU units predicts a constant, and works with tanh."""
    x = np.random.default_rng(run.seed).random((1600, 60))
    data = split(x, column(x[:, 0] - x[:, 1]))
    model = stack((60,), layers.Dense(3, "tanh" if fixed else "relu"), layers.Dense(1))  # fault
    return squared_error(fit(run, model, "mse", adam(0.03), data), data.val_y)
