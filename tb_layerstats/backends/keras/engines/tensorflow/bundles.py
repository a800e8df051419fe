"""Stacks the gradients of small variables of one shape, so that a few ops serve them all.

TensorFlow spends about a millisecond on each op of a trace, and microseconds at every step.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow import replicas
from tb_layerstats.backends.keras.engines.tensorflow.sparse import without_duplicates
from tb_layerstats.backends.keras.model.variables import local_copy, size_of
from tb_layerstats.backends.keras.model.walk import KerasWeight
from tb_layerstats.selection import Selection

MOST_VALUES = 1 << 12
"""Copying a larger gradient into a stack takes longer than the op that it saves."""
FEWEST = 4
"""The norms of a stack take three ops, so a smaller stack would save none."""
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


class Bundle:
    """One variable, or a stack of several. They stay together for good."""

    def __init__(self, weights: Sequence[KerasWeight], is_recorded: bool) -> None:
        self.keys, self.is_recorded = tuple(weight.key for weight in weights), is_recorded
        self.weights = weights
        self.variables = [local_copy(weight.variable) for weight in weights]
        first = self.variables[0]
        self.is_stack, self.device = len(weights) > 1, first.device
        self.shape = tf.TensorShape([len(weights)] * self.is_stack).concatenate(first.shape)
        self.size = len(weights) * size_of(first)
        self.is_small = self.is_stack or self.size <= 4 * MOST_VALUES
        self.dtype = tf.float64 if first.dtype == tf.float64 else tf.float32
        """The dtype of its sums."""


class Subset(NamedTuple):
    """The variables of a bundle that have a gradient in one update. Usually all have."""

    bundle: Bundle
    rows: tuple[int, ...]
    is_sparse: bool

    @property
    def keys(self) -> list[int]:
        return [self.bundle.keys[row] for row in self.rows]

    def values(self) -> tf.Tensor:
        """Reads the variables."""
        values = [_present(self.bundle.variables[row]) for row in self.rows]
        return tf.cast(tf.stack(values) if self.bundle.is_stack else values[0], self.bundle.dtype)


class Bundles:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._places: dict[int, tuple[Bundle, int]] = {}

    def assign(
        self, given: dict[KerasWeight, Gradient]
    ) -> tuple[tuple[Subset, ...], list[list[Gradient]]]:
        """The subsets of an update and their gradients: large variables, small ones, stacks."""
        self._admit({w: gradient for w, gradient in given.items() if w.key not in self._places})
        found: dict[Bundle, dict[int, Gradient]] = {}
        for weight, gradient in given.items():
            bundle, row = self._places[weight.key]
            found.setdefault(bundle, {})[row] = gradient
        subsets = tuple(
            Subset(
                each, tuple(sorted(found[each])), not each.is_stack and _is_sparse(found[each][0])
            )
            for each in sorted(found, key=lambda bundle: (bundle.is_small, bundle.is_stack))
        )
        return subsets, [[found[subset.bundle][row] for row in subset.rows] for subset in subsets]

    def _admit(self, given: dict[KerasWeight, Gradient]) -> None:
        kinds: dict[tuple, list[KerasWeight]] = {}
        for weight, gradient in given.items():
            variable = local_copy(weight.variable)
            is_small = 0 < size_of(variable) <= MOST_VALUES and not _is_sparse(gradient)
            kind = (variable.dtype, variable.device, *variable.shape) if is_small else weight.key
            is_recorded = self._selection.selects(weight.layer, weight.name)
            kinds.setdefault((kind, is_recorded), []).append(weight)
        for (_, is_recorded), alike in kinds.items():
            for weights in [alike] if len(alike) >= FEWEST else ([each] for each in alike):
                bundle = Bundle(weights, is_recorded)
                self._places |= {key: (bundle, row) for row, key in enumerate(bundle.keys)}


def joined(subsets: Sequence[Subset], given: list[list[Gradient]]) -> list[Gradient]:
    """Each subset's gradient, summed over the replicas. A sparse one is `without_duplicates`."""
    summed = iter(replicas.summed([gradient for each in given for gradient in each]))
    gradients = []
    for bundle, rows, is_sparse in subsets:
        parts = [next(summed) for _ in rows]
        if bundle.is_stack:
            dense = (tf.convert_to_tensor(part) if _is_sparse(part) else part for part in parts)
            gradients.append(tf.stack([_cast(part, bundle.dtype) for part in dense]))
        else:
            gradients.append(without_duplicates(parts[0], bundle.dtype) if is_sparse else parts[0])
    return gradients


def squared_norms(subsets: Sequence[Subset], gradients: list[Gradient]) -> tf.Tensor:
    """‖g‖² for the keys of all subsets, in their order."""
    halves, parts = [], []
    dtype = tf.float64 if any(each.bundle.dtype == tf.float64 for each in subsets) else tf.float32
    for (bundle, _, is_sparse), gradient in zip(subsets, gradients, strict=True):
        if bundle.is_stack:
            axes = [*range(1, bundle.shape.rank)]
            parts.append(_cast(tf.reduce_sum(tf.square(gradient), axes), dtype))
        else:
            values = _cast(gradient.values if is_sparse else gradient, bundle.dtype)
            halves.append(_cast(tf.nn.l2_loss(values), dtype))
    parts = [2 * tf.stack(halves), *parts] if halves else parts
    return tf.concat(parts, 0) if len(parts) > 1 else parts[0]


def _present(variable: tf.Variable) -> tf.Tensor:
    """Until a trace has done more with a variable than read it, the forward pass's read serves."""
    uses = tf.convert_to_tensor(variable.handle).consumers() if tf.inside_function() else []
    if uses and all(op.type == "ReadVariableOp" for op in uses):
        return uses[0].outputs[0]
    return variable.value()


def _is_sparse(gradient: Gradient) -> bool:
    is_spread = isinstance(gradient, tf.distribute.DistributedValues)
    return isinstance(gradient.values[0] if is_spread else gradient, tf.IndexedSlices)


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`tf.cast` takes its time even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)
