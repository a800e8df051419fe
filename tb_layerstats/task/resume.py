"""Sets the first steps of a resumed run against the run that it continues.

A schedule restarts if the rate moves by over 25%, or turns upward, to within 2% of the run's first
rates, or repeats their factors from the restored rate. The weights are set against the run's first
record and its last by then: `weights_back` is the summed relative distance of their norms from the
last, as a share of both distances. Variables of one name and shape are pooled.
"""

import math
from dataclasses import dataclass

import numpy as np

FIRST_STEPS = 4
"""The loss at a start is the mean of so many steps."""
_LAST_STEPS = 32
_SAME = 0.02
"""A schedule that is made anew for the steps that are left begins within this share of the old."""
_MOVED = 1.25
"""A rate that is within this factor of the last one carries it on."""
_EXACT = 1e-4


@dataclass(frozen=True)
class Rates:
    """How the learning rate goes on."""

    before: float = math.nan
    after: float = math.nan
    """That of the first step, or of the step from which the schedule `restarts`."""
    carries_on: bool = False
    """One of the first two steps has about the last rate."""
    restarts: bool = False
    """The schedule repeats the run's first steps, although it had not ended."""


@dataclass(frozen=True)
class Losses:
    first: float = math.nan
    """At the start of the whole run."""
    before: float = math.nan
    """The median of the last steps before the resume."""
    after: float = math.nan
    is_familiar: bool = False
    """The loss before the first update is like those before the resume, so the task is the same."""


@dataclass(frozen=True)
class Resume:
    """What the training that wrote a record took over from earlier training."""

    is_known: bool = False
    step: int = 0
    """The step after which it resumed, or 0 if it resumed nothing."""
    is_new_run: bool = False
    """A trainer has begun at step 0, with the weights of that step of the run before."""
    weights_back: float = math.nan
    """0 if the weights' norms are those recorded by then, and 1 if they are the run's first."""
    reset_layers: tuple[str, ...] = ()
    """The layers whose matrices are back at their first norms."""
    is_new_phase: bool = False
    """Other variables train, or another kind of optimizer trains them."""
    has_counts: bool = False
    """The optimizer's count of updates is known on both sides."""
    counts_anew: bool = False
    """That count has begun again."""
    rates: Rates = Rates()
    losses: Losses = Losses()


def compare_losses(before: np.ndarray, after: np.ndarray) -> Losses:
    if len(before) < 2 * FIRST_STEPS or not len(after):
        return Losses()
    recent = before[-min(_LAST_STEPS, len(before) // 2) :]
    level = float(np.median(recent))
    margin = max(2 * np.ptp(recent), 0.1 * abs(level))
    start = after[:FIRST_STEPS].mean() if len(after) >= FIRST_STEPS else math.nan
    is_familiar = bool(abs(after[0] - level) <= margin)
    return Losses(float(before[:FIRST_STEPS].mean()), level, float(start), is_familiar)


def compare_rates(before: np.ndarray, after: np.ndarray) -> Rates:
    """Takes the rate of each step from the run's start, and of each step since the resume."""
    if not (len(before) and len(after)):
        return Rates()
    last = float(before[-1])
    carries_on = any(_are_near(last, rate) for rate in after[:2])
    # A restored optimizer has the old rate until a new scheduler first sets it.
    for place in (0, *_changes(after)[:1].tolist()):
        has_moved = not _are_near(last, after[place]) or _turns_up(before, after[place:])
        if has_moved and _repeats(before, after, place):
            has_ended = _ends_a_cycle(np.r_[before, after[:place]])
            return Rates(last, float(after[place]), carries_on, not has_ended)
    return Rates(last, float(after[0]), carries_on, carries_on and _falls_anew(before, after))


def _are_near(one: float, other: float) -> bool:
    return bool(max(one, other) <= _MOVED * min(one, other))


def _changes(rates: np.ndarray) -> np.ndarray:
    """The places of the rates that differ from the one before."""
    return np.flatnonzero(np.diff(rates)) + 1


def _turns_up(before: np.ndarray, after: np.ndarray) -> bool:
    """A warm-up may begin at about the rate that a decay had reached."""
    changes = (np.diff(rates) for rates in (before, after))
    earlier, later = (each[each != 0] for each in changes)
    return bool(len(earlier) and len(later) and earlier[-1] < 0 < later[0])


def _repeats(before: np.ndarray, after: np.ndarray, place: int) -> bool:
    """A decay may reach the rate at which a warm-up began, so that has to rise again too."""
    rises = [at for at in _changes(before)[:1] if before[at] > before[0]]
    end = max([place + 1, *rises]) + 1
    is_known = end <= min(len(before), len(after))
    return is_known and np.allclose(after[place:end], before[place:end], rtol=_SAME, atol=0)


def _ends_a_cycle(rates: np.ndarray) -> bool:
    """Whether the last fall is a whole half of a cosine, or a line that has reached its floor."""
    levels = rates[np.r_[0, _changes(rates)]]
    peak = int(np.flatnonzero(np.r_[True, np.diff(levels) > 0])[-1])
    falls = -np.diff(levels[peak:])
    if len(falls) < 2:
        return False
    steepest = falls.max()
    is_cosine = falls[0] < 0.8 * steepest and falls[-1] <= max(1.05 * falls[1], 0.05 * steepest)
    floor = max(levels[: peak + 1].min() if peak else 0, 0.02 * levels[peak])
    is_line = falls[-1] > 0.9 * steepest and levels[-1] - falls[-1] <= 1.05 * floor
    return bool(is_cosine or is_line)


def _falls_anew(before: np.ndarray, after: np.ndarray) -> bool:
    """Many schedulers multiply the present rate, so a new one repeats the first steps' factors.

    That is no fault in a schedule which has been repeating its factors all along.
    """
    count = min(len(before), len(after))
    if not (before.all() and after.all()) or after[count - 1] > (1 - _SAME) * after[0]:
        return False
    if len(_changes(after[:count])) < 2:  # One milestone may be as far off as the first by chance.
        return False
    if not np.allclose(after[:count] / after[0], before[:count] / before[0], rtol=_EXACT, atol=0):
        return False
    lengths = np.arange(1, len(before) // 2 + 1)
    factors = (before[n:] / before[:-n] for n in lengths[len(before) % lengths == 0])
    return not any(np.ptp(each) <= _EXACT * abs(1 - each[0]) + 1e-6 for each in factors)
