"""The callback among other callbacks, threads, loaders and tools."""

import copy
import pickle
import random
import threading

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import tb_layerstats as ls
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tests.backends.keras.models import (
    BATCH,
    LONG,
    N,
    X,
    Y,
    assert_same_state,
    batches,
    fit,
    reset,
    stack,
)
from tests.backends.tensorflow.models import unknown_length
from tests.support import Table, our_warnings, quiet, summaries


def process_state():
    methods = keras.Layer.__call__, keras.optimizers.Adam.apply, type(tf.function(id)).__call__
    return (*methods, np.random.rand, random.random, tf.config.functions_run_eagerly())


def test_fits_in_threads_change_neither_each_other_nor_the_process(tmp_path):
    def build():
        reset()
        return stack()

    def train(model, *callbacks):
        fit(model, *callbacks, epochs=5, shuffle=False)

    train(plain := build())
    models, before = [build() for _ in range(3)], process_state()
    noisy = {"noise": lambda observed: np.random.rand() + random.random()}
    callbacks = [ls.LayerStats(tmp_path / str(n), data=(X, Y), statistics=noisy) for n in range(3)]
    threads = [
        threading.Thread(target=train, args=pair) for pair in zip(models, callbacks, strict=True)
    ]
    np.random.seed(0)
    for thread in threads:
        thread.start()
    draws = []
    while any(thread.join(0.002) or thread.is_alive() for thread in threads):
        draws.append((np.random.rand(), tf.config.functions_run_eagerly()))
    assert process_state() == before
    assert draws == [(value, False) for value in np.random.RandomState(0).rand(len(draws))]
    for number, model in enumerate(models):
        assert_same_state(model, plain)
        assert len(Table(tmp_path / str(number)).over_time("noise", "hidden", "output")) == 6


def shuffling(draw):
    while True:
        rows = np.asarray(draw(N))[:BATCH]
        yield X[rows], Y[rows]


def numpy_generator():
    shared = np.random.default_rng(0)
    return lambda: shuffling(shared.permutation)


def python_generator():
    shared = random.Random(0)
    return lambda: shuffling(lambda n: shared.sample(range(n), n))


def bound_early(permutation=np.random.permutation):
    return lambda: shuffling(permutation)


def tensorflow_generator():
    shared = tf.random.Generator.from_seed(0)
    return lambda: shuffling(lambda n: tf.argsort(shared.normal([n])))


def torch_loader(own_generator=False):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shared = torch.Generator().manual_seed(0) if own_generator else None
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return lambda: torch.utils.data.DataLoader(rows, BATCH, True, generator=shared)


@pytest.mark.parametrize(
    "source",
    [
        numpy_generator,
        pytest.param(python_generator, marks=LONG),
        pytest.param(bound_early, marks=LONG),
        tensorflow_generator,
        pytest.param(torch_loader, marks=LONG),
        pytest.param(lambda: torch_loader(own_generator=True), marks=LONG),
    ],
)
def test_reading_data_leaves_a_random_state_that_training_shares(source, tmp_path):
    def train(observed):
        reset()
        model, loader = stack(), source()
        callbacks = [ls.LayerStats(tmp_path, data=loader(), probe_size=N)] * observed
        fit(model, *callbacks, epochs=1, shuffle=False)
        model.fit(loader(), epochs=1, steps_per_epoch=3, shuffle=False, verbose=0)
        return model

    assert_same_state(train(True), train(False))
    assert Table(tmp_path)[0, "", "", "probe_size"] == N


def dataset():
    return tf.data.Dataset.from_tensor_slices((X[:40], Y[:40])).batch(8)


@pytest.mark.parametrize("fitted", [pytest.param(False, marks=LONG), True])
@pytest.mark.parametrize(
    "clone",
    [pytest.param(copy.deepcopy, marks=LONG), lambda each: pickle.loads(pickle.dumps(each))],
)
def test_a_copy_of_the_callback_works_like_a_new_one(clone, fitted, tmp_path):
    callback = ls.LayerStats(tmp_path / "first", update_freq=2, data=dataset(), exclude="out")
    if fitted:
        fit(stack(), callback, validation_data=(X, Y))
    twin = clone(callback)
    twin.log_dir = str(tmp_path / "second")
    with quiet():
        fit(stack(), twin)
    table = Table(tmp_path / "second")
    assert table.over_time("probe_size") == {0: 40, 6: 40, 12: 40}
    assert table.layers("weight_norm") == ["hidden"]


def test_a_callback_whose_generator_has_been_read_can_be_pickled(tmp_path):
    fit(stack(), callback := ls.LayerStats(tmp_path, data=iter(batches()[:2])))
    fit(stack(), pickle.loads(pickle.dumps(callback)), epochs=1)
    assert Table(tmp_path / "train").over_time("probe_size") == {0: 32, 6: 32}


def test_keras_tuner_gives_each_trial_a_run(tmp_path):
    def build(choices):
        return stack(optimizer=keras.optimizers.SGD(choices.Choice("rate", [0.5, 0.25])))

    tuner = keras_tuner.GridSearch(build, "loss", directory=str(tmp_path / "tuner"))
    tuner.search(X, Y, verbose=0, callbacks=[ls.LayerStats(tmp_path / "runs", data=dataset())])
    table = ls.read(tmp_path / "runs")
    rates = table["statistic"] == "learning_rate"
    assert sorted(table["value"][rates]) == [0.25, 0.5]
    assert len(set(table["run"][rates])) == 2


@pytest.mark.parametrize("data", [dict, pytest.param(unknown_length, marks=LONG)])
def test_the_order_of_callbacks_changes_nothing(data, tmp_path):
    for order in (1, -1):
        reset()
        others = [
            keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
            keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9, factor=0.5),
        ]
        callbacks = [[ls.LayerStats(tmp_path / str(order))], others][::order]
        model = stack(optimizer=keras.optimizers.Adam(0.5**8, use_ema=True))
        fit(model, *callbacks[0], *callbacks[1], **data(), epochs=3, shuffle=False)
    first, last = Table(tmp_path / "1"), Table(tmp_path / "-1")
    assert first.over_time("learning_rate") == {6: 0.5**8, 12: 0.5**8, 18: 0.5**9}
    assert first.cells == {k: v for k, v in last.cells.items() if k[3] != "logs/learning_rate"}


def test_a_ragged_value_in_the_logs_costs_only_itself(tmp_path):
    extra = {"ragged": [[1], [2, 3]], "tensor": tf.ragged.constant([[1], [2, 3]]), "fine": 4}
    with quiet(), ls.Recorder(tmp_path, stack()) as recorder:
        recorder.step()
        recorder.end_epoch(extra)
    assert [key[3] for key in Table(tmp_path).cells if "logs/" in key[3]] == ["logs/fine"]
    assert (".", "epoch_fine") in summaries(tmp_path)


@pytest.mark.long
def test_profiled_steps_hold_no_gradient_window_and_no_measurement(tmp_path, monkeypatch):
    callback = ls.LayerStats(tmp_path, profile_batch=(2, 4), schedule=ls.schedule.steps(3))
    modes, observe = [], GraphTap.observe
    monkeypatch.setattr(GraphTap, "observe", lambda t, *a: (modes.append(t.mode), observe(t, *a)))
    with our_warnings():
        fit(stack(run_eagerly=True), callback, epochs=1)
    assert [bool(mode) for mode in modes] == [True, False, False, False, True, True]
    assert Table(tmp_path).steps == [0, 4, 6]
