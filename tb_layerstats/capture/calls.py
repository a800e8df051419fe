"""Names the tensors that layers return during one forward pass."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tb_layerstats.capture.walk import Node
from tb_layerstats.record.model import Layer, Tensor

Key = tuple[str, str]


@dataclass(eq=False)
class Output:
    layer: Layer
    name: str
    shape: tuple[int, ...]
    activation: str
    """The function that made this tensor, also where its layer only passes it on."""
    same_as: Key
    """The first output that is this very tensor: dropout, at inference, returns its input."""
    is_output: bool = False

    @property
    def key(self) -> Key:
        return self.layer.name, self.name

    def describe(self) -> Tensor:
        return Tensor(*self.key, "activation", self.shape, is_output=self.is_output)


def in_current_graph(tensor: Any) -> bool:
    """False for a tensor inside a loop or branch, and for one from another trace."""
    if not tf.is_tensor(tensor) or isinstance(tensor, keras.KerasTensor):
        return False
    tensor = values_of(tensor)
    if not tf.is_symbolic_tensor(tensor):
        return bool(tf.executing_eagerly())
    return not tf.executing_eagerly() and tensor.graph is tf.compat.v1.get_default_graph()


def values_of(tensor: Any) -> Any:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor | tf.IndexedSlices) else tensor


def float_outputs(result: Any) -> list[tuple[str, Any]]:
    """Each floating-point tensor in a layer's result, under its name."""
    return [
        (f"output_{index}" if index else "output", tensor)
        for index, tensor in enumerate(keras.tree.flatten(result))
        if isinstance(tensor, tf.Tensor | tf.RaggedTensor) and tensor.dtype.is_floating
    ]


def outside_loops(nodes: Iterable[Node]) -> dict[int, Node]:
    """By id, the layers that are not called once for every time step."""
    found: dict[int, Node] = {}
    looped: set[Node] = set()
    for node in nodes:
        if node.parent and (node.parent in looped or isinstance(node.parent.module, _LOOPS)):
            looped.add(node)
        else:
            found[id(node.module)] = node
    return found


_LOOPS = (keras.layers.RNN, keras.layers.TimeDistributed)


class CallLog:
    """Make it where the forward pass starts, and show it each layer's result."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.outputs: list[Output] = []
        self._nodes = outside_loops(nodes)
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._calls: Counter[Node] = Counter()
        self._latest: dict[int, tuple[Output, Any]] = {}  # the tensor is kept, and so its id

    def is_at_top(self) -> bool:
        return self._graph is (None if tf.executing_eagerly() else tf.compat.v1.get_default_graph())

    def visit(self, module: Any, result: Any) -> list[tuple[Output, Any]]:
        node = self._nodes.get(id(module))
        if node is None or not self.is_at_top():
            return []
        self._calls[node] += 1
        call = self._calls[node]
        layer = node.describe(node.name if call == 1 else f"{node.name}#{call}")
        found = []
        for name, tensor in float_outputs(result):
            earlier = self._latest.get(id(tensor), (None,))[0]
            if earlier and (isinstance(module, keras.Model) or node.parent is None):
                continue  # a container adds nothing to its last layer
            shape = tuple(-1 if size is None else size for size in (tensor.shape or [None])[1:])
            activation = layer.activation if name == "output" else ""  # not an LSTM's cell state
            output = Output(layer, name, shape, activation, (layer.name, name))
            if earlier:
                output.activation, output.same_as = earlier.activation, earlier.same_as
            self._latest[id(tensor)] = output, tensor
            found.append((output, tensor))
        self.outputs += [output for output, _ in found]
        return found

    def model_outputs(self, result: Any) -> list[Output | None]:
        """One for each leaf of what the model returned; None where it is no float tensor."""
        found = [self._latest.get(id(leaf), (None,))[0] for leaf in keras.tree.flatten(result)]
        for output in filter(None, found):
            output.is_output = True
        return found
