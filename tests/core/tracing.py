"""Runs made-up steps through the real tracer."""

from types import SimpleNamespace

import numpy as np

from tb_layerstats.core.schedules import Clock
from tb_layerstats.core.tap import Steps
from tb_layerstats.core.tracing import Tracer
from tb_layerstats.faults import Faults
from tb_layerstats.selection import EVERYTHING
from tb_layerstats.storage import trace_codec
from tb_layerstats.storage.logdir import load_folder
from tb_layerstats.storage.trace import Trace

LAYERS = ("a", "b", "c", "out")


class Story:
    """A sound run of falling, noisy losses, which a test can then spoil. Row i is step i + 1."""

    def __init__(self, count=900, seed=0, noise=0.1, layers=LAYERS):
        self.rng, self.layers = np.random.default_rng(seed), layers
        trend = 0.4 + 1.9 * np.exp(-np.arange(count) / 60)
        self.loss = trend * self.rng.lognormal(0, noise, count)
        self.norms = self.rng.lognormal(0, noise, (count, len(layers)))
        self.rate = np.full(count, 1e-3)
        self.optimizers, self.leaps = 1, []

    def spoil(self, first, last=None, loss=None, norm=None, layer=slice(None)):
        """Sets the loss of those steps, and multiplies their norms."""
        rows = slice(first - 1, last or first)
        if loss is not None:
            self.loss[rows] = loss
        if norm is not None:
            self.norms[rows, layer] *= norm
        return self

    def tell(self, writer, start=0, stop=None, epoch_length=250, stride=1):
        keys = tuple(range(len(self.layers)))
        weights = [SimpleNamespace(key=k, layer=self.layers[k], name="kernel") for k in keys]
        network = SimpleNamespace(selection=EVERYTHING, weights=lambda: weights)
        clock, given = Clock(start), [start]

        def fetch(wait, is_last):
            rows, given[0] = slice(given[0], clock.step), clock.step
            if not (count := clock.step - rows.start):
                return []
            rates = np.repeat(self.rate[rows, None], 2, axis=1)
            squares = self.norms[rows] * np.abs(self.norms[rows])
            has_loss, optimizers = np.ones(count, bool), np.full(count, self.optimizers)
            return [Steps(self.loss[rows], has_loss, rates, optimizers, keys, squares)]

        source = SimpleNamespace(end_steps=lambda *_: None, fetch=fetch, agree=lambda _, yes: yes)
        past = load_folder(writer.directory) if writer.directory else None
        tracer = Tracer(
            source, network, writer, Faults(), past, lambda: self.leaps.append(clock.step)
        )
        while clock.step < (stop or len(self.loss)):
            clock.epoch = clock.step // epoch_length
            clock.epoch_start, clock.step = clock.epoch * epoch_length, clock.step + stride
            tracer.advance(clock, stride, None)
        tracer.flush(is_last=True)

    def trace(self, **options):
        blobs = []

        def write(step, values):
            blobs.extend(value.tensor.string_val[0] for value in values)

        self.tell(SimpleNamespace(directory="", write=write), **options)
        return Trace(map(trace_codec.decode, blobs))
