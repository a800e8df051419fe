"""Takes batches from training's iterator, to look at them or count them, and passes them on."""

import functools
import itertools
from typing import Any

import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import traces
from tb_layerstats.backends.keras.private import takes_batches, tf_functions


def pull(iterator: Any, count: int) -> list[Any]:
    """Returns fewer than `count` batches at the end of the data."""
    return list(itertools.islice(iterator, count))


def can_feed(function: Any, iterator: Any, steps_per_execution: int) -> bool:
    """Whether `function` does the same on fed batches. A distributed iterator cannot be imitated,
    so they may take another trace, which would have other random streams."""
    if not isinstance(iterator, tf.distribute.DistributedIterator):
        return True
    if takes_batches(function, steps_per_execution):
        return True
    loops = [f for f in tf_functions(function) if f.__name__ == "multi_step_on_iterator"]
    return not any(traces.has_seeded_stream(f.get_concrete_function(iterator)) for f in loops)


def feed(batches: list[Any], original: Any, function: Any, steps_per_execution: int) -> Any:
    """An iterator over `batches` that leads `function` to the same trace as `original`."""
    if not isinstance(original, tf.data.Iterator) or takes_batches(function, steps_per_execution):
        return iter(batches)
    with tf.device("CPU"):
        pieces = [
            tf.data.experimental.from_variant(
                tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(batch)),
                original.element_spec,
            )
            for batch in batches
        ]
        dataset = functools.reduce(tf.data.Dataset.concatenate, pieces)
    return iter(dataset.with_options(_unoptimised()))


def _unoptimised() -> tf.data.Options:
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return options
