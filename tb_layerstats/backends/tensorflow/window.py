"""Sums training's gradients over a window of steps, on the device where they are."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.arrays import reducible
from tb_layerstats.backends.keras.variables import size_of
from tb_layerstats.backends.keras.walk import KerasWeight
from tb_layerstats.backends.tensorflow.branch import when
from tb_layerstats.backends.tensorflow.buffer import Buffer
from tb_layerstats.backends.tensorflow.variables import local_copy
from tb_layerstats.core.timeline import Mode
from tb_layerstats.stats.gradients import GradientSums

_SMALL = 1 << 16  # A sparse gradient up to this size is as cheap as a dense one.
HEAVY = 8 << 20
"""For variables of more bytes than this, the buffers could leave a step without room."""
_TEMPORARIES = 3  # An optimizer such as Adam makes this many arrays of a variable's size.

Collected = dict[int, Callable[[], GradientSums]]
"""By the variables' keys. Each function brings one variable's sums to the host."""


class _Slot:
    """One variable's buffers. They have at most one row while no window is open."""

    def __init__(self, weight: KerasWeight, is_sparse: bool) -> None:
        self.variable = local_copy(weight.variable)
        self.dtype = tf.float64 if self.variable.dtype == tf.float64 else tf.float32
        self.bytes = size_of(self.variable) * self.dtype.size
        # XLA cannot compile a sparse addition to nothing, even in a branch that is not taken.
        shape = (int(is_sparse), *self.variable.shape[1:]) if self.variable.shape.rank else ()
        empty = np.zeros([size or 0 for size in shape], self.dtype.as_numpy_dtype)
        self.buffers = [Buffer(empty, self.variable.device) for _ in range(3)]
        self.total, self.last, self.before = self.buffers

    def allocate(self) -> None:
        with tf.device(self.variable.device):
            for buffer in self.buffers:
                buffer.assign(tf.zeros(self.variable.shape, self.dtype))


@dataclass
class _Update:
    """The variables that one `apply` updates together, and their scalars."""

    keys: tuple[int, ...]
    levels: tuple[Mode, ...]
    """The mode from which each variable's last gradient is kept."""
    sums: Buffer
    """The count of steps, then Σ ‖g‖² of each variable."""
    latest: Buffer
    """The latest step's mode, then its ‖g‖² of each variable."""
    changed: Buffer
    """The mode of the latest step that changed the weights."""


