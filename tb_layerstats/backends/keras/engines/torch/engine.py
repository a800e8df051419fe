"""What Keras does differently on PyTorch."""

import contextlib
from collections.abc import Sequence

import keras

from tb_layerstats.backends.keras.engine import Body, Engine, Weights
from tb_layerstats.backends.keras.engines.torch.probe import TorchProbe
from tb_layerstats.backends.keras.engines.torch.stateless import StatelessFunction, shielded
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.core.model import WeightValues


class TorchEngine(Engine):
    call_probe = TorchProbe

    def is_chief(self, weights: Weights) -> bool:
        return not (primitives().process() or primitives().obstacle())

    def stateless(
        self,
        body: Body,
        model: keras.Model,
        weights: Weights,
        batches: Sequence[object],
        size: int | None,
    ) -> StatelessFunction:
        return StatelessFunction(body, model, weights)

    def substituting(
        self, model: keras.Model, weights: Weights, values: WeightValues
    ) -> contextlib.AbstractContextManager[object]:
        return shielded(model, weights, values)
