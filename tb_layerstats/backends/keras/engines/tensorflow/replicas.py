"""Combines what the replicas of a distribution strategy compute."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tb_layerstats.backends.keras.model.variables import local_parts
from tb_layerstats.backends.keras.model.walk import KerasWeight
from tb_layerstats.backends.keras.primitives import Nest


def is_chief(weights: Sequence[KerasWeight]) -> bool:
    """Whether this process is the one that writes."""
    values = (getattr(weight.variable, "value", None) for weight in weights)
    owners = (*values, *(weight.variable for weight in weights))
    strategies = (getattr(owner, "distribute_strategy", None) for owner in owners)
    strategy = next(filter(None, strategies), tf.distribute.get_strategy())
    return not spans_workers(strategy) or bool(strategy.extended.should_save_summary)


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    replicas = strategy.num_replicas_in_sync
    return bool(replicas > 1 and replicas > len(strategy.extended.worker_devices))


def are_hidden() -> bool:
    """A TPUStrategy traces one replica for all, and its `merge_call` merges nothing."""
    strategy = tf.distribute.get_strategy()
    is_tpu = any(kind.__name__.startswith("TPUStrategy") for kind in type(strategy).__mro__)
    return is_tpu and strategy.num_replicas_in_sync > 1


def replica_id() -> int:
    context = tf.distribute.get_replica_context()
    if not tf.distribute.has_strategy() or context is None:
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group) or 0)


def across_replicas(function: Callable[..., Nest], *args: Nest) -> Nest:
    """Calls `function` once for all replicas, where a branch may hold a collective."""
    context = tf.distribute.get_replica_context()
    if not tf.distribute.has_strategy() or context is None:
        return function(*args)
    return context.merge_call(lambda _, *merged: function(*merged), args=args)


def summed(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """Each value's sum over all replicas. Sparse ones stay sparse."""
    strategy = tf.distribute.get_strategy()
    if not tf.distribute.has_strategy():
        return values
    if spans_workers(strategy):
        pairs = [(value, value) for value in values]
        totals = strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        return [local_parts(total)[0] for total in totals]
    return [_add(local_parts(value)) for value in values]


def _add(parts: tuple[tf.Tensor, ...]) -> tf.Tensor:
    if not isinstance(parts[0], tf.IndexedSlices):
        return tf.add_n(parts)
    values = tf.concat([part.values for part in parts], 0)
    return tf.IndexedSlices(values, tf.concat([part.indices for part in parts], 0))
