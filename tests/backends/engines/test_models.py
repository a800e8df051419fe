"""For each case of the table, observing leaves training unchanged and every number is right.

A case trains three times: unobserved, observed, and with every gradient stacked by hand.
"""

import random

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.metrics import average_precision_score

import tb_layerstats as ls
from tests.backends.engines.cases import CASES
from tests.backends.keras.by_hand import Stacked, assert_matches, layer_outputs
from tests.backends.keras.models import (
    BACKEND,
    IDS,
    Gan,
    N,
    Sampling,
    X,
    Y,
    assert_same_state,
    fit,
    long_except_on,
    only_on,
    reset,
    stack,
)
from tests.support import OLD_KERAS, Table, our_warnings, quiet


def build(case):
    reset()
    keras.config.set_dtype_policy(case.policy)
    try:
        return case.build()
    finally:
        keras.config.set_dtype_policy("float32")


def train(case, *callbacks, by_hand=False):
    """Returns the model, its history, and the next draws of the global generators."""
    model = build(case)
    for name, value in {} if by_hand else case.compile.items():
        setattr(model, name, value)
    history = fit(model, *callbacks, **case.data()).history
    return model, history, (random.random(), np.random.random(), float(Sampling()(ops.zeros(1))[0]))


@pytest.mark.parametrize("case", CASES)
def test_training_is_unchanged_and_the_numbers_are_right(case, tmp_path, live_iterators):
    plain, plain_history, plain_draws = train(case)
    with quiet():
        model, history, draws = train(case, ls.LayerStats(tmp_path / "run", **case.options))
    assert not live_iterators()
    assert_same_state(model, plain, case.rounding)
    assert draws == plain_draws
    assert history == plain_history or (case.rounding and set(history) == set(plain_history))

    table = Table(tmp_path / "run")
    assert table.steps == list(case.steps)
    assert table.tensors("activation_mean", 0) == table.tensors("activation_mean") != []
    if case.rel:
        # On older Keras the spy itself alters some runs, so it has to watch the same one.
        is_shared = OLD_KERAS and not case.compile
        beside = [ls.LayerStats(tmp_path / "spied", **case.options)] * is_shared
        train(case, stacked := Stacked(), *beside, by_hand=True)
        spied = Table(tmp_path / "spied") if is_shared else table
        assert_matches(spied, stacked, case.options.get("gradient_window", 32), case.rel)
    if case.x is not None:
        assert_outputs(table, table.steps[-1], plain, case)
        assert_outputs(table, 0, build(case), case)
    case.expect(table)


def assert_outputs(table, step, model, case):
    x = keras.tree.map_structure(ops.convert_to_tensor, case.x)
    scores = ops.convert_to_numpy(model(x, training=False))
    [output] = table.tensors("average_precision", step)
    assert table[(step, *output, "activation_std")] == pytest.approx(scores.std(), rel=1e-4)
    labels, kept = (Y, np.ones(N, bool)) if scores.ndim == 2 else (IDS % 3, case.x != 0)
    expected = average_precision_score(np.eye(3)[labels[kept]], scores[kept])
    assert table[(step, *output, "average_precision")] == pytest.approx(expected, abs=1e-3)
    for layer, values in layer_outputs(
        model, case.layers, lambda: model(x, training=False)
    ).items():
        measured = [table[step, layer, "output", f"activation_{each}"] for each in ("mean", "std")]
        assert measured == pytest.approx([values.mean(), values.std()], rel=1e-4, abs=1e-6)


@long_except_on("jax", "torch")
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
    assert table[12, "generator/dense", "kernel", "learning_rate"] == pytest.approx(1e-2)
    [score] = layer_outputs(model, ["critic/score"], lambda: model.critic(X)).values()
    assert table[12, "critic/score", "output", "activation_mean"] == pytest.approx(score.mean())
    # An eager step cannot be run again for the probe, so nothing shows what the generator is given.
    sees_generator = (12, "generator/dense", "output", "activation_mean") in table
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
