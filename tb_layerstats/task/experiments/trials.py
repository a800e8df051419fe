"""Runs a change, compares its outputs with the unchanged ones, and traces a movement to a layer."""

import collections
import itertools
import logging
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tb_layerstats.faults import is_out_of_memory
from tb_layerstats.stats import Array
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.task.experiments import movement
from tb_layerstats.task.experiments.changes import Change
from tb_layerstats.task.experiments.movement import WHOLE, Grid, Window
from tb_layerstats.task.experiments.subject import CannotRun, Observer, Pass, Subject
from tb_layerstats.task.outcomes import MOVED, Outcome, unknown

_OUTPUT_VALUES, _LAYER_VALUES = 1 << 18, 1 << 20
"""About so many values of one pass are kept: of its output, and of all layers together."""
_OUTPUT_FEATURES, _LAYER_FEATURES = 32, 8
_JUMP = 8
"""A leak sets in at one layer, by this factor at least. Rounding errors grow gradually."""
_RANDOM = "Two passes cannot be given the same random numbers, so their outputs differ anyway."
_SWITCHES = (
    "The model drops or reroutes tokens according to the rest of the batch, which would hide a "
    "leak."
)
_ADDS_UP = "Outputs have moved, but rounding errors may have added up to that."
_REACH = 7
"""A convolution looks no further ahead."""
_logger = logging.getLogger("tb_layerstats")
_Key = tuple[float, int]
"""A layer's place in the forward order, and the number of one of its tensors."""
_OUTPUT: _Key = math.inf, 0


class _View(NamedTuple):
    grid: Grid
    values: np.ndarray
    watched: np.ndarray


class _Sampled(NamedTuple):
    name: str
    views: list[_View]


class _Compared(NamedTuple):
    name: str
    movement: float = 0
    switches: bool = False
    has_zeros: bool = True
    """Beside the watched positions it holds only zeros, if it has positions at all."""
    is_local: bool = False
    """It has no positions, or only a few of an example's have moved."""


class Explanation(NamedTuple):
    outcome: Outcome
    replaces_zeros: bool = False
    """The change has put values where zeros had gone into a sum or a convolution."""


class Trial(NamedTuple):
    change: Change
    grid: Grid
    """Of the ways to read the output, the one in which least has moved."""
    watched: np.ndarray
    moved: np.ndarray
    """The movement of each position, watched or not."""
    differs: np.ndarray
    """For each position, whether its outputs have changed at all."""
    draws: object

    @property
    def movement(self) -> float:
        return movement.largest(self.moved, self.watched)


