"""A probe for models whose `train_step` feeds inner models with inputs of its own making."""

import contextlib
from collections.abc import Generator, Iterator

import keras

from tb_layerstats.backends.keras.model import intercept
from tb_layerstats.backends.keras.model.intercept import Call, Listener
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.probe.calls import LayerCalls
from tb_layerstats.backends.keras.probe.chunked import (
    BATCH_SIZE,
    ChunkedProbe,
    Scores,
    Way,
)
from tb_layerstats.backends.keras.probe.examples import Batch
from tb_layerstats.backends.keras.probe.subject import KerasSubject
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import Consumer
from tb_layerstats.task.experiments.subject import CannotRun
from tb_layerstats.task.study import Scored


class TrainStepProbe(ChunkedProbe):
    """Runs that `train_step` on the probe's examples, and lets it change nothing.

    An engine mixes it into its own probe.
    """

    plain: ChunkedProbe | None = None
    """A probe that calls the model as `predict` does. It gives the scores for precision-recall."""
    _calls_layers_in_a_trace = False

    def run(
        self, consume: Consumer, values: WeightValues | None = None, all_scores: bool = False
    ) -> Generator[list[Scored], None, None]:
        for _ in super().run(consume, values):
            pass
        if self.plain:
            yield from self.plain.run(lambda *_: None, values, all_scores)

    def subject(self, number: int, values: WeightValues | None) -> KerasSubject:
        if not self.plain:
            raise CannotRun(
                "The model runs only in its own train_step, and so not as at inference."
            )
        return self.plain.subject(number, values)

    def take_up_new_examples(self) -> bool:
        plain = self.plain
        return super().take_up_new_examples() and (not plain or plain.take_up_new_examples())

    def _ways(self) -> list[Way]:
        """An eager step would repeat the side effects of its Python code at each measurement."""
        return [way for way in super()._ways() if way.engine != "eager"]

    def _chunk_size(self) -> int:
        return self._training_size() or BATCH_SIZE

    def _inputs(self, batch: Batch) -> object:
        return self.examples.packed(batch)

    def _pass(self, x: object, log: LayerCalls, listener: Listener) -> list[Scores]:
        results: list[tuple[keras.Layer, Nest]] = []

        @intercept.outermost
        def observe(call: Call) -> Nest:
            """The layer is observed in inference mode, but passes on what it does in training."""
            layer, is_training = call.owner, call.kwargs.get("training") is True
            kwargs = call.kwargs | ({"training": False} if is_training else {})
            if self._calls_layers_in_a_trace:
                log.descend()
            with _kept_weights(layer), intercept.model_calls(listener):
                result = getattr(layer, call.name)(*call.args, **kwargs)
            if layer.weights:
                results.append((layer, result if call.name == "__call__" else result[0]))
            with _kept_weights(layer):
                return call.proceed() if is_training else result

        with (
            intercept.layer_calls(observe),
            intercept.stateless_calls(observe),
            intercept.apply_calls(lambda _: None),
            self._noting_lines(),
        ):
            self._train_step(x)
        ends = [result for layer, result in results if isinstance(layer, keras.Model)]
        log.mark_results(keras.tree.flatten([*ends, *(result for _, result in results[-1:])]))
        return []

    def _train_step(self, data: Nest) -> None:
        raise NotImplementedError


@contextlib.contextmanager
def _kept_weights(layer: keras.Layer) -> Iterator[None]:
    """A later call of the layer must meet the same moving statistics."""
    before = [(variable, variable.value) for variable in layer.non_trainable_weights]
    yield
    for variable, value in before:
        variable.assign(value)
