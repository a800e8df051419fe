"""Brings what the forward pass shows to the host."""

import functools
from collections.abc import Callable

import numpy as np

from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.primitives import Tensor
from tb_layerstats.backends.keras.tap.forward import INPUT, ForwardListener
from tb_layerstats.core.model import Key
from tb_layerstats.stats.histogram import histogram


class HostListener(ForwardListener):
    def __init__(self, network: ModelTree, check_numerics: bool) -> None:
        super().__init__(network, check_numerics)
        self.update = 0
        """The index, within the step, of the optimizer's next update."""
        self.flags: dict[tuple[int, Key], Tensor] = {}
        """The `state_of` each output, by the index of the update after it."""
        self.flowing: dict[Key, Tensor] = {}
        """What last went through each SummaryLayer."""
        self._suspects: dict[Key, None] = {}

    def suspects(self) -> tuple[Key, ...]:
        """The input, and then each output in forward order, since the previous update."""
        found, self._suspects, self.update = self._suspects, {}, self.update + 1
        return tuple(sorted(found, key=lambda key: key != INPUT))

    def flows(self) -> dict[Key, tuple[float, np.ndarray]]:
        """Each SummaryLayer's mean and histogram."""
        self.wait()
        values = {key: on_host(x).astype(np.float64) for key, x in self.flowing.items()}
        finite = {key: x[np.isfinite(x)] for key, x in values.items()}
        return {key: (x.mean(), histogram(x)) for key, x in finite.items() if x.size}

    def wait(self) -> None:
        """Returns once all that was sent has arrived."""

    def _keep(self, key: Key, tensor: Tensor) -> None:
        self._send(functools.partial(self.flowing.__setitem__, key), tensor)

    def _flag(self, key: Key, state: Tensor) -> None:
        self._suspects.pop(key, None)  # The order must be that of the latest calls.
        self._suspects[key] = None
        store = functools.partial(self.flags.__setitem__, (self.update, key))
        self._send_if_true(store, state)

    def _send(self, store: Callable[[Tensor], None], tensor: Tensor) -> None:
        """Has the step call `store` with the tensor's value, each time that it runs."""
        raise NotImplementedError

    def _send_if_true(self, store: Callable[[Tensor], None], flag: Tensor) -> None:
        store(flag)
