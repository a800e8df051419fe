"""Whatever the user's layers and losses keep or draw in Python, training cannot tell our calls."""

import collections
import functools
import queue
import random
import threading
import time
from random import uniform

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.random import rand

import tb_layerstats as ls
from tests.backends.keras.models import X, Y, reset
from tests.support import Table, quiet

BACKEND = keras.backend.backend()
RNG = np.random.default_rng(0)


class Average:
    def __init__(self):
        self.seen = []

    def add(self, value):
        self.seen.append(value)
        return sum(self.seen) / len(self.seen)


class Memory:
    """Each of its ways to keep state or to draw changes the number that it gives."""

    def start(self):
        Memory.shared = np.random.RandomState(3)
        self.calls, self.nested, self.array = 0, {"a": [[]]}, np.zeros(2)
        self.recent, self.counts = collections.deque(maxlen=50), {"a": 0}
        self.average, self.draw = Average(), np.random.rand
        self.rng, self.python_rng = np.random.default_rng(1), random.Random(1)

    def number(self):
        self.calls += 1
        self.nested["a"][0].append(1)
        self.recent.append(1)
        self.counts["a"] += 1
        self.array[0] += 1
        self.made_later = getattr(self, "made_later", 0) + 1
        kept = self.calls + self.shared.rand() + len(self.nested["a"][0]) + len(self.recent)
        kept += self.counts["a"] + self.array[0] + self.made_later + self.average.add(self.calls)
        drawn = uniform(0, 1) + rand() + RNG.random() + self.rng.random() + self.draw()
        return 1 + 1e-3 * float(kept + drawn + self.python_rng.random() + np.random.rand())


class Remembering(Memory, layers.Layer):
    def __init__(self):
        super().__init__(name="remembering")
        self.start()
        if BACKEND == "tensorflow":
            import tensorflow as tf

            self.generator = tf.random.Generator.from_seed(0)
        elif BACKEND == "torch":
            import torch

            self.generator = torch.Generator().manual_seed(0)

    def call(self, x):
        if BACKEND == "tensorflow":
            x = x + 0.01 * self.generator.normal(())
        elif BACKEND == "torch":
            import torch

            x = x + 0.01 * (torch.randn((), generator=self.generator, device="cpu").item())
        return x * self.number()

    def compute_output_shape(self, shape):
        return shape


class RememberingLoss(Memory, keras.Loss):
    def __init__(self):
        super().__init__()
        self.start()

    def call(self, y, scores):
        return keras.losses.sparse_categorical_crossentropy(y, scores, True) * self.number()


def counting():
    calls, count = [], 0

    def scale(x, y=None, rng=np.random.default_rng(2)):  # noqa: B008
        nonlocal count
        count += 1
        calls.append(1)
        return x * (1 + 1e-3 * (count + len(calls) + rng.random()))

    return scale


def trained(log_dir, middle, loss=None, data=None, **options):
    global RNG
    RNG = np.random.default_rng(0)
    reset()
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, name="first"), *middle(), layers.Dense(3, name="last")]
    )
    loss = loss() if loss else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, **options)
    given = data(model) if data else {"x": X, "y": Y, "batch_size": 20, "validation_data": (X, Y)}
    with quiet():
        callbacks = [ls.LayerStats(log_dir)] if log_dir else []
        model.fit(**given, epochs=2, shuffle=False, callbacks=callbacks, verbose=0)
    if log_dir:
        assert "last" in Table(log_dir).layers("activation_std")
    return [*model.get_weights(), random.random(), np.random.rand(), RNG.random()]


def assert_unchanged(log_dir, *arguments, **options):
    plain, watched = (trained(each, *arguments, **options) for each in (None, log_dir))
    np.testing.assert_equal(watched, plain)


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.long)])
def test_state_and_draws_of_layers_and_of_the_loss(tmp_path, eager):
    def middle():
        return Remembering(), layers.Lambda(counting(), output_shape=(8,))

    assert_unchanged(tmp_path, middle, RememberingLoss, run_eagerly=eager)


@pytest.mark.long
@pytest.mark.skipif(BACKEND == "jax", reason="there Keras traces every layer")
def test_a_layer_that_cannot_be_traced(tmp_path):
    class Eager(Remembering):
        def call(self, x):
            return super().call(x) * (1 + 1e-3 * len(set(map(bool, ops.ravel(x)[:2] > 0))))

    assert_unchanged(tmp_path, lambda: [Eager()], run_eagerly=True)


@pytest.mark.long
@pytest.mark.skipif(BACKEND != "tensorflow", reason="it uses tf.numpy_function")
def test_python_code_that_a_graph_calls(tmp_path):
    import tensorflow as tf

    class Calling(Remembering):
        def call(self, x):
            return x * tf.reshape(
                tf.numpy_function(lambda: np.float32(self.number()), [], "float32"), ()
            )

    assert_unchanged(tmp_path, lambda: [Calling()])


@pytest.mark.long
def test_other_threads_draw_and_read_as_if_we_were_not_there(tmp_path):
    stop, threads, wrong = threading.Event(), [], []

    def data(model):
        ready, first = queue.Queue(4), model.get_weights()[0]

        def produce():
            for index in range(60):
                time.sleep(0.01)
                noise = ops.convert_to_numpy(keras.random.normal((), seed=random.randrange(99)))
                if BACKEND == "torch" and index > 10:  # At the start, Keras's loader draws too.
                    import torch

                    noise = noise + torch.rand(()).item()
                ready.put((X[:20] + np.float32(rand() + uniform(0, 1) + noise), Y[:20]))

        def look():
            has_moved = False
            while not stop.wait(0.0005):
                is_first = np.array_equal(model.get_weights()[0], first)
                wrong.extend(["the first weights"] * (has_moved and is_first))
                has_moved |= not is_first

        threads.append(producer := threading.Thread(target=produce))
        producer.start()
        if BACKEND != "jax":  # There `fit()` holds the weights itself.
            threads.append(threading.Thread(target=look))
            threads[-1].start()
        batches = (ready.get() for _ in range(60))
        return {"x": batches, "steps_per_epoch": 30}

    try:
        assert_unchanged(tmp_path, list, data=data)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not wrong


def note(calls, moment, *_):
    calls.append(moment)


@pytest.mark.skipif(BACKEND != "torch", reason="only PyTorch has hooks")
def test_hooks_on_keras_layers_see_no_call_of_ours(tmp_path):
    import torch

    seen = []

    def middle():
        made = layers.Dense(8), keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8))
        seen.append(calls := [])
        for module in (*made, made[1].module):
            module.register_forward_hook(functools.partial(note, calls, "after"))
            module.register_forward_pre_hook(functools.partial(note, calls, "before"))
        return made

    assert_unchanged(tmp_path, middle)
    assert seen[0] == seen[1]
