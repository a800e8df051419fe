"""Each kind of model, step and data: training is unchanged, and every number is right."""

import dataclasses
import itertools
from collections.abc import Callable

import keras
import numpy as np
import pytest
from keras import layers

import tb_layerstats as ls
from tests.backends.engines.cases import (
    BACKEND,
    BATCH,
    IDS,
    IMAGES,
    LOSS,
    STEPS,
    Classifier,
    Gan,
    Shuffled,
    Subclassed,
    X,
    Y,
    assert_same_state,
    batches,
    fit,
    only_on,
    outputs_by_hand,
    rare,
    reset,
    stack,
)
from tests.backends.keras.by_hand import Stacked, assert_matches
from tests.support import Table, our_warnings, quiet

SGD = keras.optimizers.SGD


@dataclasses.dataclass
class Case:
    build: Callable
    layers: tuple = ("hidden", "out")
    """Those whose activations are checked."""
    data: Callable = dict
    x: object = dataclasses.field(default_factory=lambda: X)
    twin: Callable | None = None
    """The same model, with steps that can be listened to one by one."""
    rel: float = 1e-4
    tolerance: float = 0.0


def noisy(**options):
    hidden = layers.Dense(8, "tanh", name="hidden"), layers.BatchNormalization(name="norm")
    return stack(*hidden, layers.Dropout(0.3), optimizer="adam", **options)


def deep(**options):
    """Its small variables of one shape are summed as stacks."""
    hidden = (layers.Dense(6, "tanh", name=name) for name in ("hidden", "b", "c", "d"))
    return stack(*hidden, **{"optimizer": "adam"} | options)


def deep_and_held_back():
    inner = SGD(0.1, gradient_accumulation_steps=2)
    return deep(optimizer=keras.optimizers.LossScaleOptimizer(inner))


def subclassed():
    model = Subclassed()
    model.compile("sgd", LOSS)
    return model


def nested_and_frozen():
    frozen = layers.Dense(5, "relu", name="frozen", trainable=False)
    inner = keras.Sequential([frozen, layers.Dense(4, "tanh", name="free")], name="inner")
    x = keras.Input((6,))
    joined = layers.Concatenate(name="joined")([inner(x), x])
    model = keras.Model(x, layers.Dense(3, "softmax", name="out")(joined))
    model.compile("sgd", LOSS)
    return model


def attention():
    ids = keras.Input((7,), dtype="int32")
    x = layers.Embedding(20, 4, mask_zero=True, name="embed")(ids)
    x = layers.MultiHeadAttention(2, 2, dropout=0.1, use_bias=False, name="attend")(x, x)
    x = layers.GlobalAveragePooling1D(name="pool")(x)
    model = keras.Model(ids, layers.Dense(3, "softmax", name="out")(x))
    model.compile("sgd", LOSS)
    return model


def recurrent():
    hidden = layers.Embedding(20, 4, name="embed"), layers.GRU(4, dropout=0.2, name="gru")
    return stack(*hidden, shape=(7,), dtype="int32")


def stateful():
    x = keras.Input((3, 2), batch_size=BATCH)
    y = layers.Dense(3, "softmax", name="out")(layers.SimpleRNN(4, stateful=True, name="rnn")(x))
    model = keras.Model(x, y)
    model.compile("sgd", LOSS)
    return model


def convolution():
    return stack(
        layers.Conv2D(3, 3, activation="relu", name="conv"), layers.Flatten(), shape=(6, 6, 2)
    )


def narrow(policy, optimizer):
    return stack(layers.Dense(8, "tanh", name="hidden", dtype=policy), optimizer=optimizer)


def overflowing():
    """The first steps overflow, and are skipped."""
    scaler = keras.optimizers.LossScaleOptimizer(SGD(0.1), initial_scale=2.0**20)
    return narrow("mixed_float16", scaler)


def loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    torch.manual_seed(0)
    return {"x": torch.utils.data.DataLoader(rows, BATCH, shuffle=True)}


def arrays(x):
    return {"data": lambda: {"x": x, "y": Y}, "x": x}


