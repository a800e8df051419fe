"""PyTorch's tensors, as the reducers meet them under Keras."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import torch

from tb_layerstats.backends.keras.primitives.base import Primitives
from tb_layerstats.backends.torch.model import random_streams
from tb_layerstats.backends.torch.tensors.ops import TorchOps


class KerasTorchOps(TorchOps):
    def fetch(self, arrays: Sequence[torch.Tensor]) -> list[np.ndarray]:
        """Narrow floats keep their type, so that weights have one fingerprint on any device."""
        return [
            values.astype(str(tensor.dtype).removeprefix("torch."), copy=False)
            for tensor, values in zip(arrays, super().fetch(arrays), strict=True)
        ]


class TorchPrimitives(Primitives):
    ops = KerasTorchOps()

    def process(self) -> int:
        is_one_of_several = torch.distributed.is_available() and torch.distributed.is_initialized()
        return int(torch.distributed.get_rank()) if is_one_of_several else 0

    @contextlib.contextmanager
    def own_random_streams(self) -> Iterator[None]:
        with super().own_random_streams(), random_streams.own_random_streams():
            yield

    def obstacle(self) -> str:
        if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
            return "under ModelParallel on PyTorch no process can read them alone, nor the weights"
        return ""
