"""Sums training's gradients over a window of steps, on the device where they are."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.branch import is_at_least, when
from tb_layerstats.backends.keras.engines.tensorflow.buffer import Buffer
from tb_layerstats.backends.keras.engines.tensorflow.bundles import Bundle, Gradient, Subset
from tb_layerstats.backends.keras.primitives import tensorflow as ops
from tb_layerstats.core.tap import Mode
from tb_layerstats.stats.device.ops import Array
from tb_layerstats.stats.gradients import GradientSums

_SMALL = 1 << 16  # A sparse gradient up to this size is as cheap as a dense one.
LARGE_BYTES = 8 << 20
"""For variables of more bytes than this, the buffers could leave a step without room."""
_TEMPORARIES = 3  # An optimizer such as Adam makes this many arrays of a variable's size.

Collected = dict[int, Callable[[], GradientSums]]
"""For each variable's key, a function that gives its sums, which stay on their device."""


class _Slot:
    """One bundle's buffers. They have at most one row while no window is open."""

    def __init__(self, bundle: Bundle, is_sparse: bool) -> None:
        self.bundle, self.bytes = bundle, bundle.size * bundle.dtype.size
        # XLA cannot compile a sparse addition to nothing, even in a branch that is not taken.
        shape = (int(is_sparse), *bundle.shape[1:]) if bundle.shape.rank else ()
        empty = np.zeros([size or 0 for size in shape], bundle.dtype.as_numpy_dtype)
        self.buffers = [Buffer(empty, bundle.device) for _ in range(3)]
        self.total, self.last, self.before = self.buffers

    def allocate(self) -> None:
        with tf.device(self.bundle.device):
            self.total.assign(tf.zeros(self.bundle.shape, self.bundle.dtype))
        self.last.assign(self.room())
        self.before.assign(self.room())

    def room(self) -> tf.Tensor:
        """Memory that nothing has touched costs a CPU neither time nor pages."""
        with tf.device(self.bundle.device):
            return tf.raw_ops.Empty(shape=self.bundle.shape, dtype=self.bundle.dtype)

    def add(self, subset: Subset, gradient: Gradient) -> None:
        self.total.add(
            gradient if subset.is_sparse else self.total.fitted(_whole(subset, gradient))
        )

    def keep(self, buffer: Buffer, subset: Subset, value: tf.Tensor) -> None:
        """The rows that are not in the subset stay as they were."""
        value = buffer.fitted(_whole(subset, value))
        if len(subset.rows) < (count := len(self.bundle.keys)):
            shape = (count, *[1] * (self.bundle.shape.rank - 1))
            is_new = tf.constant(np.isin(range(count), subset.rows).reshape(shape))
            value = tf.where(buffer.fitted(is_new), value, buffer.read())
        buffer.assign(value)


class _Update(NamedTuple):
    """The scalars of the variables that one `apply` updates together."""

    sums: Buffer
    """The count of steps, then Σ ‖g‖² of each variable."""
    latest: Buffer
    """The latest step's mode, then its ‖g‖² of each variable."""
    changed: Buffer
    """The mode of the latest step that changed the weights."""


class _Totals(NamedTuple):
    """One variable's sums over the updates of one `apply`."""

    steps: int
    squares: float
    last_square: float
    has_last: bool
    has_before: bool


