"""What a default measurement costs, in training steps, as one size of a model grows.

A model that is measured at every step takes turns with a twin that is not watched. The cost is the
difference, in steps of the twin. The first measurement is left out.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time

import torch
from torch import nn

import tb_layerstats as ls
from benchmarks import pairs
from benchmarks.pytorch import models

_EXAMPLES = 1024
"""The most that a default probe takes."""


def classifier(classes=10, width=256, depth=2, batch=128):
    job = models.with_adam(nn.Sequential(*models.dense(*[width] * (depth + 1), classes)))
    return job, (torch.randn(_EXAMPLES, width), torch.randint(classes, (_EXAMPLES,))), batch


def language_model(classes=256, width=128, depth=2, length=64, batch=8):
    job = models.transformer(classes, depth, width, length)
    return job, models.text(_EXAMPLES, length, classes), batch


SWEEPS = {
    classifier: {
        "classes": (2, 20, 100, 1000, 8000, 30_000, 150_000),
        "width": (16, 64, 256, 1024, 4096),
        "depth": (1, 8, 64),
        "batch": (1, 16, 1024),
    },
    language_model: {
        "classes": (2, 100, 1000, 8000, 30_000, 150_000),
        "width": (32, 256, 1024),
        "depth": (1, 8, 32),
        "length": (8, 256, 1024),
        "batch": (1, 32, 128),
    },
}


def costs(job, data, size, rounds, clock):
    """For each round, the seconds of a plain step, and those that a measurement adds to one."""
    twin, times = copy.deepcopy(job), []
    batches = list(zip(*(each.split(size) for each in data), strict=True))

    def timed(each, batch):
        began = clock()
        each.step(*batch)
        return clock() - began

    options = {"loss": job.loss, "data": batches, "schedule": ls.schedule.steps(1)}
    with tempfile.TemporaryDirectory() as folder, ls.watch(job.model, folder, **options):
        for batch in itertools.islice(itertools.cycle(batches), rounds + 1):
            step = timed(twin, batch)
            times.append((step, timed(job, batch) - step))
    return times[1:]


def main():
    kinds = {kind.__name__: kind for kind in SWEEPS}
    sizes = list(SWEEPS[language_model])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    for name, size in itertools.product(args.models, args.sizes):
        for value in SWEEPS[kinds[name]].get(size, ()):
            torch.manual_seed(0)
            times = costs(*kinds[name](**{size: value}), args.rounds, clock)
            step, added = (1000 * statistics.median(each) for each in zip(*times, strict=True))
            steps = pairs.spread([measurement / step for step, measurement in times])
            print(f"{name}, {size} {value:,}: {added:.0f} ms, or {steps} steps of {step:.1f} ms")


if __name__ == "__main__":
    main()
