"""Finds the few steps whose loss is far out, also where they recur.

The detector that runs during training takes what recurs for noise, as it cannot know better. With
the whole trace at hand, a gap shows the difference: a heavy tail has peaks of every height.

Outliers are up to 8 steps in a row, between ordinary ones, that rise by half the level and by 10
usual peaks. They count if fewer stretches have a rise of 4 to 10 usual peaks. If the usual peak is
over a quarter of the level, they must also be few, over twice the first loss, and three times as
high as any other step.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tb_layerstats.diagnosis.evidence.series import Series
from tb_layerstats.stats.leaps import MATERIAL, STRETCH
from tb_layerstats.storage.trace import Trace

_FAR_OUT, _TAIL = 10, 4  # In usual peaks, an outlier is over the first, and a tail over the second.
_QUIET = 0.25  # With usual peaks under this share of its level, no one example moves the loss.
_RISE = 0.5  # An outlier lies over the level by this share of it.
_LONGEST = STRETCH // 2  # More steps in a row move their stretch's median.
_ABRUPT = 4  # The steps next to an outlier have risen so many times less.
_MEMORY = 8  # The usual peak is the median of so many stretches.
_FEW, _GAP = 0.1, 3  # In a noisy loss, they fill such a share of the stretches, so far above all.
_ROUTINE = 5  # So many at a fixed interval are the program's own, unless that is an epoch.


def outliers(trace: Trace, loss: Series) -> np.ndarray:
    """Whether each row is one of a few in a row that are far out, between ordinary ones."""
    found = np.zeros(len(trace), bool)
    rows = np.flatnonzero(np.isfinite(loss.values))
    if len(rows) <= 2 * STRETCH:
        return found
    values = loss.values[rows]
    level, usual = _ordinary(values)
    rise = values - level
    is_material = rise > np.maximum(_RISE * np.abs(level), MATERIAL * (loss.start - level))
    is_high = is_material & (rise > _FAR_OUT * usual)
    if _stretches_with(is_material & ~is_high & (rise > _TAIL * usual)) >= _stretches_with(is_high):
        return found
    is_quiet = usual < _QUIET * np.abs(level)
    are_few = _stretches_with(is_high) <= max(3, _FEW * len(rows) / STRETCH)
    is_after = np.convolve(is_high, np.ones(STRETCH))[: len(rows)] > 0
    stand_apart = rise[is_high].min() > _GAP * np.nanmax(rise[~is_after], initial=0)
    is_high &= is_quiet | (are_few & stand_apart & (values > loss.start + abs(loss.start)))
    # An epoch's last batch may be too small to average anything.
    ends_epoch = np.r_[np.diff(trace.rows["epoch"]) > 0, True][rows]
    edges = np.flatnonzero(np.diff(np.r_[False, is_high, False])).reshape(-1, 2)
    spans = [
        (first, stop)
        for first, stop in edges.tolist()
        if stop - first <= _LONGEST and stop < len(rows) and not ends_epoch[first]
        if _ABRUPT * max(rise[first - 1], rise[stop]) < rise[first:stop].min()
    ]
    firsts = trace.rows[rows[[first for first, _ in spans]]]
    is_periodic = len(spans) >= _ROUTINE and np.gcd.reduce(np.diff(firsts["step"])) >= STRETCH
    if not is_periodic or np.ptp(firsts["batch"]) == 0:
        for first, stop in spans:
            found[rows[first:stop]] = True
    return found


def _ordinary(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the level and the usual peak of the stretches before its own, or NaN."""
    stretches = values[: len(values) // STRETCH * STRETCH].reshape(-1, STRETCH)
    medians = np.median(stretches, axis=1)
    peaks = np.r_[np.full(_MEMORY - 1, np.inf), stretches.max(axis=1) - medians]
    middles = np.minimum(np.arange(len(medians)), _MEMORY - 1) // 2
    usual = np.sort(sliding_window_view(peaks, _MEMORY))[np.arange(len(medians)), middles]
    level, usual = (np.r_[np.nan, np.nan, each[1:]].repeat(STRETCH) for each in (medians, usual))
    return level[: len(values)], usual[: len(values)]


def _stretches_with(holds: np.ndarray) -> int:
    return len(np.unique(np.flatnonzero(holds) // STRETCH))
