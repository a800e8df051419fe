"""Reading back what a test wrote, and running programs."""

import contextlib
import os
import subprocess
import sys
import warnings
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.util.tensor_util import make_ndarray

import tb_layerstats as ls

ROOT = Path(__file__).parent.parent
OLD_KERAS = tuple(map(int, version("keras").split(".")[:2])) < (3, 16)


class Table:
    """`ls.read` of one run, by (step, layer, tensor, statistic)."""

    def __init__(self, logdir):
        self.logdir, columns = logdir, ls.read(logdir)
        keys = zip(*(columns[n].tolist() for n in ("step", "layer", "tensor", "statistic")))  # noqa: B905
        self.cells = dict(zip(keys, columns["value"].tolist(), strict=True))
        self.epochs = dict(zip(columns["step"].tolist(), columns["epoch"].tolist(), strict=True))
        self.steps = list(self.epochs)

    def __getitem__(self, key):
        return self.cells[key]

    def __contains__(self, key):
        return key in self.cells

    def tensors(self, statistic, step=None):
        """The (layer, tensor) pairs that have the statistic, in recorded order."""
        step = self.steps[-1] if step is None else step
        return [key[1:3] for key in self.cells if key[0] == step and key[3] == statistic]

    def layers(self, statistic, step=None):
        return list(dict.fromkeys(layer for layer, _ in self.tensors(statistic, step)))

    def traced(self, statistic, layer=""):
        """{step: value} of the trace."""
        return traced(self.logdir, statistic, layer)

    def over_time(self, statistic, layer="", tensor=""):
        return {k[0]: v for k, v in self.cells.items() if k[1:] == (layer, tensor, statistic)}


def traced(logdir, statistic, layer=""):
    columns = ls.read(logdir, trace=True)
    chosen = (columns["statistic"] == statistic) & (columns["layer"] == layer)
    steps = columns["step"][chosen].tolist()
    assert len(set(steps)) == len(steps)
    return dict(zip(steps, columns["value"][chosen].tolist(), strict=True))


def contents(folder):
    """Everything below a folder, with the bytes of each file."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def summaries(logdir):
    """{(run, tag): [(step, array)]}, through TensorBoard's own reader."""
    found = defaultdict(list)
    for path in sorted(Path(logdir).rglob("*tfevents*")):
        run = path.parent.relative_to(logdir).as_posix()
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[run, value.tag].append((event.step, make_ndarray(value.tensor)))
    return dict(found)


@contextlib.contextmanager
def our_warnings():
    """Yields a list that, afterwards, holds this package's warnings and any arithmetic ones."""
    ours = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ours
    ours += [
        str(w.message)
        for w in caught
        if "tb_layerstats" in str(w.message) or f"tb_layerstats{os.sep}" in w.filename
    ]


@contextlib.contextmanager
def quiet():
    with our_warnings() as said:
        yield
    assert said == [], said


def start_python(*arguments, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes | options
    )


def run_python(*arguments, **options):
    """Returns what it printed."""
    with start_python(*arguments, **options) as process:
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, errors[-4000:]
    return output
