"""The table of models, data and ways to compile that `test_models.py` runs on every engine."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD, Adam, LossScaleOptimizer

import tb_layerstats as ls
from tests.backends.keras.models import (
    BACKEND,
    BATCH,
    IDS,
    IMAGES,
    LONG,
    LOSS,
    PADDED,
    STEPS,
    Batches,
    Classifier,
    N,
    Sampling,
    Subclassed,
    X,
    Y,
    batches,
    long_except_on,
    only_on,
    stack,
)
from tests.support import summaries

if BACKEND == "tensorflow":
    from tests.backends.tensorflow import models as tf_models

TENSORFLOW = only_on("tensorflow")


@dataclass
class Case:
    build: Callable
    expect: Callable
    """Checks what is special to the case, given the table of records."""
    data: Callable = lambda: {"shuffle": True}
    """Gives the arguments of `fit()`."""
    options: dict = field(default_factory=dict)
    """The callback's arguments."""
    x: object = None
    """The probe's inputs, to check the statistics of the output and of `layers` by hand."""
    layers: tuple = ()
    steps: tuple = (0, 6, 12)
    compile: dict = field(default_factory=dict)
    """Attributes of the model that the run by hand does without."""
    policy: str = "float32"
    rounding: float = 0.0
    """How far observing may move a weight."""
    rel: float | None = 1e-4
    """The tolerance of the statistics. With None there is no run by hand."""


CASES = []


def case(build=stack, marks=(), **fields):
    def register(expect):
        CASES.append(pytest.param(Case(build, expect, **fields), marks=marks, id=expect.__name__))

    return register


def compiled(model, loss=LOSS):
    model.compile("sgd", loss)
    return model


def arrays(x, y=Y):
    return {"data": lambda: {"x": x, "y": y, "shuffle": True}, "x": x}


def noisy():
    hidden = [
        layers.Dense(8, "relu", use_bias=False, name="hidden"),
        layers.Dropout(0.3, name="drop"),
        layers.BatchNormalization(name="norm"),
        Sampling(name="sample"),
    ]
    return stack(*hidden, optimizer="adam")


@case(
    noisy,
    data=lambda: {"batch_size": 20, "validation_split": 0.1, "shuffle": True},
    steps=(0, 5, 10),
)
def dropout_batch_normalisation_noise_and_a_partial_batch(table):
    assert table.layers("activation_mean") == ["hidden", "drop", "norm", "sample", "out"]
    assert ("norm", "moving_mean") in table.tensors("weight_norm")
    assert ("norm", "moving_mean") not in table.tensors("grad_norm")
    assert table[10, "", "", "probe_size"] == 86


def nested():
    def block(name, **options):
        return keras.Sequential([layers.Dense(6, "tanh", name="dense", **options)], name=name)

    x = keras.Input((6,))
    hidden = keras.Sequential([block("inner")], name="right")(block("left", trainable=False)(x))
    joined = layers.Concatenate(name="joined")([hidden, x])
    return compiled(keras.Model(x, layers.Dense(3, "softmax", name="out")(joined)))


@case(
    nested, long_except_on("tensorflow"), x=X, layers=("left/dense", "right/inner/dense", "joined")
)
def nested_and_frozen_models_whose_layers_share_names(table):
    assert table.layers("weight_norm") == ["left/dense", "right/inner/dense", "out"]
    assert table.layers("grad_norm") == ["right/inner/dense", "out"]


@case(
    lambda: compiled(Subclassed()),
    long_except_on("tensorflow"),
    x=X,
    layers=("first", "twice", "norm"),
)
def subclassed_and_not_built(table):
    order = ["first", "twice", "twice#2", "norm", "out", "net"]
    assert table.layers("activation_mean") == order
    assert table.layers("average_precision") == ["net"]
    assert table[0, "norm", "moving_mean", "weight_norm"] == 0


@case(lambda: compiled(keras.Sequential([layers.Dense(3, "softmax", name="out")])), LONG, x=X)
def sequential_without_an_input(table):
    assert table[0, "out", "bias", "weight_norm"] == 0


def deep(optimizer):
    hidden = (layers.Dense(6, "tanh", name=name) for name in ("hidden", "b", "c", "d"))
    return stack(*hidden, optimizer=optimizer)


@case(lambda: deep("sgd"), long_except_on("jax"), options={"gradient_window": 4})
def small_variables_that_are_summed_as_stacks(table):
    assert table.over_time("window") == {6: 4, 12: 4}


