"""What Keras does differently on PyTorch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from tb_layerstats.backends.keras.engine import Engine
from tb_layerstats.backends.keras.engines.torch.fit import TorchFit
from tb_layerstats.backends.keras.engines.torch.ops import KerasTorchOps
from tb_layerstats.backends.keras.engines.torch.probe import TorchProbe
from tb_layerstats.backends.keras.engines.torch.stateless import StatelessFunction, shielded
from tb_layerstats.backends.keras.walk import KerasWeight
from tb_layerstats.backends.torch.model import isolation
from tb_layerstats.core.model import WeightValues


class TorchEngine(Engine):
    ops = KerasTorchOps()
    fit_adapter = TorchFit
    call_probe = TorchProbe

    def process(self) -> int:
        is_one_of_several = torch.distributed.is_available() and torch.distributed.is_initialized()
        return int(torch.distributed.get_rank()) if is_one_of_several else 0

    def is_chief(self, weights: Sequence[KerasWeight]) -> bool:
        return not (self.process() or self.obstacle())

    @contextlib.contextmanager
    def own_random_streams(self) -> Iterator[None]:
        device = keras.ops.zeros(()).device
        with super().own_random_streams(), isolation.own_random_streams([device]):
            yield

    def obstacle(self) -> str:
        if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
            return "under ModelParallel on PyTorch no process can read them alone, nor the weights"
        return ""

    def stateless(
        self,
        body: Callable[[Any, Any], Any],
        model: Any,
        weights: Sequence[KerasWeight],
        batches: Sequence[Any],
        size: int | None,
    ) -> StatelessFunction:
        return StatelessFunction(body, model, weights)

    def holding(
        self, model: Any, weights: Sequence[KerasWeight], values: WeightValues
    ) -> contextlib.AbstractContextManager[object]:
        return shielded(model, weights, values)


ENGINE = TorchEngine()
