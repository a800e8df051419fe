"""Tells a second stage of training from a new start, as when each fold resets the same model."""

import numpy as np
import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.by_hand import values_of
from tb_layerstats.backends.torch.tensors.transfer import Transfer

_MATRICES, _VALUES, _FEWEST_VALUES = 8, 256, 32
_UNRELATED = 0.5
"""The cosine of two draws of so many values is nearly always less."""
_SAME_SIZE = 1.33


class FirstWeights:
    """A sample of the matrices that are about to be trained."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        learning = (
            each for each in parameters if each.requires_grad and not private.is_encoded(each)
        )
        built = (each for each in learning if not torch.nn.parameter.is_lazy(each))
        self._matrices = [each for each in built if each.ndim > 1][:_MATRICES]
        self._first = self._sample()

    def are_back(self) -> bool:
        """Whether they have been restored, or drawn anew. It waits for the device.

        Training that takes weights this far from the first ones also changes their size.
        """
        first, present = values_of(self._first), values_of(self._sample())
        if len(first) < _FEWEST_VALUES or first.shape != present.shape:
            return False
        old, new = np.linalg.norm(first), np.linalg.norm(present)
        is_as_large = old / _SAME_SIZE < new < old * _SAME_SIZE
        return bool(
            is_as_large and (first @ present < _UNRELATED * old * new or (first == present).all())
        )

    def _sample(self) -> Transfer:
        flats = (private.local_part(each).reshape(-1) for each in self._matrices)
        return Transfer([flat[:: flat.numel() // _VALUES | 1] for flat in flats])