@case(lambda: deep(LossScaleOptimizer(SGD(0.1, gradient_accumulation_steps=2))), LONG)
def stacks_with_loss_scaling_and_accumulation(table):
    assert table.layers("update_ratio") == ["hidden", "b", "c", "d", "out"]


WORDS = np.array([" ".join(f"w{i}" for i in row) for row in IDS], object)


def text():
    vocabulary = [f"w{i}" for i in range(20)]
    return stack(
        layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=7, name="tokens"),
        layers.Embedding(22, 4, name="embed"),
        layers.GlobalAveragePooling1D(name="pool"),
        shape=(),
        dtype="string",
    )


@case(text, [TENSORFLOW, LONG], **arrays(WORDS))
def strings(table):
    assert table.layers("activation_mean") == ["embed", "pool", "out"]


def embedding(rows):
    hidden = [layers.Embedding(rows, 4, name="embed"), layers.Flatten(name="flat")]
    return stack(*hidden, shape=(7,), dtype="int32")


@case(lambda: embedding(100), long_except_on("tensorflow"), layers=("embed",), **arrays(IDS))
def embedding_with_repeated_ids(table):
    assert table[12, "embed", "embeddings", "grad_snr"] > 0


@case(lambda: embedding(20_000), [TENSORFLOW, LONG], **arrays(IDS * 997))
def large_embedding(table):
    written = summaries(table.logdir)["train", "gradients/embed/embeddings"]
    assert [step for step, _ in written] == [6, 12]
    assert written[0][1][:, 2].sum() == 80_000


class Partly(layers.Layer):
    def build(self, shape):
        self.used, self.unused = (self.add_weight(shape=(), initializer="ones") for _ in range(2))

    def call(self, x):
        return x * self.used


@case(lambda: stack(Partly(name="partly")), [only_on("tensorflow", "torch"), LONG], x=X)
def an_unused_weight(table):
    assert len(table.tensors("weight_norm")) == 4
    assert [layer for layer, _ in table.tensors("grad_norm")] == ["partly", "out", "out"]


def recurrent():
    ids = keras.Input((7,), dtype="int32")
    embedded = layers.Embedding(20, 4, mask_zero=True, name="embed")(ids)
    lstm = layers.LSTM(5, return_sequences=True, return_state=True, dropout=0.2, name="lstm")
    sequence, *_ = lstm(embedded)
    attention = layers.MultiHeadAttention(2, 3, dropout=0.1, use_bias=False, name="attention")
    mixed, _ = attention(embedded, sequence, return_attention_scores=True)
    return compiled(keras.Model(ids, layers.Dense(3, "softmax", name="out")(mixed)))


@case(recurrent, LONG, rel=1e-3, layers=("embed",), **arrays(PADDED, IDS % 3))
def lstm_states_and_masked_attention(table):
    outputs = table.tensors("activation_mean")
    assert [t for layer, t in outputs if layer == "lstm"] == ["output", "output_1", "output_2"]
    assert [t for layer, t in outputs if layer == "attention"] == ["output", "output_1"]
    assert ("lstm", "output_2") not in table.tensors("saturated_fraction")
    assert table.tensors("info_xt") == outputs
    assert table.tensors("info_ty") == []


def stateful():
    hidden = layers.SimpleRNN(4, stateful=True, name="rnn")
    output = layers.Dense(3, "softmax", name="out")
    return compiled(keras.Sequential([keras.Input((6, 1), batch_size=BATCH), hidden, output]))


@case(stateful, long_except_on("tensorflow"), data=lambda: {"x": X[..., None], "y": Y})
def stateful_rnn(table):
    assert table.layers("info_xt") == ["rnn", "out"]


def several_outputs():
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    shared = layers.Dense(8, "tanh", name="shared")(layers.Concatenate(name="join")([a, b]))
    outputs = [
        layers.Dense(3, name="kind")(shared),
        layers.Dense(1, name="amount")(shared),
        layers.Dense(1, "sigmoid", name="flag")(shared),
    ]
    model = keras.Model({"a": a, "b": b}, outputs)
    logits = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return compiled(model, {"flag": "binary_crossentropy", "kind": logits, "amount": "mse"})


def named_data():
    x = {"a": X[:, :3], "b": X[:, 3:]}
    y = (Y, X[:, 0], np.float32(X[:, 1] > 0))
    return {"x": x, "y": y, "sample_weight": 1 + X[:, 2] ** 2, "validation_data": (x, y)}


