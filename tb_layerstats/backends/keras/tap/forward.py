"""Watches training's own forward pass, for `SummaryLayer` and `check_numerics`."""

import math
from collections.abc import Iterable

from keras import ops

from tb_layerstats.backends.blame import MINUS_INF, SPOILT
from tb_layerstats.backends.keras.model.intercept import Call, Listener
from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree, Weights
from tb_layerstats.backends.keras.primitives import Nest, Tensor, primitives
from tb_layerstats.backends.keras.probe.calls import float_outputs, outside_loops
from tb_layerstats.core.model import Key
from tb_layerstats.faults import Faults
from tb_layerstats.summary_layer import SummaryLayer

INPUT: Key = ("", "")
"""Stands for the batch among the tensors that may be to blame."""


def has_nonfinite(tensor: Tensor) -> Tensor:
    return ops.logical_not(ops.all(ops.isfinite(primitives().values_of(tensor))))


def state_of(tensor: Tensor) -> Tensor:
    """Gives 0, `MINUS_INF` or `SPOILT`."""
    values = primitives().values_of(tensor)
    lesser = ops.cast(ops.any(ops.equal(values, -math.inf)), "int32") * MINUS_INF
    return ops.where(ops.all(ops.less(values, math.inf)), lesser, SPOILT)


def backward_order(weights: Weights, outputs: Iterable[Key]) -> list[int]:
    """The places of `weights` in the order of the backward pass, given that of the forward pass."""
    called = {layer: place for place, (layer, _) in enumerate(outputs)}

    def depth(index: int) -> int:
        layer = weights[index].layer
        while layer and layer not in called:
            layer = layer.rpartition("/")[0]
        return called.get(layer, -1)

    return sorted(range(len(weights)), key=depth)[::-1]


class ForwardListener:
    def __init__(self, network: ModelTree, check_numerics: bool) -> None:
        self._network, self._check_numerics = network, check_numerics
        self._nodes: dict[int, KerasNode] = {}
        self._looked_up: set[int] = set()

    def is_needed(self) -> bool:
        return self._check_numerics or any(
            isinstance(node.module, SummaryLayer) for node in self._network.nodes()
        )

    def listener(self, faults: Faults) -> Listener:
        def listen(call: Call) -> Nest:
            result = call.proceed()
            if self._check_numerics or isinstance(call.owner, SummaryLayer):
                with faults.guard("watching the forward pass"), primitives().own_ops():
                    self._visit(call, result)
            return result

        return listen

    def _visit(self, call: Call, result: Nest) -> None:
        if (layer := id(call.owner)) not in self._nodes and layer not in self._looked_up:
            self._nodes = outside_loops(self._network.nodes())  # The model may have grown.
            self._looked_up.add(layer)
        if (node := self._nodes.get(layer)) is None:
            return
        # With several models, one's input is often another's output, and not the batch.
        takes_batch = node.parent is None and len(self._network.models) == 1
        if self._check_numerics and takes_batch and (inputs := self._tensors_in(call.args)):
            self._flag(INPUT, ops.max(ops.stack([state_of(x) for _, x in inputs])))
        for name, tensor in self._tensors_in(result):
            key = node.name, name
            if isinstance(call.owner, SummaryLayer) and self._network.selection.selects(*key):
                self._keep(key, primitives().values_of(tensor))
            if self._check_numerics:
                self._flag(key, state_of(tensor))

    def _tensors_in(self, structure: Nest) -> list[tuple[str, Tensor]]:
        return float_outputs(structure)

    def _keep(self, key: Key, tensor: Tensor) -> None:
        """Takes what passes through a `SummaryLayer`."""
        raise NotImplementedError

    def _flag(self, key: Key, state: Tensor) -> None:
        raise NotImplementedError
