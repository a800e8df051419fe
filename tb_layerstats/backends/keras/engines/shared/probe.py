"""Runs the probe's examples through a model, and hands over every layer's output."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tb_layerstats.backends.keras.model.arrays import widened
from tb_layerstats.backends.keras.private import spare_loss
from tb_layerstats.backends.keras.probe.backward import KerasBackward
from tb_layerstats.backends.keras.probe.calls import LayerCalls, float_outputs
from tb_layerstats.backends.keras.probe.chunked import BATCH_SIZE, ChunkedProbe
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import Key


class OpsProbe(ChunkedProbe):
    _chunk_values = 0
    """Those in all distinct outputs of the latest pass."""

    def _chunk_size(self) -> int:
        """A chunk passes training's batch size only where no layer has positions, since attention
        and convolutions make far larger tensors than their outputs."""
        is_flat = self.outputs and all(len(output.shape) < 2 for output in self.outputs)
        harmless = self.examples.size if is_flat else self._training_size() or BATCH_SIZE
        return self._fitting(harmless, max(sum(self.example_bytes), 4 * self._example_values))

    def _forward(self, inputs: Any, index: Any, hand_over: Callable[[Output, Any], None]) -> Any:
        """Call it in a stateless scope."""
        self._advance_seeds(index)
        log = LayerCalls(self._nodes)
        handed: set[Key] = set()
        sizes: dict[Key, int] = {}

        def listener(layer: Any, _args: tuple, _kwargs: dict, call: Callable[[], Any]) -> Any:
            result = log.run(layer, call, self._network.selection)
            for output, tensor in log.visit(layer, result):
                if not output.is_attention:
                    sizes[output.same_as] = math.prod(tensor.shape)
                if output.same_as not in handed and self._network.selection.selects(*output.key):
                    handed.add(output.same_as)
                    hand_over(output, widened(tensor))
            return result

        scores = self._pass(inputs, log, listener)
        self.outputs, self._chunk_values = log.outputs, sum(sizes.values())
        return scores


class OpsBackward(KerasBackward):
    def _loss(self, batch: Batch) -> Any:
        with spare_loss(self._model):
            return super()._loss(batch)

    def _projection(self, result: Any) -> Any:
        outputs = (ops.cast(tensor, "float32") for _, tensor in float_outputs(result))
        return sum(
            ops.sum(t * keras.random.normal(t.shape, dtype="float32", seed=0)) for t in outputs
        )
