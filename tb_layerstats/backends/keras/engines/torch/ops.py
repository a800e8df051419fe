"""PyTorch's tensors, as the reducers meet them under Keras."""

from collections.abc import Sequence

import numpy as np
import torch

from tb_layerstats.backends.torch.tensors.ops import TorchOps


class KerasTorchOps(TorchOps):
    def fetch(self, arrays: Sequence[torch.Tensor]) -> list[np.ndarray]:
        """Narrow floats keep their type, so that weights have one fingerprint on any device."""
        return [
            values.astype(str(tensor.dtype).removeprefix("torch."), copy=False)
            for tensor, values in zip(arrays, super().fetch(arrays), strict=True)
        ]
