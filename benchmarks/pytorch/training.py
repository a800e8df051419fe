"""What `watch` adds to whole runs, against no watcher and against `wandb.watch`.

The time runs from before the watcher's import until it has closed, in a new process. The comparison
with wandb is made only if that is installed.
"""

import argparse
import importlib.util
import math
import os
import tempfile

import numpy as np

from benchmarks import pairs

OBSERVERS = {
    "mlp": ["none", "ours", "no trace", "wandb"],
    "cnn": ["none", "ours", "wandb"],
    "transformer": ["none", "ours", "wandb"],
    "deep": ["none", "ours"],
}
EPOCHS = 10


def data_for(network, folder, steps):
    """The examples, the batch size, and the number of epochs."""
    import torch

    from benchmarks.pytorch import models

    if network == "transformer":
        return models.text(16 * steps), 16, 1
    if network == "deep":
        return (torch.randn(2048, 16), torch.arange(2048) % 10), 32, 1
    x, y = map(torch.from_numpy, np.load(f"{folder}/data.npz").values())
    return (x.reshape(-1, 1, 28, 28), y.long()), 128, EPOCHS


def measurements(steps_an_epoch, epochs):
    from tb_layerstats.core import schedules, timeline

    plan = timeline.Timeline(schedules.Default(), 32, 0, 0)
    plan.begin_epoch(steps_an_epoch)
    plan.final_epoch = epochs - 1
    return plan.expected_measurements()


def contestant(network, observer, folder, steps, period):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    from benchmarks.pytorch import models

    torch.manual_seed(0)
    job, (data, size, epochs) = getattr(models, network)(), data_for(network, folder, int(steps))
    loader = DataLoader(TensorDataset(*data), size, shuffle=True)
    end_epoch = close = lambda: None
    if observer == "wandb":  # Its start and end are left out, as its users pay for those anyway.
        import wandb

        run = wandb.init(mode="offline", dir=folder, settings={"silent": True})
    pairs.start()
    if observer == "wandb":
        run.watch(job.model, log="all", log_freq=int(period))
        end_epoch = lambda: run.log({})  # noqa: E731
    elif observer != "none":
        import tb_layerstats as ls

        path = f"{folder}/{observer}"
        recorder = ls.watch(job.model, path, loss=job.loss, trace=observer == "ours")
        end_epoch, close = recorder.end_epoch, recorder.close
    for _ in range(epochs):
        for x, y in loader:
            job.step(x, y)
        end_epoch()
    close()
    pairs.finish()


def compare(network, observers, args):
    results = {observer: [] for observer in observers}
    length, epochs = (args.steps, 1) if network == "transformer" else (469, EPOCHS)
    period = math.ceil(length * epochs / measurements(length, epochs))
    for turn in range(args.rounds):
        order = observers[turn % len(observers) :] + observers[: turn % len(observers)]
        with tempfile.TemporaryDirectory() as folder:
            if network in ("mlp", "cnn"):
                from demo import fashion_mnist

                np.savez(f"{folder}/data.npz", *fashion_mnist.load()[0])
            lines = [["--contestant", network, o, folder, args.steps, period] for o in order]
            for observer, result in zip(order, pairs.race(__spec__.name, *lines), strict=True):
                results[observer].append(result)
    pairs.print_extras(network, results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(OBSERVERS), choices=OBSERVERS)
    parser.add_argument("--without", nargs="+", default=[], choices=["no trace", "wandb"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=1000, help="of the transformer")
    parser.add_argument("--contestant", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contestant:
        return contestant(*args.contestant)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # glibc tunes these to what a process has freed, which can make a watched run the faster one.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 28)}
    absent = args.without + ["wandb"] * (importlib.util.find_spec("wandb") is None)
    for network in args.networks:
        compare(network, [each for each in OBSERVERS[network] if each not in absent], args)


if __name__ == "__main__":
    main()
