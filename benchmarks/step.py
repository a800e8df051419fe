"""What the callback adds to a step outside a gradient window.

Fits in one process take turns, ten steps at a time. "again" has no callback either, so its gap to
the first is the noise.
"""

import argparse
import tempfile
import threading
import time

import keras
import numpy as np

import tb_layerstats as ls
from benchmarks import pairs, training
from demo import fashion_mnist

WARM_UP, TURN, WINDOW = 40, 10, 32


class Turns(keras.callbacks.Callback):
    def __init__(self, last):
        super().__init__()
        self.go, self.next, self.seconds, self._last = threading.Semaphore(0), self, [], last

    def on_train_batch_begin(self, batch, logs=None):
        if WARM_UP <= batch <= self._last and batch % TURN == 0:
            if batch > WARM_UP:
                self.seconds.append(time.perf_counter() - self._began)
            self.next.go.release()
            self.go.acquire()
            self._began = time.perf_counter()

    def on_train_end(self, logs=None):
        self.next.go.release()


def one_round(build, data, order, last):
    """The seconds of each turn, by observer."""
    turns = {observer: Turns(last) for observer in order}
    for one, other in zip(order, order[1:] + order[:1], strict=True):
        turns[one].next = turns[other]

    def run(observer):
        turns[observer].go.acquire()
        with tempfile.TemporaryDirectory() as folder:
            ours = [ls.LayerStats(folder, schedule=ls.schedule.epochs(1))] * (observer == "ours")
            training.fit(build(), data, 1, last + WINDOW, [*ours, turns[observer]])

    threads = [threading.Thread(target=run, args=[observer]) for observer in order]
    for thread in threads:
        thread.start()
    turns[order[0]].go.release()
    for thread in threads:
        thread.join()
    return {observer: np.array(each.seconds) for observer, each in turns.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    (x, y), _ = fashion_mnist.load()
    observers = ["none", "ours", "again"]
    for build, last in ((training.mlp, 500), (fashion_mnist.cnn, 250)):
        data = training.batches(x.reshape(-1, *build().input_shape[1:]), y)
        orders = (observers[i % 3 :] + observers[: i % 3] for i in range(args.rounds))
        rounds = [one_round(build, data, order, last) for order in orders]
        step = [np.median(each["none"]) * 1000 / TURN for each in rounds]
        print(f"{build.__name__}: {pairs.spread(step)} ms a step with no callback")
        for observer in observers[1:]:
            extra = [np.median(each[observer] / each["none"]) - 1 for each in rounds]
            print(f"  {observer}: {pairs.spread(extra, '{:+.1%}')}", flush=True)


if __name__ == "__main__":
    main()
