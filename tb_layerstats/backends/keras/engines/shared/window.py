"""A gradient window within the budget: copies of some variables, and sketches of the others."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tb_layerstats.backends.keras.primitives import Tensor
from tb_layerstats.backends.keras.tap.budget import WindowPlan
from tb_layerstats.backends.steps import Transfer
from tb_layerstats.backends.window import Arithmetic, GradientWindow, Update
from tb_layerstats.stats.device.parts import ValueSums
from tb_layerstats.stats.gradients import GradientSums
from tb_layerstats.stats.variable_sketch import SketchedWeight


class Last(NamedTuple):
    """What a window's last step keeps of a sketched variable."""

    gradient: Callable[[], ValueSums]
    before: SketchedWeight | None


class BudgetedWindow:
    def __init__(
        self,
        plan: WindowPlan,
        arithmetic: Arithmetic,
        send: Callable[[Sequence[Tensor]], Transfer],
    ) -> None:
        self.plan, self._send = plan, send
        self._whole = GradientWindow(arithmetic, send)
        self._sketches = GradientWindow(arithmetic, send)
        self._lasts: dict[int, tuple[Last, Callable[[], list[bool]]]] = {}
        """Each with the flags of its update: whether that counts, and changes the weights."""

    def add(self, update: Update, sketches: Update | None, lasts: dict[int, Last]) -> None:
        """`update` has every norm, and only the gradients that are to be summed exactly."""
        self._whole.add(update)
        if sketches:
            self._sketches.add(sketches)
            self._lasts = {k: v for k, v in self._lasts.items() if (k,) not in sketches.gradients}
            flags = functools.partial(self._fetched, update.counts, update.changes_weights)
            once = functools.cache(flags)
            self._lasts |= {key: (last, once) for key, last in lasts.items()}

    def collect(self, recorded: set[int]) -> dict[int, Callable[[], GradientSums]]:
        whole, sketches, lasts = self._whole.collect(), self._sketches.collect(), self._lasts

        def sums(key: int) -> GradientSums:
            found = whole[key]()
            found.is_whole = key in self.plan.exact or key not in recorded
            if key in sketches:
                sketched = sketches[key]()
                found.total, found.sketch_squares = sketched.total, sketched.squares
            if key in lasts:
                last, (counts, changes_weights) = lasts[key][0], lasts[key][1]()
                found.reduced_last = last.gradient if counts else None
                found.sketched_before = last.before if changes_weights else None
            return found

        return {key: functools.partial(sums, key) for key in whole}

    def _fetched(self, *flags: Tensor | None) -> list[bool]:
        known = [flag for flag in flags if flag is not None]
        values = iter(self._send(known).result() if known else ())
        return [flag is None or bool(np.all(next(values))) for flag in flags]
