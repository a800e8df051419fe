"""Sums training's gradients over a window of steps, on the device where they are.

A trace holds the ops for copies and for sketches alike. The host chooses between them for each
window, by the buffers that it gives a size.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.engines.tensorflow.branch import is_at_least, when
from tb_layerstats.backends.keras.engines.tensorflow.buffer import Buffer
from tb_layerstats.backends.keras.engines.tensorflow.bundles import Bundle, Gradient, Subset
from tb_layerstats.backends.keras.engines.tensorflow.slots import Complete, CopySlot, Sketches
from tb_layerstats.backends.keras.model.walk import KerasWeight
from tb_layerstats.backends.keras.tap.budget import WindowBudget
from tb_layerstats.core.tap import Mode
from tb_layerstats.stats.gradients import GradientSums

_SMALL = 1 << 16  # A sparse gradient up to this size is as cheap as a dense one.

Collected = dict[int, Callable[[], GradientSums]]
"""For each variable's key, a function that gives its sums, which stay on their device."""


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
    def __init__(
        self, budget: WindowBudget, recorded: Callable[[], list[KerasWeight]], is_in_fit: bool
    ) -> None:
        self.is_open = False
        self._budget, self._recorded, self._is_in_fit = budget, recorded, is_in_fit
        self._slots: dict[Bundle, CopySlot] = {}
        self._sketches: Sketches | None = None
        self._updates: dict[tuple[Subset, ...], _Update] = {}
        self.buffers: list[object] = [self._slots, self._updates]
        """All that a trace needs. Unlike the window, it does not keep the model alive."""
        self._accumulating: set[tuple[Subset, ...]] = set()
        """The updates whose optimizer accumulates gradients."""

    def prepare(self, subsets: Sequence[Subset]) -> None:
        """Call it outside any branch."""
        missing = {
            bundle: CopySlot(bundle, is_sparse)
            for bundle, _, is_sparse in subsets
            if bundle.is_recorded and bundle not in self._slots
        }
        if not missing:
            return
        self._slots |= missing
        if not self._sketches and (sketcher := self._budget.sketcher_for_good(self._weights())):
            self._sketches = Sketches(sketcher, subsets[0].bundle.device, self._is_in_fit)
            self.buffers.append(self._sketches)
        if self._sketches:
            self._sketches.admit(missing)
        if self.is_open:
            with tf.init_scope():
                self._allocate(list(missing))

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
        kept: dict[Mode, list[tuple[CopySlot, Subset, Gradient, tf.Tensor]]] = {}
        for subset, gradient, value in zip(subsets, gradients, values, strict=True):
            if slot := self._slots.get(subset.bundle):
                slot.add(subset, gradient)
                kept.setdefault(_level(subset), []).append((slot, subset, gradient, value))
        squares, level = tf.cast(squares, tf.float64), tf.cast(mode, tf.float64)
        update.sums.add(tf.concat([[1], squares], 0))
        update.latest.assign(tf.concat([[level], squares], 0))
        update.changed.assign(tf.where(changes, level, update.changed.read()))
        if changes is not True:
            self._accumulating.add(subsets)
        for needed, chosen in kept.items():
            when(is_at_least(mode, needed), functools.partial(_keep, chosen, changes))
        if self._sketches:
            pairs = zip((subset.bundle for subset in subsets), gradients, strict=True)
            # Under gradient accumulation, any change of the weights may be the window's last.
            is_last = is_at_least(mode, Mode.LAST)
            self._sketches.add(dict(pairs), is_last, is_last if changes is True else changes)

    def restart(self) -> None:
        self.release()
        self.is_open = True
        self._allocate(list(self._slots))
        for update in self._updates.values():
            update.sums.reset()
            update.changed.reset()

    def release(self) -> None:
        if self.is_open:
            for slot in self._slots.values():
                slot.release()
            if self._sketches:
                self._sketches.release()
        self.is_open = False

    def collect(self) -> tuple[Collected, int]:
        """The sums so far, which outlive a restart, and the fewest steps that any of them has."""
        seen: dict[Bundle, dict[int, list[_Totals]]] = {}
        sketched = self._sketches.collect() if self._sketches else {}
        counts = []
        for subsets, update in self._updates.items():
            scalars = tf.concat([buffer.read() for buffer in update], 0)
            *table, changed = scalars.numpy().tolist()
            pairs = zip(table, table[len(table) // 2 :], strict=False)
            count, mode = next(pairs)
            counts.append(int(count))
            for subset in subsets if count else ():
                rows, is_sketched = seen.setdefault(subset.bundle, {}), subset.bundle in sketched
                level = Mode.LAST if is_sketched else _level(subset)
                needed = Mode.KEEP if is_sketched and subsets in self._accumulating else level
                for row in subset.rows:
                    part = _Totals(int(count), *next(pairs), mode >= level, changed >= needed)
                    rows.setdefault(row, []).append(part)
        sums: Collected = {}
        for bundle, rows in seen.items():
            slot = self._slots.get(bundle)
            complete = slot.reader() if slot and slot.is_allocated else sketched.get(bundle)
            for row, parts in rows.items():
                sums[bundle.keys[row]] = functools.partial(_sums, complete, row, parts, bool(slot))
        return sums, min(counts, default=0)

    def _weights(self) -> list[KerasWeight]:
        """A trace goes on updating a variable that has been frozen since."""
        traced = (weight for bundle in self._slots for weight in bundle.weights)
        return list({weight.key: weight for weight in (*self._recorded(), *traced)}.values())

    def _allocate(self, bundles: list[Bundle]) -> None:
        sketches = self._sketches
        plan = self._budget.plan(self._weights(), sketches.sketcher if sketches else None)
        for bundle in bundles:
            if bundle.keys[0] in plan.exact:
                self._slots[bundle].allocate()
            elif bundle.keys[0] in plan.sketched and sketches:
                sketches.allocate(bundle)

    def _update_for(self, subsets: tuple[Subset, ...]) -> _Update:
        if subsets not in self._updates:
            size = 1 + sum(len(subset.rows) for subset in subsets)
            buffers = (Buffer(np.zeros(each), subsets[0].bundle.device) for each in (size, size, 1))
            self._updates[subsets] = _Update(*buffers)
        return self._updates[subsets]


def _level(subset: Subset) -> Mode:
    """The mode from which a copy of its last gradient is kept."""
    return Mode.LAST if subset.is_sparse and subset.bundle.size > _SMALL else Mode.KEEP


def _keep(chosen: list[tuple[CopySlot, Subset, Gradient, tf.Tensor]], changes: tf.Tensor) -> None:
    def keep_weights() -> None:
        for slot, subset, _, value in chosen:
            slot.keep(slot.before, subset, subset.values() if value is None else value)

    for slot, subset, gradient, _ in chosen:
        slot.keep(slot.last, subset, gradient)
    when(changes, keep_weights)


def _sums(
    complete: Complete | None, row: int, parts: list[_Totals], is_recorded: bool
) -> GradientSums:
    steps, squares = sum(part.steps for part in parts), sum(part.squares for part in parts)
    last_norm = math.sqrt(parts[-1].last_square)
    sums = GradientSums(steps, np.empty(0), squares, last_norm, is_whole=not is_recorded)
    if complete:
        complete(sums, row, all(p.has_last for p in parts), all(p.has_before for p in parts))
    return sums
