"""The probe and its gradients on PyTorch, where the model runs eagerly."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from tb_layerstats.backends.keras.engines.torch.stateless import Isolation, Scope
from tb_layerstats.backends.keras.model.arrays import reducible
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.private import temporary_loss
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe, Run, Scores
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.torch import private
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer


class TorchBackward(KerasBackward):
    @contextlib.contextmanager
    def _using(self) -> Iterator[Callable[[Batch], list[torch.Tensor]]]:
        with Isolation(self._model, self._network.weights()).entered() as scope:
            yield functools.partial(self._gradients, scope)

    def _gradients(self, scope: Scope, batch: Batch) -> list[torch.Tensor]:
        with scope(), torch.enable_grad(), temporary_loss(self._model):
            sources = [weight.variable.value for weight in self.trainable]
            loss = self._loss(primitives().as_tensors(batch))
        if not loss.requires_grad:
            return [None] * len(self.trainable)
        found = torch.autograd.grad(loss, sources, allow_unused=True)
        return [None if gradient is None else gradient.to_dense() for gradient in found]


class TorchProbe(ChunkedProbe):
    _backward = TorchBackward

    @contextlib.contextmanager
    def _using(self, values: WeightValues | None) -> Iterator[Run]:
        with self._isolation.entered(values, are_first=bool(values)) as scope:
            yield functools.partial(self._call, scope)

    @functools.cached_property
    def _isolation(self) -> Isolation:
        return Isolation(self.root.module, self._network.weights())

    def _call(self, scope: Scope, chunk: Batch, index: int, consume: Consumer) -> list[Scores]:
        def hand_over(output: Output, tensor: torch.Tensor) -> None:
            with private.without_function_modes(), private.without_dispatch_modes("tb_layerstats."):
                consume(output, reducible(tensor), chunk.size)

        with scope():
            return self._forward(primitives().as_tensors(chunk.x), index, hand_over)
