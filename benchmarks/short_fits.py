"""Does the last of many short trainings into one run cost more than the first?

Each is a `fit()` of 8 steps with a new callback, or a new `watch` for as many. One process has been
through many of them and another through few, and then they take turns.
"""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np

import tb_layerstats as ls
from benchmarks import pairs

TIMED = 30
WARM_UP = 3
"""These pay for imports and first traces."""
_RANDOM = np.random.default_rng(0)
X = _RANDOM.standard_normal((256, 16), np.float32)
Y = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)


def with_keras(folder):
    import keras

    hidden = [keras.layers.Dense(units, "relu") for units in (32, 16)]
    model = keras.Sequential([keras.Input((16,)), *hidden, keras.layers.Dense(4, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return lambda: model.fit(X, Y, verbose=0, callbacks=[ls.LayerStats(folder)])


def with_torch(folder):
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU())
    model.append(nn.Linear(16, 4))
    loss, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters())
    batches = list(zip(torch.from_numpy(X).split(32), torch.from_numpy(Y).split(32), strict=True))

    def train():
        with ls.watch(model, folder, loss=loss) as recorder:
            for x, y in batches:
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
            recorder.end_epoch()

    return train


TRAINERS = {"keras": with_keras, "torch": with_torch}


def contestant(framework, earlier, folder):
    train = TRAINERS[framework](folder)
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(int(earlier)):
            train()
    pairs.start()
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        for _ in range(TIMED):
            train()
    pairs.finish(processor=time.process_time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--contestant", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    for framework in args.frameworks:
        print(f"{framework}: {TIMED} fits after {args.fits}, against as many after {WARM_UP}")
        rounds = []
        for _ in range(args.rounds):
            with tempfile.TemporaryDirectory() as folder:
                sides = (args.fits, f"{folder}/old"), (WARM_UP, f"{folder}/young")
                lines = [["--contestant", framework, *side] for side in sides]
                rounds.append(pairs.race(__spec__.name, *lines))
        pairs.print_ratios(rounds, seconds="s", processor="s of the processor")


if __name__ == "__main__":
    main()
