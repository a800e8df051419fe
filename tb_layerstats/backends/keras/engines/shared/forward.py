"""Watches training's own forward pass, for `SummaryLayer` and `check_numerics`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.walk import ModelTree
from tb_layerstats.backends.keras.probe.calls import float_outputs, outside_loops
from tb_layerstats.backends.keras.tap.optimizers import INPUT
from tb_layerstats.core.model import Key
from tb_layerstats.stats.histogram import histogram
from tb_layerstats.summary_layer import SummaryLayer


def has_nonfinite(tensor: Any) -> Any:
    return ops.logical_not(ops.all(ops.isfinite(tensor)))


class ForwardListener:
    def __init__(self, network: ModelTree, check_numerics: bool) -> None:
        self._network, self._check_numerics = network, check_numerics
        self._nodes = outside_loops(network.nodes())
        has_summaries = any(isinstance(n.module, SummaryLayer) for n in self._nodes.values())
        self.is_needed = check_numerics or has_summaries
        self.flags: dict[tuple[int, Key], Any] = {}
        """Whether an output was not finite, by the place in the step of the update after it."""
        self.flowing: dict[Key, Any] = {}
        """What last went through each SummaryLayer."""
        self._suspects: dict[Key, None] = {}

    def visit(self, layer: Any, args: tuple, result: Any, update: int) -> None:
        if (node := self._nodes.get(id(layer))) is None:
            return
        if self._check_numerics and node.parent is None and (inputs := float_outputs(args)):
            self._flag(update, INPUT, ops.any(ops.stack([has_nonfinite(x) for _, x in inputs])))
        for name, tensor in float_outputs(result):
            key = node.name, name
            if isinstance(layer, SummaryLayer) and self._network.selection.selects(*key):
                self._send(functools.partial(self.flowing.__setitem__, key), tensor)
            if self._check_numerics:
                self._flag(update, key, has_nonfinite(tensor))

    def suspects(self) -> tuple[Key, ...]:
        """The input, and then each output in forward order, since this was last asked."""
        found, self._suspects = self._suspects, {}
        return tuple(sorted(found, key=lambda key: key != INPUT))

    def flows(self) -> dict[Key, tuple[float, np.ndarray]]:
        """Each SummaryLayer's mean and histogram."""
        self.wait()
        values = {key: on_host(x).astype(np.float64) for key, x in self.flowing.items()}
        finite = {key: x[np.isfinite(x)] for key, x in values.items()}
        return {key: (x.mean(), histogram(x)) for key, x in finite.items() if x.size}

    def wait(self) -> None:
        """Returns once all that was sent has arrived."""

    def _flag(self, update: int, key: Key, flag: Any) -> None:
        self._suspects.pop(key, None)  # The order must be that of the latest calls.
        self._suspects[key] = None
        self._send_if_true(functools.partial(self.flags.__setitem__, (update, key)), flag)

    def _send(self, store: Callable[[Any], None], tensor: Any) -> None:
        """Has the step call `store` with the tensor's value, each time that it runs."""
        raise NotImplementedError

    def _send_if_true(self, store: Callable[[Any], None], flag: Any) -> None:
        store(flag)
