"""The probe and its gradients on PyTorch, where the model runs eagerly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

from tb_layerstats.backends.keras.engines.shared.probe import OpsBackward, OpsProbe
from tb_layerstats.backends.keras.engines.torch.stateless import shielded
from tb_layerstats.backends.keras.model.arrays import reducible
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.keras.probe.chunked import Run, Way
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer


class TorchBackward(OpsBackward):
    @contextlib.contextmanager
    def _using(self) -> Iterator[Callable[[Batch], list[Any]]]:
        with shielded(self._model, self._network.weights(), training=True):
            yield self._gradients

    def _gradients(self, batch: Batch) -> list[Any]:
        with keras.StatelessScope(collect_losses=True), torch.enable_grad():
            loss = self._loss(primitives().as_tensors(batch))
        if not loss.requires_grad:
            return [None] * len(self.trainable)
        sources = [weight.variable.value for weight in self.trainable]
        found = torch.autograd.grad(loss, sources, allow_unused=True)
        return [None if gradient is None else gradient.to_dense() for gradient in found]


class TorchProbe(OpsProbe):
    """Implements `core.protocols.Probe`. Raises, when made, if the model cannot run."""

    _backward = TorchBackward

    def _ways(self) -> list[Way]:
        return [Way(size, "eager") for size in self._sizes()]

    def _try(self, way: Way) -> None:
        sizes: list[int] = []
        chunk = self._first_chunk(2)
        with self._using(None) as run:
            run(chunk, 0, lambda _, value, n: sizes.append(value.nbytes // n))
        self.example_bytes, self._example_values = sizes, self._chunk_values // chunk.size

    @contextlib.contextmanager
    def _using(self, values: WeightValues | None) -> Iterator[Run]:
        with shielded(self.root.module, self._network.weights(), values):
            yield self._call

    def _call(self, chunk: Batch, index: int, consume: Consumer) -> list[Any]:
        with keras.StatelessScope(collect_losses=True):
            return self._forward(
                primitives().as_tensors(chunk.x),
                index,
                lambda output, tensor: consume(output, reducible(tensor), chunk.size),
            )
