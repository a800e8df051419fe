"""What each engine makes in its own way: probes, taps, and functions that change no state."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import keras

from tb_layerstats.backends.keras.model.walk import ModelTree, Weights
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.backends.keras.probe.train_step import TrainStepProbe
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.tap import LoopTap

Body = Callable[[Nest, WeightValues], Nest]
"""Runs a model on the inputs. The second argument holds the weights that the model then reads."""


class Stateless(Protocol):
    """Runs a model so that nothing of it changes."""

    def using(
        self, values: WeightValues | None = None
    ) -> AbstractContextManager[Callable[[Nest], Nest]]:
        """Gives the function of the inputs, at the present weights or at `values`."""


def _cannot_run(*_: object) -> Stateless:
    raise RuntimeError(f"The model cannot be run: {primitives().obstacle()}.")


def _in_stateless_scope(
    model: keras.Model, weights: Weights, values: WeightValues
) -> AbstractContextManager[object]:
    with keras.device("cpu"):
        mapping = [(weight.variable, values[weight.key]) for weight in weights]
        return keras.StatelessScope(mapping, initialize_variables=False)


class Engine(NamedTuple):
    """The defaults serve a back end that cannot train, where only weights are measured."""

    stateless: Callable[[Body, keras.Model, Weights, Sequence[Nest], int | None], Stateless] = (
        _cannot_run
    )
    """It also takes batches like those that will come, and their size if that is fixed."""
    call_probe: type[ChunkedProbe] = ChunkedProbe
    """The probe that calls the model as `predict` does."""
    step_probe: type[TrainStepProbe] = TrainStepProbe
    """The probe that runs the model's own `train_step`, where that is traced."""
    is_chief: Callable[[Weights], bool] = lambda _: primitives().process() == 0
    substituting: Callable[..., AbstractContextManager[object]] = _in_stateless_scope
    """Inside, a model's weights read as the values that were kept before training."""
    loop_tap: Callable[[ModelTree, Options], LoopTap] | None = None
    """Makes the tap of a `Recorder`."""
