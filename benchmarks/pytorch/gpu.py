"""What `watch` adds to GPT-2 small and ResNet50 on a GPU, in bfloat16, eager and compiled.

A twin that is not watched takes turns with the watched model. Both have been compiled and warmed
up before. The time is the GPU's own, idle stretches included, from before `watch` to after `close`.
"""

import argparse
import contextlib
import copy
import itertools
import tempfile
import warnings
from unittest import mock

import torch

import tb_layerstats as ls
from benchmarks.pytorch import models
from tb_layerstats.backends.torch.tensors.transfer import Transfer

TURN = 100
"""The watched model's steps in one turn."""
BATCH_SIZES = {"gpt2": 16, "resnet50": 256}


class Stopwatch:
    """It makes the host wait only when it is read."""

    def __init__(self):
        self._events = []

    def __enter__(self, *_):
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()

    __exit__ = __enter__

    def seconds(self):
        torch.cuda.synchronize()
        pairs = zip(self._events[::2], self._events[1::2], strict=True)
        return sum(start.elapsed_time(end) for start, end in pairs) / 1000


def batches_for(network):
    size = BATCH_SIZES[network]
    with torch.device("cuda"):
        if network == "gpt2":
            return [models.text(size, 1024, 50_257) for _ in range(256)]
        made = (models.images(size, 224) for _ in range(16))
        return [
            (x.to(memory_format=torch.channels_last), torch.randint_like(y, 1000)) for x, y in made
        ]


def trainer(job, batches, is_compiled):
    """Returns the model to watch, and a function that trains it for some steps."""
    job.model.to("cuda", memory_format=torch.channels_last)
    model, stream = torch.compile(job.model) if is_compiled else job.model, itertools.cycle(batches)

    def train(steps):
        for x, y in itertools.islice(stream, steps):
            job.optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = job.loss(model(x).flatten(0, -2), y.flatten())
            loss.backward()
            job.optimizer.step()

    train(5)
    job.optimizer.state.clear()  # Otherwise it would pass for a run that resumes.
    return model, train


@contextlib.contextmanager
def counting_waits():
    """Gives a function that tells how often the host has waited for the GPU so far."""
    waits, show, unpack = [], warnings.showwarning, Transfer.result

    def hear(message, *details):
        waits.append(1) if "called a synchronizing" in str(message) else show(message, *details)

    def wait_for(transfer):  # PyTorch's own report leaves out waits for an event.
        if not transfer.is_done():
            waits.append(1)
        return unpack(transfer)

    with warnings.catch_warnings(), mock.patch.object(Transfer, "result", wait_for):
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = hear
        torch.cuda.set_sync_debug_mode("warn")
        yield waits.__len__
        torch.cuda.set_sync_debug_mode("default")


def compare(network, is_compiled, args, folder):
    job, batches = getattr(models, network)(), batches_for(network)
    _, train_twin = trainer(copy.deepcopy(job), batches, is_compiled)
    model, train = trainer(job, batches, is_compiled)
    watched, plain, waiting = Stopwatch(), Stopwatch(), set()
    twin_steps = max(round(args.share * TURN), 1)
    with counting_waits() as waits:
        train_twin(1)
        usual = waits()  # The model itself may wait.
        with watched:
            recorder = ls.watch(model, folder, loss=job.loss)
        for first in range(1, args.steps + 1, TURN):
            with watched:
                for step in range(first, first + TURN):
                    before = waits()
                    train(1)
                    if waits() - before > usual:
                        waiting.add(step)
            with plain:
                train_twin(twin_steps)
        with watched:
            recorder.close()
    ours, none = watched.seconds(), plain.seconds() * TURN / twin_steps
    measured = set(ls.read(folder)["step"].tolist())
    print(
        f"{network}, {'compiled' if is_compiled else 'eager'}: {ours:.1f} s against {none:.1f} s, "
        f"{ours / none - 1:+.2%}, with {len(measured)} measurements. Other steps that "
        f"synchronise: {sorted(waiting - measured)[:20]}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--share", type=float, default=1, help="of the steps that the twin takes")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        return print("There is no GPU.")
    torch.backends.cudnn.benchmark = True
    for network, mode in itertools.product(args.networks, args.modes):
        with tempfile.TemporaryDirectory() as folder:
            compare(network, mode == "compiled", args, folder)


if __name__ == "__main__":
    main()
