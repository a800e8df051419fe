"""Models that were first trained after the rules' thresholds had been set."""

import keras
import numpy as np
from keras import initializers, layers, ops, optimizers
from sklearn import datasets

from benchmarks.diagnosis.parts import (
    classifier,
    convolutions,
    digits,
    fit,
    hidden,
    houses,
    register,
    regressor,
    sentences,
)

CASES = {}
case = register(CASES)


def _tumours(scaled):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return ((x - x.mean(0)) / x.std(0) if scaled else x).astype("float32"), y


def _binary(body):
    return keras.Sequential([keras.Input((30,)), *body, layers.Dense(1, "sigmoid", name="out")])


@case("saturated_units", "h0")
def raw_features_sigmoid(log_dir):
    """Raw tumour measurements, sigmoid"""
    fit(log_dir, _binary(hidden(2, "sigmoid")), _tumours(False), "sgd", "binary_crossentropy", 12)


@case("exploding_gradient", "h0")
def raw_features_relu(log_dir):
    """Inputs scaled by 1,000, ReLU regression"""
    x, y = houses()
    fit(log_dir, regressor(hidden()), (1000 * x, y), loss="mse")


@case("vanishing_gradient", "conv0")
def deep_sigmoid_cnn(log_dir):
    """10 sigmoid convolutions, SGD with momentum"""
    body = [
        layers.Conv2D(8, 3, padding="same", activation="sigmoid", name=f"conv{i}")
        for i in range(10)
    ]
    model = classifier([*body, layers.Flatten()], (8, 8, 1))
    fit(log_dir, model, digits(8, 8, 1), optimizers.SGD(0.01, 0.9), epochs=4)


@case("exploding_gradient", "h0")
def deep_batch_norm(log_dir):
    """50 batch-normalized layers without residual connections"""
    blocks = [(dense, layers.BatchNormalization()) for dense in hidden(50, width=24)]
    fit(log_dir, classifier([x for block in blocks for x in block]), None, "adam", epochs=4)


@case("update_too_large")
def lstm_too_fast(log_dir):
    """LSTM, Adam at 2"""
    model = classifier([layers.LSTM(24), *hidden(1)], (8, 8))
    fit(log_dir, model, digits(8, 8), optimizers.Adam(2.0))


@case("update_too_small")
def clipped_to_nothing(log_dir):
    """CNN, gradients clipped to a norm of 1e-4"""
    sgd = optimizers.SGD(0.05, global_clipnorm=1e-4)
    fit(log_dir, classifier(convolutions(), (8, 8, 1)), digits(8, 8, 1), sgd)


@case("dead_units", "out")
def relu_output(log_dir):
    """A ReLU output, targets that are mostly negative"""
    x, y = houses()
    model = keras.Sequential([keras.Input((16,)), *hidden(), layers.Dense(1, "relu", name="out")])
    fit(log_dir, model, (x, y - 4), optimizers.Adam(0.01), "mse")


@case("symmetric_init", "conv0")
def constant_cnn(log_dir):
    """Three convolutions that start at 0.1, tanh"""
    options = {"activation": "tanh", "kernel_initializer": initializers.Constant(0.1)}
    body = [layers.Conv2D(8, 2, name=f"conv{i}", **options) for i in range(3)]
    fit(log_dir, classifier([*body, layers.Flatten()], (8, 8, 1)), digits(8, 8, 1), "sgd")


@case("no_gradient", "side")
def argmax_branch(log_dir):
    """One branch passes through `argmax`"""
    inputs = keras.Input((64,))
    choice = ops.one_hot(ops.argmax(layers.Dense(4, name="side")(inputs), -1), 4)
    x = layers.Concatenate()([layers.Dense(32, "relu")(inputs), choice])
    fit(log_dir, keras.Model(inputs, layers.Dense(10, "softmax")(x)))


@case()
def scaled_features(log_dir):
    """Standardized tumour measurements, dropout, L2"""
    body = [*hidden(2, kernel_regularizer="l2"), layers.Dropout(0.3)]
    fit(log_dir, _binary(body), _tumours(True), "rmsprop", "binary_crossentropy", 40)


@case()
def autoencoder(log_dir):
    """An autoencoder with a code of 4 tanh units"""
    body = [layers.Dense(n, f) for n, f in [(32, "relu"), (4, "tanh"), (32, "relu"), (64, None)]]
    x = digits()[0]
    fit(log_dir, keras.Sequential([keras.Input((64,)), *body]), (x, x), "nadam", "mse", 15)


@case()
def separable_cnn(log_dir):
    """Separable convolutions with batch normalization and ReLU6, raw pixels"""
    x, y = digits(8, 8, 1)
    body = []
    for _ in range(4):
        body += [layers.SeparableConv2D(16, 3, padding="same", use_bias=False)]
        body += [layers.BatchNormalization(), layers.ReLU(6)]
    model = classifier([*body, layers.GlobalAveragePooling2D()], (8, 8, 1))
    fit(log_dir, model, (255 * x, y), optimizers.SGD(0.1, 0.9), epochs=6)


@case()
def bidirectional_gru(log_dir):
    """Embedding and bidirectional GRU, Adagrad"""
    body = [layers.Embedding(5000, 16), layers.Bidirectional(layers.GRU(12))]
    fit(log_dir, classifier(body, (12,), 2), sentences(5000), optimizers.Adagrad(0.1), epochs=5)


@case()
def deep_selu(log_dir):
    """25 SELU layers, plain SGD at 0.001"""
    body = hidden(25, "selu", kernel_initializer="lecun_normal")
    fit(log_dir, classifier(body), optimizer=optimizers.SGD(1e-3))


@case()
def low_rank_adapters(log_dir):
    """Low-rank adapters on a trained model"""
    model = classifier(hidden())
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*digits(), epochs=2, verbose=0)
    for layer in model.layers:
        layer.enable_lora(2)
    fit(log_dir, model)


@case()
def recommender(log_dir):
    """Matrix factorization"""
    ids = keras.Input((2,), dtype="int32")
    user, item = (layers.Embedding(60, 8)(ids[:, i]) for i in range(2))
    model = keras.Model(ids, layers.Dot(1)([user, item]))
    pairs, tastes = np.random.randint(60, size=(1760, 2)), np.random.normal(size=(2, 60, 2))
    ratings = (tastes[0][pairs[:, 0]] * tastes[1][pairs[:, 1]]).sum(axis=1, keepdims=True)
    fit(log_dir, model, (pairs, ratings), optimizers.Adam(0.02), "mse")


@case()
def rare_class(log_dir):
    """One example in 50 is positive, Lion"""
    x, y = digits()
    labels = ((y == 3) & (np.arange(len(y)) < 350)).astype(int)
    fit(log_dir, classifier(hidden(3, "gelu"), classes=2), (x, labels), optimizers.Lion(3e-4))
