"""Reads the moments of Adam and its kin, which show how many gradients are smaller than ε."""

import functools
import math
from collections.abc import Iterable, Iterator

import keras

from tb_layerstats.backends.keras import private
from tb_layerstats.backends.keras.model.variables import key_of, read_in_place
from tb_layerstats.stats.gradients import AdamState

_IS_CORRECTED = {
    keras.optimizers.Adam.update_step: False,
    keras.optimizers.Nadam.update_step: True,
    keras.optimizers.Lamb.update_step: True,
}
"""Whether an update takes the root after it has corrected the second moment's bias."""


class OptimizerStates:
    def __init__(self, optimizers: Iterable[keras.Optimizer]) -> None:
        self._optimizers = set(optimizers)
        self._limit_of = functools.cache(_limit_of)  # It may wait for the device.

    def state_of(self, key: int) -> AdamState | None:
        if key not in self._places:
            return None
        optimizer, index = self._places[key]
        second, first = private.moments(optimizer, index)
        return AdamState(read_in_place(second), read_in_place(first), self._limit_of(optimizer))

    @functools.cached_property
    def _places(self) -> dict[int, tuple[keras.Optimizer, int]]:
        return {
            key_of(variable): (optimizer, index)
            for optimizer in _innermost(self._optimizers)
            if getattr(type(optimizer), "update_step", None) in _IS_CORRECTED and optimizer.built
            for index, variable in enumerate(private.optimizer_variables(optimizer))
        }


def _limit_of(optimizer: keras.Optimizer) -> float:
    if not _IS_CORRECTED[type(optimizer).update_step]:
        return float(optimizer.epsilon)
    steps = int(keras.ops.convert_to_numpy(optimizer.iterations))
    return float(optimizer.epsilon) * math.sqrt(1 - float(optimizer.beta_2) ** steps)


def _innermost(optimizers: Iterable[keras.Optimizer]) -> Iterator[keras.Optimizer]:
    for optimizer in optimizers:
        inner = private.unscaled(optimizer)
        yield from _innermost(inner.optimizers) if hasattr(inner, "optimizers") else [inner]