CASES = {
    "dropout and batch normalisation": Case(noisy, ("hidden", "norm", "out")),
    "subclassed and unbuilt": Case(subclassed, ("first", "twice", "out")),
    "nested and frozen": Case(nested_and_frozen, ("inner/frozen", "inner/free", "joined", "out")),
    "stacks": Case(deep),
    "stacks, scaled and accumulated": Case(deep_and_held_back),
    "attention": Case(attention, ("embed", "pool", "out"), **arrays(IDS)),
    "recurrent": Case(recurrent, ("embed", "out"), **arrays(IDS)),
    "stateful": Case(stateful, (), **arrays(X.reshape(-1, 3, 2))),
    "convolution": Case(convolution, ("conv", "out"), **arrays(IMAGES)),
    "steps_per_execution": Case(lambda: stack(steps_per_execution=3), twin=stack),
    "whole executions": Case(lambda: noisy(steps_per_execution=2), twin=noisy),
    "not compiled": Case(lambda: noisy(jit_compile=False)),
    "compiled": Case(lambda: stack(jit_compile=True), twin=stack, tolerance=1e-6),
    "run_eagerly": Case(lambda: stack(run_eagerly=True)),
    "loss scaling": Case(overflowing, rel=2e-3),
    "fixed loss scale": Case(lambda: stack(optimizer=SGD(0.1, loss_scale_factor=64))),
    "bfloat16": Case(lambda: narrow("mixed_bfloat16", "sgd"), rel=2e-2),
    "accumulation": Case(lambda: stack(optimizer=SGD(0.1, gradient_accumulation_steps=2))),
    "moving average": Case(lambda: stack(optimizer=SGD(0.1, use_ema=True)), ()),
    "clipping": Case(lambda: stack(optimizer=SGD(0.1, global_clipnorm=0.01, weight_decay=0.1))),
    "own train_step": Case(Classifier),
    "PyDataset": Case(stack, data=lambda: {"x": Shuffled()}),
    "DataLoader": Case(stack, data=loader),
    "generator": Case(
        stack, data=lambda: {"x": (b for b in itertools.cycle(batches())), "steps_per_epoch": STEPS}
    ),
}
USUAL = (
    "dropout and batch normalisation",
    "subclassed and unbuilt",
    "stacks",
    "stateful",
    "steps_per_execution",
    "loss scaling",
)


@pytest.mark.parametrize("name", [name if name in USUAL else rare(name) for name in CASES])
def test_training_is_unchanged_and_the_numbers_are_right(name, tmp_path):
    case = CASES[name]

    def train(build, *callbacks):
        reset()
        model = build()
        fit(model, *callbacks, **case.data())
        return model, np.random.random()

    with quiet():
        model, drawn = train(case.build, ls.LayerStats(tmp_path, gradient_window=3))
    plain, expected = train(case.build)
    assert_same_state(model, plain, case.tolerance)
    assert drawn == expected
    train(case.twin or case.build, stacked := Stacked())
    table = Table(tmp_path)
    assert table.steps == [0, 4, 8]
    assert_matches(table, stacked, window=3, rel=case.rel)
    assert table.tensors("activation_mean", 0) == table.tensors("activation_mean", 8) != []
    assert table[8, "", "", "probe_size"] == len(X)
    run = (lambda: plain(case.x, training=False)) if case.layers else lambda: None
    for layer, values in outputs_by_hand(plain, case.layers, run).items():
        measured = [table[8, layer, "output", f"activation_{each}"] for each in ("mean", "std")]
        assert measured == pytest.approx([values.mean(), values.std()], rel=case.rel, abs=1e-6)


def test_a_gan(tmp_path):
    def train(*callbacks):
        reset()
        fit(model := Gan(), *callbacks, x=X)
        return model

    with our_warnings() as said:
        model = train(ls.LayerStats(tmp_path))
    assert_same_state(model, train(stacked := Stacked()))
    table = Table(tmp_path)
    assert_matches(table, stacked)
    assert table[8, "generator/dense", "kernel", "learning_rate"] == pytest.approx(1e-2)
    [score] = outputs_by_hand(model, ["critic/score"], lambda: model.critic(X)).values()
    assert table[8, "critic/score", "output", "activation_mean"] == pytest.approx(score.mean())
    # An eager step cannot be run again for the probe, so nothing shows what the generator is given.
    sees_generator = (8, "generator/dense", "output", "activation_mean") in table
    assert sees_generator == (BACKEND != "torch")
    assert ["'generator'" in message for message in said] == ([] if sees_generator else [True])


@only_on("torch")
def test_pytorchs_own_modules_are_probed_at_the_first_weights_and_left_alone(tmp_path):
    import torch

    def train(*callbacks):
        reset()
        parts = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)
        wrapped = layers.TorchModuleWrapper(module := torch.nn.Sequential(*parts), name="wrapped")
        model = stack(wrapped)
        first = module.eval()(torch.from_numpy(X)).mean().item()
        fit(model, *callbacks)
        return model, first, parts[1].running_mean

    with quiet():
        model, first, moving = train(ls.LayerStats(tmp_path, data=(X, Y)))
    plain, _, expected = train()
    assert_same_state(model, plain)
    assert torch.equal(moving, expected)
    assert Table(tmp_path)[0, "wrapped", "output", "activation_mean"] == pytest.approx(first)
