"""The probe and its gradients on PyTorch, where the model runs eagerly."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import torch

from tb_layerstats.backends.keras.engines.torch.stateless import isolated_model
from tb_layerstats.backends.keras.model.arrays import reducible
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.private import temporary_loss
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe, Run, Scores
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer


class TorchBackward(KerasBackward):
    @contextlib.contextmanager
    def _using(self) -> Iterator[Callable[[Batch], list[torch.Tensor]]]:
        with isolated_model(self._model, self._network.weights(), training=True):
            yield self._gradients

    def _gradients(self, batch: Batch) -> list[torch.Tensor]:
        with (
            keras.StatelessScope(collect_losses=True),
            torch.enable_grad(),
            temporary_loss(self._model),
        ):
            loss = self._loss(primitives().as_tensors(batch))
        if not loss.requires_grad:
            return [None] * len(self.trainable)
        sources = [weight.variable.value for weight in self.trainable]
        found = torch.autograd.grad(loss, sources, allow_unused=True)
        return [None if gradient is None else gradient.to_dense() for gradient in found]


class TorchProbe(ChunkedProbe):
    _backward = TorchBackward

    @contextlib.contextmanager
    def _using(self, values: WeightValues | None) -> Iterator[Run]:
        with isolated_model(self.root.module, self._network.weights(), values):
            yield self._call

    def _call(self, chunk: Batch, index: int, consume: Consumer) -> list[Scores]:
        with keras.StatelessScope(collect_losses=True):
            return self._forward(
                primitives().as_tensors(chunk.x),
                index,
                lambda output, tensor: consume(output, reducible(tensor), chunk.size),
            )