@case(several_outputs, long_except_on("tensorflow"), data=named_data)
def dict_inputs_several_losses_and_sample_weights(table):
    assert sorted(table.layers("average_precision")) == ["flag", "kind"]
    for layer in ("flag", "kind"):
        on_probe = table[12, layer, "output", "average_precision"]
        assert table[12, layer, "output", "val_average_precision"] == pytest.approx(on_probe)


def two_inputs():
    inputs = [keras.Input((3,)), keras.Input((3,))]
    return compiled(keras.Model(inputs, keras.ops.softmax(layers.Dense(3)(sum(inputs))), name="m"))


@case(two_inputs, LONG, **arrays((X[:, :3], X[:, 3:])))
def tuple_inputs_and_an_op_as_output(table):
    assert table.layers("average_precision") == ["m"]


def convolutional():
    hidden = [
        layers.Conv2D(20, 3, padding="same", activation="relu", name="conv"),
        layers.Flatten(),
    ]
    return stack(*hidden, shape=(8, 8, 3))


@case(convolutional, long_except_on("tensorflow"), layers=("conv",), **arrays(IMAGES))
def wide_convolution(table):
    written = summaries(table.logdir)["train", "activations/conv"]
    assert [buckets[:, 2].sum() for _, buckets in written] == [N * 8 * 8 * 20] * 3


def endless():
    return {"x": (batch for batch in itertools.cycle(batches())), "steps_per_epoch": STEPS}


@case(marks=long_except_on("tensorflow"), data=endless, x=X)
def endless_generator(table):
    assert table[0, "", "", "probe_size"] == N


@case(marks=LONG, data=lambda: {"x": Batches()}, x=X)
def py_dataset(table):
    assert table.epochs == {0: 0, 6: 1, 12: 2}


def loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    torch.manual_seed(0)
    return {"x": torch.utils.data.DataLoader(rows, BATCH, shuffle=True)}


@case(marks=long_except_on("torch"), data=loader, x=X)
def data_loader(table):
    assert table[0, "", "", "probe_size"] == N


@case(marks=TENSORFLOW, data=lambda: tf_models.unknown_length(), x=X)
def dataset_of_unknown_length(table):
    assert table.epochs == {0: 0, 6: 1, 12: 2}
    assert (12, "", "", "logs/loss") in table


def pooled():
    hidden = [layers.Embedding(20, 4, name="embed"), layers.GlobalMaxPooling1D(name="pool")]
    return stack(*hidden, shape=(None,), dtype="int64")


@case(pooled, [TENSORFLOW, LONG], data=lambda: tf_models.uneven_lengths())
def sequences_of_varying_length(table):
    assert table.layers("activation_mean") == ["embed", "pool", "out"]
    assert table.layers("info_xt") == ["pool", "out"]


@case(marks=LONG, policy="mixed_bfloat16", rel=1e-4 if BACKEND == "tensorflow" else 2e-2)
def mixed_bfloat16(table):
    assert table[12, "out", "output", "activation_mean"] == pytest.approx(1 / 3, rel=1e-2)


@case(lambda: stack(optimizer=SGD(0.5)), [TENSORFLOW, LONG], policy="bfloat16")
def bfloat16(table):
    assert table[12, "hidden", "kernel", "average_norm"] > 0


@case(
    lambda: stack(optimizer=LossScaleOptimizer(SGD(0.1), initial_scale=2.0**20)),
    policy="mixed_float16",
    options={"check_numerics": True},
    rel=1e-4 if BACKEND == "tensorflow" else 2e-3,
)
def loss_scaling_that_skips_steps(table):
    assert 0 < table[6, "", "", "window"] < 6
    assert table[6, "hidden", "kernel", "grad_nonfinite"] == 0
    assert ls.diagnose(table.logdir) == []


@case(
    lambda: stack(
        optimizer=SGD(0.1, loss_scale_factor=128, global_clipnorm=0.01, weight_decay=0.1)
    ),
    LONG,
)
def fixed_loss_scale_and_clipping(table):
    assert 0.05 < table[12, "out", "kernel", "grad_norm"] < 5


@case(lambda: stack(optimizer=Adam(gradient_accumulation_steps=4)), long_except_on("torch"))
def gradient_accumulation(table):
    assert table[6, "out", "kernel", "update_ratio"] > 0


@case(lambda: stack(optimizer=SGD(0.1, use_ema=True)), LONG)
def moving_average_of_the_weights(table):
    assert table.layers("update_ratio") == ["hidden", "out"]