class Trials:
    """Holds a sample of the unchanged output, and never the output itself."""

    def __init__(
        self, subject: Subject, reducer: Reducer, unchanged: Pass, grids: Iterable[Grid]
    ) -> None:
        assert unchanged.output is not None
        self.shape, self.rounding = tuple(unchanged.output.shape), _rounding(unchanged)
        self._subject, self._reducer = subject, reducer
        self._layer, self._draws = unchanged.layer, unchanged.draws
        self._before = self._sampled(unchanged.output, grids)

    def run(self, change: Change) -> Trial:
        views = list(change.views(self.shape))
        after, draws = self._pass(change, [grid for grid, _ in views])
        trials = []
        for grid, watched in views:
            pair = self._before[grid], after[grid]
            moved = movement.movements(*pair, change.as_a_whole)
            differs = movement.movements(*pair) > 0
            trials.append(Trial(change, grid, watched, moved, differs, draws))
        return min(trials, key=lambda trial: np.nan_to_num(trial.movement, nan=math.inf))

    def explain(self, trial: Trial, again: Change) -> Explanation:
        """Finds where a movement sets in, and rules out chance, rounding and dropped tokens.

        `again` changes the same places as the trial did, to yet other values.
        """
        if trial.draws != self._draws:
            return Explanation(unknown(_RANDOM))
        passes = [self._with_layers(trial, Change(trial.change.rows))]
        noise = movement.movements(self._before[trial.grid], passes[0][_OUTPUT].views[0].values)
        if movement.largest(noise, trial.watched) > min(self.rounding, trial.movement / _JUMP):
            return Explanation(unknown(_RANDOM))
        passes += [self._with_layers(trial, change) for change in (trial.change, again)]
        keys = sorted(set(passes[0]).intersection(*passes[1:]))
        layers = [self._compared(trial, [each[key] for each in passes]) for key in keys]
        if switch := next((each for each in layers if each.switches), None):
            return Explanation(unknown(_SWITCHES, switch.name))
        before = list(itertools.takewhile(lambda each: each.movement <= self.rounding, layers))
        if len(before) == len(layers):
            return Explanation(unknown(_RANDOM))
        first = layers[len(before)]
        if any(_JUMP * each.movement > first.movement for each in before):
            return Explanation(unknown(_ADDS_UP))
        if trial.movement <= self.rounding and not _flows_on(layers, len(before)):
            return Explanation(unknown(_ADDS_UP))
        outcome = Outcome(MOVED, 0, trial.movement, self.rounding, first.name)
        return Explanation(outcome, first.is_local and all(each.has_zeros for each in before))

    def _compared(self, trial: Trial, passes: list[_Sampled]) -> _Compared:
        found = []
        for views in zip(*(each.views for each in passes), strict=False):
            if len({view.grid for view in views}) == 1:
                moved = np.nan_to_num(movement.movements(views[0].values, views[1].values))
                found.append((moved * views[0].watched, views))
        if not found:  # Its shape may depend on the values, as an expert's share of tokens does.
            return _Compared(passes[0].name)
        moved, views = min(found, key=lambda each: each[0].max())
        (grid, values, watched), most = views[0], float(moved.max())
        if grid.position_axis is None and trial.change.pooled is not None:
            return _Compared(passes[0].name, most, is_local=True)  # A maximum switches too.
        samples, reach = [view.values for view in views], (moved > 0).sum(axis=1).max()
        return _Compared(
            passes[0].name,
            most,
            most > self.rounding and movement.switches(samples, watched, self.rounding),
            not values[~watched & watched.any(axis=1, keepdims=True)].any(),
            reach <= _REACH and (watched & (moved == 0))[moved.any(axis=1)].any(),
        )

    def _with_layers(self, trial: Trial, change: Change) -> dict[_Key, _Sampled]:
        """Runs the change, and samples each layer and the output as the trial has watched them."""
        calls: collections.Counter[int] = collections.Counter()
        asked: dict[_Key, tuple[str, list[tuple[Grid, Callable, np.ndarray]]]] = {}
        window_of = self._windows(trial)

        def observe(place: int, layer: str, array: Array) -> None:
            views = []
            for grid, watched in trial.change.views(tuple(array.shape)):
                window = window_of(grid)
                fetch = movement.sample(self._reducer, array, grid, window, _LAYER_FEATURES)
                views.append((grid, fetch, watched[window]))
            asked[place, calls[place]] = layer, views
            calls[place] += 1

        output = self._pass(change, [trial.grid], observe)[0][trial.grid]
        found = {_OUTPUT: _Sampled(self._layer, [_View(trial.grid, output, trial.watched)])}
        for key, (layer, views) in asked.items():
            found[key] = _Sampled(layer, [_View(g, fetch(), own) for g, fetch, own in views])
        return found

    def _windows(self, trial: Trial) -> Callable[[Grid], Window]:
        """Of a large batch, layers are sampled from where the most affected example first moves."""
        moved = np.nan_to_num(trial.moved) * trial.watched
        row = int(moved.max(axis=1).argmax())
        position = int((moved[row] > min(self.rounding, moved.max() / 2)).argmax())
        cells = max(_LAYER_VALUES // (_LAYER_FEATURES * max(self._subject.layers, 32)), 64)

        def window(grid: Grid) -> Window:
            rows, length = grid.size
            steps = min(length, cells)
            start = min(position, length - steps) if abs(length - trial.grid.size[1]) < 2 else 0
            first = max(min(row, rows - cells // steps), 0)
            return slice(first, first + cells // steps), slice(start, start + steps)

        return window

    def _pass(
        self, change: Change, grids: list[Grid], observe: Observer | None = None
    ) -> tuple[dict[Grid, np.ndarray], object]:
        try:
            result = self._subject.run(list(change.edits.values()), change.refill, observe)
        except Exception as error:
            if isinstance(error, CannotRun) or is_out_of_memory(error) or not change.edits:
                raise
            _logger.debug("the model refused an experiment", exc_info=error)
            # Its message may quote the examples.
            raise CannotRun(
                f"The model raised {type(error).__name__} on a changed batch."
            ) from None
        if result.output is None or tuple(result.output.shape) != self.shape:
            raise CannotRun("The shape of the output depends on the values of the inputs.")
        return self._sampled(result.output, grids), result.draws

    def _sampled(self, output: Array, grids: Iterable[Grid]) -> dict[Grid, np.ndarray]:
        fetches = {}
        for grid in set(grids):
            features = min(max(_OUTPUT_VALUES // math.prod(grid.size), 4), _OUTPUT_FEATURES)
            fetches[grid] = movement.sample(self._reducer, output, grid, WHOLE, features)
        return {grid: fetch() for grid, fetch in fetches.items()}


def _flows_on(layers: list[_Compared], first: int) -> bool:
    """Whether a faint movement of the output comes from that layer: nothing has moved at all before
    it, and most layers have after it. One that looks ahead for another head leaves those still."""
    later = [each.movement > 0 for each in layers[first + 1 :]]
    return not any(each.movement for each in layers[:first]) and 2 * sum(later) > len(later)


def _rounding(unchanged: Pass) -> float:
    return max(movement.ROUNDING.get(each, 0) for each in {"float32", *unchanged.precisions})