class GradientWindow:
    """Opening it, or adding to an open one, raises `ResourceExhaustedError` if there is no room."""

    def __init__(self) -> None:
        self.is_open = False
        self.bytes = 0
        """The size of the variables whose gradients it keeps. Its buffers take three times that."""
        self._slots: dict[Bundle, _Slot] = {}
        self._updates: dict[tuple[Subset, ...], _Update] = {}

    def prepare(self, subsets: Sequence[Subset]) -> None:
        """Call it outside any branch."""
        missing = {
            bundle: _Slot(bundle, is_sparse)
            for bundle, _, is_sparse in subsets
            if bundle.is_recorded and bundle not in self._slots
        }
        self._slots |= missing
        self.bytes += sum(slot.bytes for slot in missing.values())
        if self.is_open and missing:
            with tf.init_scope():
                # Before its first update, an optimizer has yet to make its own variables.
                self._allocate(list(missing.values()), spare_copies=4)

    def add(
        self,
        subsets: tuple[Subset, ...],
        gradients: list[Gradient],
        values: list[tf.Tensor],
        squares: tf.Tensor,
        mode: tf.Tensor,
        changes: tf.Tensor,
    ) -> None:
        """Adds one step. `changes` is false where the optimizer only accumulates it.

        Where `values` has None in place of a subset's weights, they are read here if need be.
        """
        update = self._update_for(subsets)
        kept: dict[Mode, list[tuple[_Slot, Subset, Gradient, tf.Tensor]]] = {}
        for subset, gradient, value in zip(subsets, gradients, values, strict=True):
            if slot := self._slots.get(subset.bundle):
                slot.add(subset, gradient)
                kept.setdefault(_level(subset), []).append((slot, subset, gradient, value))
        squares, level = tf.cast(squares, tf.float64), tf.cast(mode, tf.float64)
        update.sums.add(tf.concat([[1], squares], 0))
        update.latest.assign(tf.concat([[level], squares], 0))
        update.changed.assign(tf.where(changes, level, update.changed.read()))
        for needed, chosen in kept.items():
            when(is_at_least(mode, needed), functools.partial(_keep, chosen, changes))

    def restart(self) -> None:
        self.release()
        self.is_open = True
        self._allocate(list(self._slots.values()), spare_copies=1)
        for update in self._updates.values():
            update.sums.reset()
            update.changed.reset()

    def release(self) -> None:
        for slot in self._slots.values() if self.is_open else ():
            for buffer in slot.buffers:
                buffer.reset()
        self.is_open = False

    def collect(self) -> tuple[Collected, int]:
        """The sums so far, which outlive a restart, and the fewest steps that any of them has."""
        seen: dict[Bundle, dict[int, list[_Totals]]] = {}
        counts = []
        for subsets, update in self._updates.items():
            scalars = tf.concat([buffer.read() for buffer in update], 0)
            *table, changed = scalars.numpy().tolist()
            pairs = zip(table, table[len(table) // 2 :], strict=False)
            count, mode = next(pairs)
            counts.append(int(count))
            for subset in subsets if count else ():
                rows, level = seen.setdefault(subset.bundle, {}), _level(subset)
                for row in subset.rows:
                    part = _Totals(int(count), *next(pairs), mode >= level, changed >= level)
                    rows.setdefault(row, []).append(part)
        sums: Collected = {}
        for bundle, rows in seen.items():
            array = _reader(self._slots.get(bundle))
            for row, parts in rows.items():
                sums[bundle.keys[row]] = functools.partial(_sums, array, row, parts)
        return sums, min(counts, default=0)

    def _allocate(self, slots: list[_Slot], spare_copies: int) -> None:
        """Also makes sure that there is room for the update, which cannot be tried twice."""
        for slot in slots:
            slot.allocate()
        if self.bytes > LARGE_BYTES:
            largest = max(slots, key=lambda slot: slot.bytes)
            ballast = []
            try:
                for slot in [*slots * spare_copies, *[largest] * _TEMPORARIES]:
                    ballast += [slot.room()]
            finally:
                ballast.clear()  # An exception's traceback would hold on to it.

    def _update_for(self, subsets: tuple[Subset, ...]) -> _Update:
        if subsets not in self._updates:
            size = 1 + sum(len(subset.rows) for subset in subsets)
            buffers = (Buffer(np.zeros(each), subsets[0].bundle.device) for each in (size, size, 1))
            self._updates[subsets] = _Update(*buffers)
        return self._updates[subsets]


def _level(subset: Subset) -> Mode:
    """The mode from which its last gradient is kept."""
    return Mode.LAST if subset.is_sparse and subset.bundle.size > _SMALL else Mode.KEEP


def _whole(subset: Subset, value: tf.Tensor) -> tf.Tensor:
    """Returns the value as a dense tensor of the bundle's shape."""
    if isinstance(value, tf.IndexedSlices):
        return tf.scatter_nd(value.indices[:, None], value.values, subset.bundle.shape)
    if len(subset.rows) < len(subset.bundle.keys):
        return tf.scatter_nd([[row] for row in subset.rows], value, subset.bundle.shape)
    return value


def _keep(chosen: list[tuple[_Slot, Subset, Gradient, tf.Tensor]], changes: tf.Tensor) -> None:
    def keep_weights() -> None:
        for slot, subset, _, value in chosen:
            slot.keep(slot.before, subset, subset.values() if value is None else value)

    for slot, subset, gradient, _ in chosen:
        slot.keep(slot.last, subset, gradient)
    when(changes, keep_weights)


def _reader(slot: _Slot | None) -> Callable[[int, int], Array] | None:
    """Gives one variable's part of one of the slot's buffers, as they are now."""
    if slot is None:
        return None
    tensors, is_stack = [buffer.read() for buffer in slot.buffers], slot.bundle.is_stack

    @functools.cache
    def rows(buffer: int) -> Sequence[Array]:
        if ops.is_accelerator(tensors[buffer].backing_device):
            return tf.unstack(tensors[buffer]) if is_stack else [tensors[buffer]]
        array = np.asarray(tensors[buffer])  # This copies nothing.
        return [array[row, ...] for row in range(len(array))] if is_stack else [array]

    return lambda buffer, row: rows(buffer)[row]


def _sums(
    array: Callable[[int, int], Array] | None, row: int, parts: list[_Totals]
) -> GradientSums:
    return GradientSums(
        sum(part.steps for part in parts),
        array(0, row) if array else np.empty(0),
        sum(part.squares for part in parts),
        math.sqrt(parts[-1].last_square),
        array(1, row) if array and all(part.has_last for part in parts) else None,
        array(2, row) if array and all(part.has_before for part in parts) else None,
    )
