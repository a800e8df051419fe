"""Stands in for TensorFlow's train function, which reads its batches in a trace."""

import functools
import itertools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.engines.tensorflow.step_function import StepFunction
from tb_layerstats.backends.keras.engines.tensorflow.tap import GraphTap
from tb_layerstats.backends.keras.fit.driver import TrainDriver
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.private import takes_batches, tf_functions


class Feeder:
    """Runs part of a call, where `steps_per_execution` would step over something."""

    def __init__(self, model: keras.Model) -> None:
        self.steps = int(model.steps_per_execution)
        self._can_feed: bool | None = None

    def can_feed(self, function: Callable, iterator: Iterator) -> bool:
        """Whether `function` does the same on fed batches. A distributed iterator cannot be
        imitated, so they may take another trace, which would have other random streams."""
        if self._can_feed is None:
            function, loops = StepFunction.unwrap(function), []
            is_distributed = isinstance(iterator, tf.distribute.DistributedIterator)
            if is_distributed and not takes_batches(function, self.steps):
                loops = tf_functions(function, "multi_step_on_iterator")
            made = (loop.get_concrete_function(iterator) for loop in loops)
            self._can_feed = not any(map(traces.has_seeded_stream, made))
        return self._can_feed

    def feed(self, function: Callable, original: Iterator, batches: list[Nest]) -> Iterator:
        """An iterator over `batches` that leads `function` to the same trace as `original`."""
        function = StepFunction.unwrap(function)
        if not isinstance(original, tf.data.Iterator) or takes_batches(function, self.steps):
            return iter(batches)
        with tf.device("CPU"):
            singles = map(tf.data.Dataset.from_tensors, batches)
            variants = map(tf.data.experimental.to_variant, singles)
            pieces = [tf.data.experimental.from_variant(v, original.element_spec) for v in variants]
            dataset = functools.reduce(tf.data.Dataset.concatenate, pieces)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        return iter(dataset.with_options(options))


class GraphDriver(TrainDriver):
    _tap: GraphTap

    @functools.cached_property
    def _feeder(self) -> Feeder:
        return Feeder(self._model)

    def _run(self, function: Callable, *arguments: Nest) -> Nest:
        [iterator] = arguments
        training, left, logs = self._training, self._feeder.steps, None
        while left and not training.is_at_limit:
            count = min(self._prepare(), left)
            whole = count == self._feeder.steps and not self._needs_batches()
            if whole or not self._feeder.can_feed(function, iterator):
                if not training.batch_size:
                    self.offer_start()
                logs, count = function(iterator), self._steps_in_whole_call()
                left = 0
            elif batches := list(itertools.islice(iterator, count)):
                self._sample_batches(batches)
                logs, count = function(self._feeder.feed(function, iterator, batches)), len(batches)
                left -= count
            elif left == self._feeder.steps:
                # Keras must meet the end itself: in older releases that moves the optimizer's step.
                return function(iterator)
            else:
                training.on_data_end()
                break
            training.on_steps_end(count, logs)
        if self._feeder.steps == 1 and not self._needs_batches() and not self.paused:
            self.uneventful = training.uneventful_steps()
        return logs

    def _needs_batches(self) -> bool:
        if self._wants_batches():
            return True
        # A call near the end of the data may run fewer steps, and does not say how many.
        return self._feeder.steps > 1 and self._steps_left() < self._feeder.steps

    def _steps_in_whole_call(self) -> int:
        left = self._steps_left()
        return left if 0 < left < self._feeder.steps else self._feeder.steps

    def _steps_left(self) -> int:
        return self._epoch_length - self._training.progress.epoch_step
