"""A probe for models whose `train_step` feeds inner models with inputs of its own making."""

from collections.abc import Iterator

import keras

from tb_layerstats.backends.keras.model.intercept import Listener
from tb_layerstats.backends.keras.model.walk import KerasNode, ModelTree
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.chunked import BATCH_SIZE, ChunkedProbe, Scores, Way
from tb_layerstats.backends.keras.probe.examples import Batch, TensorExamples
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.options import Options
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.task.study import Scored


class TrainStepProbe(ChunkedProbe):
    """Runs that `train_step` on the probe's examples, and lets it change nothing.

    An engine mixes it into its own probe. `plain` calls the model as `predict` does, if that is
    possible, and gives the scores for precision-recall.
    """

    def __init__(
        self,
        network: ModelTree,
        root: KerasNode,
        examples: TensorExamples,
        options: Options,
        plain: ChunkedProbe | None,
    ) -> None:
        super().__init__(network, root, examples, options)
        self._plain = plain if plain and plain.heads else None
        self.heads = plain.heads if plain else []

    def run(
        self, consume: Consumer, values: WeightValues | None = None, all_scores: bool = False
    ) -> Iterator[list[Scored]]:
        for _ in super().run(consume, values):
            pass
        if self._plain:
            yield from self._plain.run(lambda *_: None, values, all_scores)

    def _ways(self) -> list[Way]:
        """An eager step would repeat the side effects of its Python code at each measurement."""
        return [way for way in super()._ways() if way.engine != "eager"]

    def _chunk_size(self) -> int:
        return self._training_size() or BATCH_SIZE

    def _inputs(self, batch: Batch) -> object:
        return self.examples.packed(batch)

    def _pass(self, x: object, log: LayerCalls, listener: Listener) -> list[Scores]:
        results = self._train_step(x, log, listener)
        ends = [result for layer, result in results if isinstance(layer, keras.Model)]
        log.mark_results(keras.tree.flatten([*ends, *(result for _, result in results[-1:])]))
        return []

    def _train_step(
        self, data: object, log: LayerCalls, listener: Listener
    ) -> list[tuple[keras.Layer, object]]:
        """Returns each layer with weights that the step itself calls, and that call's result."""
        raise NotImplementedError
