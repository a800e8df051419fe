"""One `fit()` on TensorFlow, where the traces of the train and test steps gain hooks."""

import functools
import itertools
from collections.abc import Callable

from tb_layerstats.backends.keras.engines.shared.traced import TracedFit
from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.engines.tensorflow.driver import GraphDriver
from tb_layerstats.backends.keras.engines.tensorflow.feed import Feeder
from tb_layerstats.backends.keras.engines.tensorflow.hooks import TestHook, TrainHook
from tb_layerstats.backends.keras.engines.tensorflow.step_function import StepFunction
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.primitives.base import Nest


class GraphFit(TracedFit):
    _driver, _function, _new_tap = GraphDriver, StepFunction, GraphTap
    _train_hook, _test_hook = TrainHook, TestHook

    @functools.cached_property
    def _feeder(self) -> Feeder:
        return Feeder(self.model)

    def validate(self, function: Callable, *arguments: Nest) -> Nest:
        """A call returns only its last batch's scores, so batches go in one by one."""
        [iterator], feeder = arguments, self._feeder
        if not (self._scores and self._scores.curves) or feeder.steps == 1:
            return function(iterator)
        if not feeder.can_feed(function, iterator):
            self._scores.curves = None
            return function(iterator)
        if not (batches := list(itertools.islice(iterator, feeder.steps))):
            raise StopIteration
        return [function(feeder.feed(function, iterator, [batch])) for batch in batches][-1]

    def _sampling_batches(self, function: Callable, *arguments: Nest) -> tuple:
        [iterator], feeder = arguments, self._feeder
        for batch in itertools.islice(iterator, 1) if feeder.can_feed(function, iterator) else ():
            return (feeder.feed(function, iterator, [self._count_validation(batch)]),)
        return arguments

    def _other_settings(self, present: Callable[..., Nest]) -> object:
        if self._batch_summaries and traces.writes_summaries(StepFunction.unwrap(present)):
            return object()  # That trace writes to a closed file, so nothing equals this.
        return self._batch_summaries