class GradientWindow:
    """Opening it, or adding to an open one, raises `ResourceExhaustedError` if there is no room."""

    def __init__(self) -> None:
        self.is_open = False
        self.bytes = 0
        """What the variables take whose gradients it keeps. Its buffers take three times that."""
        self._slots: dict[int, _Slot] = {}
        self._updates: dict[tuple, _Update] = {}

    def prepare(self, recorded: Sequence[tuple[KerasWeight, bool]]) -> None:
        """Takes weights, with whether their gradients are sparse. Call it outside any branch."""
        missing = {w.key: _Slot(w, sparse) for w, sparse in recorded if w.key not in self._slots}
        self._slots |= missing
        self.bytes += sum(slot.bytes for slot in missing.values())
        if self.is_open and missing:
            with tf.init_scope():
                # Before its first update, an optimizer has yet to make its own variables.
                self._allocate(list(missing.values()), spare_copies=4)

    def add(
        self, weights: Sequence[KerasWeight], gradients: list[Any], mode: Any, changes: Any
    ) -> None:
        """Adds one step. `changes` is false where the optimizer only accumulates it."""
        update = self._update_for(weights, gradients)
        halves, kept = [], []
        for weight, gradient, level in zip(weights, gradients, update.levels, strict=True):
            slot = self._slots.get(weight.key)
            sparse = isinstance(gradient, tf.IndexedSlices)
            gradient = without_duplicates(gradient) if sparse else gradient
            halves.append(tf.nn.l2_loss(gradient.values if sparse else gradient))
            if slot:
                slot.total.add(gradient if sparse else slot.total.fitted(gradient))
                kept.append((level, slot, gradient))
        if len({half.dtype for half in halves}) > 1:
            halves = [tf.cast(half, tf.float64) for half in halves]
        squared = 2 * tf.cast(tf.stack(halves), tf.float64)
        level = tf.cast(mode, tf.float64)
        update.sums.add(tf.concat([[1], squared], 0))
        update.latest.assign(tf.concat([[level], squared], 0))
        update.changed.assign(tf.where(changes, level, update.changed.read()))
        for needed in sorted(set(update.levels)):
            chosen = [(slot, gradient) for level, slot, gradient in kept if level == needed]
            when(mode >= int(needed), functools.partial(_keep, chosen, changes))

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
        parts: dict[int, list[tuple]] = {}
        counts = []
        for update in self._updates.values():
            sums, latest, changed = (
                np.asarray(buffer.read()) for buffer in (update.sums, update.latest, update.changed)
            )
            counts.append(int(sums[0]))
            for at, (key, level) in enumerate(zip(update.keys, update.levels, strict=True), 1):
                if sums[0]:
                    part = (sums[0], sums[at], latest[at], latest[0] >= level, changed >= level)
                    parts.setdefault(key, []).append(part)
        fewest = min(counts, default=0)
        return {key: self._sums(key, np.array(rows)) for key, rows in parts.items()}, fewest

    def _sums(self, key: int, parts: np.ndarray) -> Callable[[], GradientSums]:
        count, squares, latest, has_last, has_before = parts.T
        slot = self._slots.get(key)
        total = slot.total.read() if slot else ()
        last = slot.last.read() if slot and has_last.all() else None
        before = slot.before.read() if slot and has_before.all() else None
        return lambda: GradientSums(
            int(count.sum()),
            reducible(total),
            float(squares.sum()),
            math.sqrt(latest[-1]),
            _array(last),
            _array(before),
        )

    def _allocate(self, slots: list[_Slot], spare_copies: int) -> None:
        """Also makes sure that there is room for the update, which cannot be tried twice."""
        for slot in slots:
            slot.allocate()
        if self.bytes > HEAVY:
            largest = max(slots, key=lambda slot: slot.bytes)
            ballast = []
            try:
                for slot in [*slots * spare_copies, *[largest] * _TEMPORARIES]:
                    with tf.device(slot.variable.device):
                        ballast += [tf.raw_ops.Empty(shape=slot.variable.shape, dtype=slot.dtype)]
            finally:
                ballast.clear()  # An exception's traceback would hold on to it.

    def _update_for(self, weights: Sequence[KerasWeight], gradients: list[Any]) -> _Update:
        keys = tuple(weight.key for weight in weights)
        levels = tuple(
            Mode.LAST
            if isinstance(g, tf.IndexedSlices) and math.prod(w.variable.shape) > _SMALL
            else Mode.KEEP
            for w, g in zip(weights, gradients, strict=True)
        )
        if (keys, levels) not in self._updates:
            device = local_copy(weights[0].variable).device
            shapes = (len(keys) + 1, len(keys) + 1, ())
            scalars = (Buffer(np.zeros(shape), device) for shape in shapes)
            self._updates[keys, levels] = _Update(keys, levels, *scalars)
        return self._updates[keys, levels]


def _keep(chosen: list[tuple[_Slot, Any]], changes: Any) -> None:
    def keep_weights() -> None:
        for slot, _ in chosen:
            slot.before.assign(slot.before.fitted(tf.cast(slot.variable.value(), slot.dtype)))

    for slot, gradient in chosen:
        if isinstance(gradient, tf.IndexedSlices):
            gradient = tf.scatter_nd(
                gradient.indices[:, None], gradient.values, slot.variable.shape
            )
        slot.last.assign(slot.last.fitted(gradient))
    when(changes, keep_weights)


def without_duplicates(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Sums the rows of repeated ids, and pads with zero rows: XLA needs the shapes to stay."""
    order = tf.argsort(gradient.indices)
    ids = tf.cast(tf.gather(gradient.indices, order), tf.int32)
    group = tf.cumsum(tf.cast(tf.not_equal(ids, tf.concat([ids[:1], ids[:-1]], 0)), tf.int32))
    rows = tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), group, tf.size(ids))
    distinct = tf.maximum(tf.math.unsorted_segment_max(ids, group, tf.size(ids)), 0)
    return tf.IndexedSlices(rows, distinct)


def _array(tensor: tf.Tensor | None) -> Any:
    return None if tensor is None else reducible(tensor)
