"""What the callback adds to a step outside a gradient window, on the back end in KERAS_BACKEND.

Fits in one process take turns, a few steps at a time. "again" has no callback either, so its gap to
the first is the noise. On a busy machine, processor time tells more than the clock.
"""

import argparse
import contextlib
import itertools
import tempfile
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

import tb_layerstats as ls
from benchmarks import depth, measurement, pairs, training
from demo import fashion_mnist

WARM_UP = 12
"""In the first steps, the callback traces, copies the probe and measures."""
OPTIONS = {"none": None, "ours": {}, "trace=False": {"trace": False}, "again": None}


class Case(NamedTuple):
    build: Callable
    """Returns a model, inputs and targets."""
    batch_size: int
    turn: int
    """Its steps. In 32 the trace is fetched once, which the median of shorter turns would hide."""
    turns: int


def on_fashion(model):
    (x, y), _ = fashion_mnist.load()
    return model, x[:4096].reshape(-1, *model.input_shape[1:]).copy(), y[:4096].astype("int32")


CASES = {
    "mlp": Case(lambda: on_fashion(training.mlp()), 128, turn=32, turns=16),
    "cnn": Case(lambda: on_fashion(fashion_mnist.cnn()), 128, turn=32, turns=12),
    "deep": Case(lambda: (depth.deep(50), *depth.examples()), depth.BATCH, turn=32, turns=12),
    "transformer": Case(lambda: measurement.transformer(), 16, turn=1, turns=20),
}


class Done(Exception):
    """Ends a fit without the last window and measurement."""


class Turns(keras.callbacks.Callback):
    def __init__(self, case):
        super().__init__()
        self.go, self.next, self.times, self._case = threading.Semaphore(0), self, [], case

    def on_train_batch_begin(self, batch, logs=None):
        if batch >= WARM_UP and (batch - WARM_UP) % self._case.turn == 0:
            self.model.optimizer.iterations.numpy()  # This waits for the steps so far.
            if batch > WARM_UP:
                self.times.append(now() - self._began)
            if len(self.times) == self._case.turns:
                raise Done
            self.next.go.release()
            self.go.acquire()
            self._began = now()


def now():
    return np.array([time.perf_counter(), time.process_time()])


def endless(x, y, size):
    batches = [(x[at : at + size], y[at : at + size]) for at in range(0, len(x), size)]
    if keras.backend.backend() != "tensorflow":
        return (batch for batch in itertools.cycle(batches))
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size).cache().repeat()


def one_round(case, order):
    """The clock's and the processor's seconds in each turn, by observer."""
    turns = {observer: Turns(case) for observer in order}
    for one, other in zip(order, order[1:] + order[:1], strict=True):
        turns[one].next = turns[other]

    def run(observer):
        turns[observer].go.acquire()
        keras.utils.set_random_seed(0)
        (model, x, y), callbacks = case.build(), [turns[observer]]
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Done):
            if (options := OPTIONS[observer]) is not None:
                rarely = {"schedule": ls.schedule.epochs(1), "probe_size": case.batch_size}
                callbacks += [ls.LayerStats(folder, **rarely, **options)]
            training.fit(model, endless(x, y, case.batch_size), 1, 1_000_000, callbacks)
        turns[observer].next.go.release()

    threads = [threading.Thread(target=run, args=[observer]) for observer in order]
    for thread in threads:
        thread.start()
    turns[order[0]].go.release()
    for thread in threads:
        thread.join()
    return {observer: np.array(each.times) for observer, each in turns.items()}


def compare(name, observers, count):
    case, shifts = CASES[name], (i % len(observers) for i in range(count))
    rounds = [one_round(case, observers[shift:] + observers[:shift]) for shift in shifts]
    step = [np.median(each["none"][:, 0]) * 1000 / case.turn for each in rounds]
    print(f"{name}: {pairs.spread(step)} ms a step with no callback")
    for observer in observers[1:]:
        extra = np.array([np.median(each[observer] / each["none"], 0) - 1 for each in rounds])
        clock, processor = (pairs.spread(column, "{:+.1%}") for column in extra.T)
        print(f"  {observer}: {clock}; processor time {processor}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--observers", nargs="+", choices=OPTIONS, default=["ours", "again"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.networks:
        compare(name, list(dict.fromkeys(["none", *args.observers])), args.rounds)


if __name__ == "__main__":
    main()
