"""Takes batches from training's iterator, to look at them or count them, and passes them on."""

import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.engines.tensorflow.step_function import StepFunction
from tb_layerstats.backends.keras.primitives.base import Nest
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
