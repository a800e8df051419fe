"""What each engine makes in its own way: probes, taps, and functions that change no state."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras

from tb_layerstats.backends.keras.model.walk import KerasWeight, ModelTree
from tb_layerstats.backends.keras.primitives.choice import primitives
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.tap import LoopTap

Weights = Sequence[KerasWeight]
Body = Callable[[Any, Any], object]
"""Runs a model on its first argument. The second holds the weights, in the engine's own form."""


class Stateless(Protocol):
    """Runs a model so that nothing of it changes."""

    def using(
        self, values: WeightValues | None = None
    ) -> contextlib.AbstractContextManager[Callable[[object], Any]]:
        """Gives the function of the inputs, at the present weights or at `values`."""


class Engine:
    """This base class serves a back end that cannot train, where only weights are measured."""

    call_probe: type[ChunkedProbe]
    """The probe that calls the model as `predict` does."""
    step_probe: type[TrainStepProbe]
    """The probe that runs the model's own `train_step`, where that is traced."""

    def is_chief(self, weights: Weights) -> bool:
        return primitives().process() == 0

    def stateless(
        self,
        body: Body,
        model: keras.Model,
        weights: Weights,
        batches: Sequence[object],
        size: int | None,
    ) -> Stateless:
        """`body` will meet inputs like `batches`. If `size` is given, that is their batch size."""
        raise RuntimeError(f"The model cannot be run: {primitives().obstacle()}.")

    def substituting(
        self, model: keras.Model, weights: Weights, values: WeightValues
    ) -> contextlib.AbstractContextManager[object]:
        """Inside, the model's `weights` read as `values`, which were kept before training."""
        with keras.device("cpu"):
            mapping = [(weight.variable, values[weight.key]) for weight in weights]
            return keras.StatelessScope(mapping, initialize_variables=False)

    def loop_tap(self, network: ModelTree, check_numerics: bool, trace: bool) -> LoopTap:
        raise RuntimeError(
            "Recorder needs Keras's TensorFlow back end. Set KERAS_BACKEND=tensorflow, or use "
            "the LayerStats callback, which also works on JAX and PyTorch."
        )