@case(
    lambda: embedding(20),
    [only_on("tensorflow", "torch"), long_except_on("tensorflow")],
    data=lambda: {"x": IDS, "y": Y, "validation_data": (IDS, Y)},
    options={"gradient_window": 3},
    compile={"jit_compile": True},
    x=IDS,
    rounding=1e-5,
    rel=1e-3,
)
def jit_compile(table):
    assert table.over_time("window") == {6: 3, 12: 3}
    assert (12, "out", "output", "val_average_precision") in table


@case(lambda: stack(layers.Dropout(0.3), jit_compile=False), [only_on("jax"), LONG], x=X)
def without_jit_compile(table):
    assert table.over_time("window") == {6: 6, 12: 6}


@case(lambda: stack(run_eagerly=True), [only_on("jax", "torch"), LONG], x=X, layers=("hidden",))
def run_eagerly(table):
    assert table.over_time("window") == {6: 6, 12: 6}


class NeedsNumpy(layers.Layer):
    def call(self, x):
        return x * float(x.numpy().std() > 0) + np.random.normal(scale=0.01) * random.random()

    def compute_output_shape(self, shape):
        return shape


@case(
    lambda: stack(layers.Dense(4), Sampling(), NeedsNumpy(name="eager"), run_eagerly=True),
    TENSORFLOW,
)
def run_eagerly_with_a_layer_that_cannot_be_traced(table):
    assert "eager" in table.layers("activation_mean", 0)


@case(
    noisy,
    LONG,
    data=lambda: {"batch_size": 5, "validation_data": (X, Y), "shuffle": True},
    options={"schedule": ls.schedule.steps(15), "gradient_window": 5, "probe_size": 40},
    compile={"steps_per_execution": 8},
    steps=(0, 15, 30, 40),
    rel=None,  # A run by hand would have other traces, and so other random numbers.
)
def steps_per_execution_with_noise(table):
    assert table.over_time("window") == {15: 5, 30: 5, 40: 5}


@case(
    marks=long_except_on("tensorflow", "torch"),
    data=lambda: {"batch_size": 5, "validation_data": (X, Y)},
    options={"schedule": ls.schedule.steps(15), "gradient_window": 11, "data": (X, Y)},
    compile={"steps_per_execution": 8},
    steps=(0, 15, 30, 40),
    x=X,
)
def steps_per_execution(table):
    on_probe = table[40, "out", "output", "average_precision"]
    assert table[40, "out", "output", "val_average_precision"] == pytest.approx(on_probe)


@case(
    marks=[TENSORFLOW, LONG],
    data=lambda: tf_models.unknown_length(),
    compile={"steps_per_execution": 4},
    x=X,
)
def steps_per_execution_on_a_dataset_of_unknown_length(table):
    assert table.over_time("window") == {6: 6, 12: 6}


@case(Classifier, LONG, x=X, layers=("hidden",))
def own_train_step(table):
    assert table.layers("grad_snr") == ["hidden", "out"]


@case(lambda: tf_models.TapeGan(), TENSORFLOW, data=lambda: {"x": X, "shuffle": True})
def gan_with_two_optimizers(table):
    assert table.layers("grad_snr") == ["generator/dense", "critic/dense", "critic/score"]
    critic = ["critic/dense", "critic/score"]
    assert table.layers("activation_mean")[:5] == [
        "generator/dense",
        *critic,
        *(f"{n}#2" for n in critic),
    ]
    assert table[12, "generator/dense", "kernel", "learning_rate"] == pytest.approx(1e-2)
    assert table[12, "critic/score", "kernel", "learning_rate"] == pytest.approx(1e-1)
    assert table.tensors("noise_scale") == []


@case(
    lambda: stack(tf_models.Stateful()),
    [TENSORFLOW, LONG],
    data=lambda: {"validation_data": (X, Y)},
)
def inner_tf_function_and_random_generator(table):
    assert table.layers("activation_mean") == ["own/inner", "own", "out"]


class Regularised(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return x * keras.random.uniform((), 0.9, 1.1)  # from Keras's global seed generator


@case(
    lambda: stack(layers.Dense(4, kernel_regularizer="l2"), Regularised(name="extra")),
    [only_on("tensorflow", "torch"), LONG],
    options={"data": (X, Y)},
)
def added_losses_and_the_global_seed_generator(table):
    assert "extra" in table.layers("activation_mean")
