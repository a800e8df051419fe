"""Small runs with snapshots, and what their models really were along the way."""

from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

import tb_layerstats as ls

N, BATCH = 96, 16
_rng = np.random.default_rng(0)
X = _rng.normal(size=(N, 2)).astype("float32")
Y = (X[:, 0] + X[:, 1] ** 2 + 0.3 * _rng.normal(size=N) > 0.7).astype("int32")


def classifier(width=8, activation="tanh"):
    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(width, activation, name="wide"),
            layers.Dense(2, "tanh", name="narrow"),
            layers.Dense(1, "sigmoid", name="out"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    return model


class Scale(layers.Layer):
    """Not registered with Keras."""

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="ones", name="gain")

    def call(self, x):
        return x * self.gain


class Late(keras.Model):
    """Has no weights before its first batch, and Keras cannot rebuild it."""

    def __init__(self, hidden):
        super().__init__()
        self.hidden = layers.Dense(hidden, "relu")
        self.out = layers.Dense(1, "sigmoid")
        self.compile("adam", "binary_crossentropy")

    def call(self, x):
        return self.out(self.hidden(x))


def late():
    return Late(4)


def fit(model, path, *callbacks, epochs=2, observe=(), **options):
    """Six steps an epoch."""
    stats = ls.LayerStats(path, write_graph=False, snapshots=True, **dict(observe))
    options = {"batch_size": BATCH, "epochs": epochs, "verbose": 0, **options}
    return model.fit(X, Y, callbacks=[*callbacks, stats], **options)


@dataclass
class Run:
    path: object
    weights: dict
    predictions: dict
    logs: dict

    def forward(self, step, x=X):
        """Each layer's (pre-activation, activation), in NumPy."""
        w = self.weights[step]
        first = x @ w[0] + w[1]
        second = np.tanh(first) @ w[2] + w[3]
        third = np.tanh(second) @ w[4] + w[5]
        return {
            "wide": (first, np.tanh(first)),
            "narrow": (second, np.tanh(second)),
            "out": (third, 1 / (1 + np.exp(-third))),
        }

    def probabilities(self, step, x=X):
        return self.forward(step, x)["out"][1].ravel().astype(np.float64)

    def losses(self, step, x=X, y=Y):
        p = self.probabilities(step, x)
        return -np.log(np.where(y, p, 1 - p))


def train(path):
    """Steps 0, 6, 12 and 18."""
    model, run = classifier(), Run(path, {}, {}, {})

    def keep(epoch, logs):
        step = 6 * (epoch + 1)
        run.weights[step], run.logs[step] = model.get_weights(), dict(logs)
        run.predictions[step] = model(X).numpy()

    keep(-1, {})
    keeper = keras.callbacks.LambdaCallback(on_epoch_end=keep)
    fit(model, path, keeper, epochs=3, validation_data=(X[:32], Y[:32]), observe={"data": (X, Y)})
    return run


def contents(path):
    return {file.name: file.read_bytes() for file in (path / "snapshots").iterdir()}
