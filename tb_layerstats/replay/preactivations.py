"""What goes into each activation function during a forward pass."""

from collections import Counter
from collections.abc import Callable, Collection

import keras
import numpy as np

from tb_layerstats.backends.keras.engines.choice import engine
from tb_layerstats.backends.keras.model.arrays import on_host
from tb_layerstats.backends.keras.model.intercept import Call, layer_calls
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.primitives import primitives
from tb_layerstats.backends.keras.probe.calls import outside_loops
from tb_layerstats.backends.keras.probe.chunked import ChunkedProbe
from tb_layerstats.stats import Array

_FUNCTIONS = tuple(
    getattr(keras.layers, name) for name in ("ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax")
)


class PreactivationPass:
    """Runs a probe's examples, and keeps the pre-activations of the `wanted` layers."""

    def __init__(self, network: KerasNetwork, probe: ChunkedProbe, wanted: Collection[str]) -> None:
        self.probe, self._wanted = probe, wanted
        self._nodes = outside_loops(network.nodes())
        self.layers: list[str] = []
        """All the layers that have a pre-activation, wanted or not, in forward order."""
        inputs = [batch.x for batch in probe.examples.batches]
        self._function = engine().stateless(
            self._forward, probe.root.module, network.weights(), inputs, probe.fixed_size
        )
        with self._function.using() as function:
            function(next(probe.chunks()).x)

    def gather(self, reduce: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
        with self._function.using() as function:
            results = (function(chunk.x) for chunk in self.probe.chunks())
            chunks = [
                {k: reduce(on_host(each[k])) for k in self.layers if k in each} for each in results
            ]
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def _forward(self, x: object, _weights: object) -> dict[str, Array]:
        found: dict[str, Array] = {}
        scope = primitives().scope()
        calls: Counter[str] = Counter()

        def listener(call: Call) -> object:
            if (node := self._nodes.get(id(layer := call.owner))) is None:
                return call.proceed()
            calls[node.name] += 1
            name = node.name if calls[node.name] == 1 else f"{node.name}#{calls[node.name]}"
            seen = list(call.args[:1]) if isinstance(layer, _FUNCTIONS) else []
            result = _noting_activation_inputs(layer, call.proceed, seen)
            if len(seen) == 1 and primitives().is_float(seen[0]) and primitives().scope() == scope:
                found[name] = getattr(seen[0], "flat_values", seen[0])  # It may be ragged.
            return result

        model = self.probe.root.module
        with layer_calls(listener):
            model(x, training=False) if isinstance(model, keras.Layer) else model(x)
        self.layers = list(found)
        return {k: keras.ops.cast(v, "float32") for k, v in found.items() if k in self._wanted}


def _noting_activation_inputs(layer: keras.Layer, call: Callable[[], object], seen: list) -> object:
    """Keras has no hook before a layer's `activation`, so that is wrapped during the call."""
    function = vars(layer).get("activation")
    is_layer = isinstance(function, keras.Layer)
    if not callable(function) or is_layer or function is keras.activations.linear:
        return call()

    def activation(x: object, *args: object, **kwargs: object) -> object:
        seen.append(x)
        return function(x, *args, **kwargs)

    vars(layer)["activation"] = activation
    try:
        return call()
    finally:
        vars(layer)["activation"] = function
