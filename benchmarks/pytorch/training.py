"""The time and peak memory that `watch` adds to whole runs, against no watcher and `wandb.watch`.

The time runs from before the watcher's import until it has closed, in a new process. The comparison
with wandb is made only if that is installed.
"""

import argparse
import compileall
import importlib.util
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import pairs
from benchmarks.pytorch import models

OBSERVERS = ["ours", "no trace", "wandb"]


class Row(NamedTuple):
    job: Callable
    data: Callable | None
    """Makes so many examples. None stands for Fashion-MNIST, which a `DataLoader` shuffles."""
    batch_size: int
    steps: int
    """In an epoch."""
    epochs: int = 1
    observers: tuple[str, ...] = ("ours",)


def features(width):
    return partial(models.features, width=width)


def language(vocabulary, blocks, width, length):
    job = partial(models.transformer, vocabulary, blocks, width, length)
    return job, partial(models.text, length=length, vocabulary=vocabulary)


ROWS = {
    "mlp": Row(models.mlp, None, 128, 469, 10, tuple(OBSERVERS)),
    "cnn": Row(models.cnn, None, 128, 469, 10, ("ours", "wandb")),
    "transformer": Row(models.transformer, models.text, 16, 1000, 1, ("ours", "wandb")),
    "tiny": Row(models.tiny, features(64), 32, 5000),
    "characters": Row(*language(65, 4, 96, 64), 12, 400),
    "words": Row(*language(8000, 2, 128, 64), 16, 1000),
    "lora": Row(models.lora, partial(models.text, length=64, vocabulary=50_257), 4, 40),
    "wide": Row(models.wide, features(4096), 8, 40),
    "deep": Row(models.deep, features(16), 32, 64),
    "modules": Row(models.many_modules, features(16), 32, 64),
}


def batches_of(row, folder):
    if row.data:
        x, y = row.data(row.batch_size * row.steps)
        return list(zip(x.split(row.batch_size), y.split(row.batch_size), strict=True))
    count = row.batch_size * row.steps
    x, y = (torch.from_numpy(each[:count]) for each in np.load(f"{folder}/data.npz").values())
    examples = TensorDataset(x.reshape(-1, 1, 28, 28), y.long())
    return DataLoader(examples, row.batch_size, shuffle=True)


def steps_between_measurements(row):
    from tb_layerstats.core import schedules, timeline

    plan = timeline.Timeline(schedules.Default(), 32, 0, 0)
    plan.begin_epoch(row.steps)
    plan.final_epoch = row.epochs - 1
    return math.ceil(row.steps * row.epochs / plan.expected_measurements())


def contestant(name, observer, folder, steps, period):
    torch.manual_seed(0)
    row = ROWS[name]._replace(steps=int(steps))
    job, batches = row.job(), batches_of(row, folder)
    end_epoch = close = lambda: None
    if observer == "wandb":  # Its start and end are left out, as its users pay for those anyway.
        import wandb

        run = wandb.init(mode="offline", dir=folder, settings={"silent": True})
    pairs.start()
    if observer == "wandb":
        run.watch(job.model, log="all", log_freq=int(period))
        end_epoch = partial(run.log, {})
    elif observer != "none":
        import tb_layerstats as ls

        recorder = ls.watch(job.model, f"{folder}/{observer}", trace=observer == "ours")
        end_epoch, close = recorder.end_epoch, recorder.close
    for _ in range(row.epochs):
        for x, y in batches:
            job.step(x, y)
        end_epoch()
    close()
    pairs.finish()


def compare(name, row, rounds):
    observers = ["none", *row.observers]
    results, period = {observer: [] for observer in observers}, steps_between_measurements(row)
    for turn in range(rounds):
        order = observers[turn % len(observers) :] + observers[: turn % len(observers)]
        with tempfile.TemporaryDirectory() as folder:
            if not row.data:
                from demo import fashion_mnist

                np.savez(f"{folder}/data.npz", *fashion_mnist.load()[0])
            lines = [["--contestant", name, each, folder, row.steps, period] for each in order]
            for observer, result in zip(order, pairs.race(__spec__.name, *lines), strict=True):
                results[observer].append(result)
    pairs.print_extras(name, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--observers", nargs="+", choices=OBSERVERS, help="in place of a row's own")
    parser.add_argument("--without", nargs="+", default=[], choices=OBSERVERS)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="of an epoch, in place of a row's own")
    parser.add_argument("--plain-malloc", action="store_true", help="lets glibc tune itself")
    parser.add_argument("--contestant", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not args.plain_malloc:
        # glibc tunes these to what a process has freed, which can make a watched run the faster.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(32 << 20)
        os.environ["MALLOC_TRIM_THRESHOLD_"] = str(1 << 28)
    # An installed package has its bytecode, which a checkout may lack.
    compileall.compile_dir(
        os.path.dirname(importlib.util.find_spec("tb_layerstats").origin), quiet=1
    )
    absent = args.without + ["wandb"] * (importlib.util.find_spec("wandb") is None)
    for name in args.rows:
        row = ROWS[name]
        observers = [each for each in args.observers or row.observers if each not in absent]
        compare(name, row._replace(steps=args.steps or row.steps, observers=observers), args.rounds)


if __name__ == "__main__":
    main()
