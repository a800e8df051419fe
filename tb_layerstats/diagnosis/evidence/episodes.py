"""Groups the trace's leaps into episodes, and says which matter and what brought them about.

Leaps that are at most 32 steps apart make one episode, or 8 after an outlier. These raise no alarm:

- Hard examples and rare classes: the rise is no outlier, lasts under three steps, and stays under
  twice the first loss or has its like twice elsewhere. One and the same batch of every epoch is an
  alarm. Under weights for classes or examples, an outlier alone is none.
- A loss near zero: the rise is small beside what was learnt.
- A warm restart or unfreezing: the rate returns to one that it had, or a variable gets its first
  gradient, and most of what was learnt is not lost for good.
- A GAN's swings: there are several optimizers, and the rise is under 30 times.
- A target network's renewal: modest leaps come at a fixed interval, or five outliers at one that is
  no epoch.
- A loss that follows its targets: it has not fallen by more than its noise, and climbs three times
  or is noisier than its level.
- A policy gradient's loss: it changes its sign in 15% of the steps, and three times in the leap.
- Another task in a later `fit()`: its very first loss is about its highest.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tb_layerstats.diagnosis.evidence.outliers import outliers
from tb_layerstats.diagnosis.evidence.series import AROUND, Series
from tb_layerstats.stats.leaps import LOSS, STRETCH
from tb_layerstats.storage.trace import Flag, Trace

_MOST_EPISODES = 256  # Of more, only the first and the last half of so many are judged.
_RATE_JUMP = 2  # No smooth schedule multiplies the rate by this in one step.
_FAR = 30  # A leap by this factor is beyond the swings of adversaries.
_ASTRAY = 300  # An agent's returns, and its loss with them, do not grow by this factor in a leap.
_CLIMBS = 3  # A loss that climbs so often wanders. One that diverges climbs once.
_FLIPS = 0.15  # A loss that changes its sign in this share of the steps weighs by rewards.
_LOST = 0.75  # A loss that gives back this share of what was learnt has lost the run.
_NORM_LEAP, _NORM_LOST = 10, 1000  # A norm alone must leap, or stay up, by these factors.

Cause = Literal["batch", "weights", "rate", "unknown"]


@dataclass(frozen=True)
class Episode:
    step: int
    """The first step that was out of the ordinary."""
    statistic: str
    """What leapt: "loss", or else "grad_global_norm"."""
    before: float
    """Its ordinary level."""
    first: float
    """Its value at `step`."""
    peak: float
    peak_step: int
    back_step: int | None
    """From here on it was at its ordinary level again. It is None if it never came back."""
    has_diverged: bool
    """It has not come back, although it has had the time."""
    is_lost: bool
    """It has diverged so far that most of what was learnt is gone."""
    final: float
    """Its level at the end of the run."""
    cause: Cause
    rates: tuple[float, float]
    """The learning rate before its jump and after it; without a jump, both are that of `step`."""
    layer: str
    """The layer whose gradient rose first, and of several the one that rose most; or empty."""
    layer_factor: float
    """That layer's gradient norm then, as a multiple of its ordinary one."""
    is_far: bool
    """It is beyond the swings of data that changes with the model."""
    is_brief: bool
    """A few steps were far out, between ordinary ones."""
    is_mere_outlier: bool
    """Nothing else speaks for it, so an example of a rare class with a large weight could do it."""


@functools.lru_cache(maxsize=1)
def episodes_of(trace: Trace) -> tuple[Episode, ...]:
    """The episodes that deserve an alarm, earliest first. Each ends where it comes back."""
    loss, norm = Series(trace, "loss"), Series(trace, "grad_global_norm")
    with np.errstate(all="ignore"):
        brief = outliers(trace, loss)
    marked = np.flatnonzero(brief | trace.flagged(Flag.LOSS_LEAP | Flag.NORM_LEAP))
    for _, last in trace.gaps():  # After a gap, it takes a while to know what is ordinary.
        marked = marked[(trace.steps[marked] <= last) | (trace.steps[marked] > last + AROUND)]
    apart = np.diff(marked) > np.where(brief[marked[:-1]], STRETCH // 2, AROUND)
    groups = np.split(marked, np.flatnonzero(apart) + 1) if len(marked) else []
    if len(groups) > _MOST_EPISODES:
        groups = groups[: _MOST_EPISODES // 2] + groups[-_MOST_EPISODES // 2 :]
    episodes: list[Episode] = []
    with np.errstate(all="ignore"):
        for group in groups:
            if episodes and trace.steps[group[0]] < (episodes[-1].back_step or math.inf):
                continue
            if episode := _judge(trace, group, loss, norm, brief):
                episodes.append(episode)
    return tuple(_without_routine(episodes, loss))


def _without_routine(episodes: list[Episode], loss: Series) -> list[Episode]:
    """Modest leaps at a fixed interval are the program's own, as when it renews a target."""
    lasting = [each for each in episodes if each.statistic == "loss" and not each.is_brief]
    modest = [each for each in lasting if each.peak < 3 * abs(loss.start)]
    gaps = np.diff([1, *(episode.step for episode in modest)])
    is_routine = any(len(each) > 1 and np.ptp(each) <= 1 for each in (gaps, gaps[1:]))
    return [episode for episode in episodes if not (is_routine and episode in modest)]


def _judge(
    trace: Trace, marked: np.ndarray, loss: Series, norm: Series, brief: np.ndarray
) -> Episode | None:
    by_loss = marked[brief[marked] | ((trace.rows["flags"][marked] & Flag.LOSS_LEAP) != 0)]
    series, leap = (loss, int(by_loss[0])) if len(by_loss) else (norm, int(marked[0]))
    row = series.onset(leap)
    level, noise = series.ordinary(row)
    during = series.values[row : marked[-1] + 1]
    if math.isnan(level) or not np.isfinite(during).any():
        return None
    top = row + int(np.argmax(np.where(np.isfinite(during), during, -np.inf)))
    peak, best = float(series.values[top]), series.lowest_level(row)
    has_crept = series is loss and level > best + max(LOSS.least_rise(loss.start, best), noise / 3)
    level = best if has_crept else level
    margin = LOSS.least_rise(loss.start, level) if series is loss else 2 * level
    back = series.back(top + 1, level + max(margin, noise / 3))
    final = series.final_level()
    has_diverged = back is None and bool(len(trace) - marked[0] > 2 * AROUND)

    is_mere_outlier = False
    if series is norm:
        # A norm that settles at a new height does no harm, unless nothing else tells of harm.
        is_lost = has_diverged and math.isnan(loss.start) and final > _NORM_LOST * level
        stands_out = peak > _NORM_LEAP * level and peak - level > 5 * norm.third_peak
        if not (is_lost or (stands_out and not has_diverged)):
            return None
    else:
        learnt = max(loss.start - level, abs(level))
        is_lost = has_diverged and final - level > _LOST * learnt
        high = level + max(margin, 2 * noise, min(learnt / 2, 5 * noise))
        high = max(high, level + min(loss.third_peak / 2, 3 * learnt))
        lasts = is_lost or loss.stays_over(high, row, int(marked[-1]) + STRETCH)
        is_mere_outlier = not (lasts or _stands_out(trace, loss, top, level))
        if is_mere_outlier and not brief[top]:
            return None
    flags = np.bitwise_or.reduce(trace.rows["flags"][max(row - STRETCH, 0) : leap + 1])
    size = max(abs(level), abs(series.start))
    if flags & Flag.SEVERAL_OPTIMIZERS and peak < _FAR * size:
        return None
    # A warm restart or a newly trained layer is expected to set the run back for a while.
    if not is_lost and peak < _FAR * size and (flags & Flag.JOINS or _restarts(trace, row, leap)):
        return None
    if not is_lost and peak < 2 * size and _restarts(trace, row - 8 * STRETCH, leap):
        return None
    if trace.rows["flags"][row] & Flag.BEGINS and _holds_steady(series, row):
        return None  # A new stretch of training may have another loss, or other data.

    rates = _rates(trace, row, leap)
    is_far, is_brief = bool(peak >= _ASTRAY * size), bool(brief[top] and not has_diverged)
    # A loss that wanders and has never fallen, as an agent's does, has no level to leap from.
    had_fallen = loss.start - level > noise
    wanders = series is loss and (loss.climbs >= _CLIMBS or noise > abs(level))
    is_aimless = (wanders and not had_fallen) or (series is loss and _swings(loss, row, top))
    if is_aimless and not (is_far or is_brief or rates[1] > rates[0]):
        return None
    cause = "weights" if has_crept and not is_brief else _cause(series, norm, row, leap)
    layer, factor = first_to_rise(trace, int(trace.steps[row]), int(trace.steps[top]))
    return Episode(
        step=int(trace.steps[row]),
        statistic=series.statistic,
        before=level,
        first=float(series.values[row]),
        peak=peak,
        peak_step=int(trace.steps[top]),
        back_step=None if back is None else int(trace.steps[back]),
        has_diverged=has_diverged,
        is_lost=bool(is_lost),
        final=final,
        cause="rate" if rates[1] > rates[0] else cause,
        rates=rates,
        layer=layer,
        layer_factor=factor,
        is_far=is_far,
        is_brief=is_brief,
        is_mere_outlier=is_mere_outlier,
    )


def first_to_rise(trace: Trace, step: int, last: int) -> tuple[str, float]:
    """The layer whose gradient rose first, and the factor by which its norm had then risen."""
    steps, layers, norms = trace.layer_norms(step - AROUND - STRETCH, last)
    known = np.where((norms >= 0) & np.isfinite(norms), norms, np.nan).astype(np.float64)
    calm = known[steps < step - 3]
    judged = np.flatnonzero((calm > 0).sum(axis=0) > 3)
    if not len(judged):
        return "", math.nan
    calm = np.where(calm > 0, calm, np.nan)[:, judged]
    level = np.nanmedian(calm, axis=0)
    limit = np.maximum(2 * level, 1.5 * np.nanquantile(calm, 0.9, axis=0))
    later = known[steps >= step - 3][:, judged]
    risen = later > limit
    # Before the episode itself, a layer counts only if it stays up, since noise does not.
    lead = int(np.count_nonzero((steps >= step - 3) & (steps < step)))
    for i in reversed(range(min(lead, len(risen) - 1))):
        risen[i] &= risen[i + 1] & (later[i] > 2 * limit)
    if not risen.any():
        return "", math.nan
    first = int(np.argmax(risen.any(axis=1)))
    factors = np.where(risen[first], later[first] / level, 0)
    return layers[judged[np.argmax(factors)]], float(factors.max())


def _stands_out(trace: Trace, loss: Series, row: int, level: float) -> bool:
    """Whether a step or two that did no harm are more than a hard or rare example."""
    peak, size = loss.values[row], max(abs(loss.start), abs(level))
    if peak < loss.start + size:
        return False
    if peak - level > 3 * loss.third_peak or peak > _FAR * size:
        return True
    # One and the same batch of every epoch is no chance.
    alike = trace.rows["batch"][loss.values - level > (peak - level) / 3]
    return bool(np.mean(alike == trace.rows["batch"][row]) > 0.8)


def _swings(loss: Series, row: int, top: int) -> bool:
    """Whether it keeps changing its sign, also during the leap, as a policy gradient's loss does.

    Its size then follows the length of the episodes.
    """
    flips = loss.values[1:] * loss.values[:-1] < 0
    return bool(flips.mean() > _FLIPS and flips[row : top + STRETCH].sum() > 2)


def _holds_steady(series: Series, row: int) -> bool:
    """Whether the first value is about the highest, so that no update can have caused the leap."""
    return bool(np.nanmax(series.values[row : row + AROUND]) < 2 * series.values[row])


def _cause(series: Series, norm: Series, row: int, leap: int) -> Cause:
    """A step's loss is computed before its update. So if all was ordinary until then, and it is
    far out at once, the batch is to blame. Unstable weights take a few steps to swing up."""
    level, noise = series.ordinary(leap)
    rise = series.values[leap] - level
    lead = np.nan_to_num(series.values[max(min(row, leap - 1), 0) : leap] - level).max(initial=0)
    norm_level, norm_noise = norm.ordinary(row)
    was_large = (norm.earlier(leap, 2) > 2 * (norm_level + norm_noise)).any()
    if leap - row > 1 or was_large or (leap > row and lead > rise / 5):
        return "weights"
    return "batch" if series is not norm and rise > 2 * noise else "unknown"


def _rates(trace: Trace, row: int, leap: int) -> tuple[float, float]:
    rates = trace.rows["learning_rate"].astype(np.float64)
    recent = rates[max(row - STRETCH, 0) : leap + 1]
    recent = recent[~np.isnan(recent)]
    jumps = np.flatnonzero(recent[1:] >= _RATE_JUMP * np.maximum(recent[:-1], 1e-300))
    if len(jumps):
        return float(recent[jumps[0]]), float(recent[jumps[0] + 1 :].max())
    return (float(recent[-1]),) * 2 if len(recent) else (math.nan, math.nan)


def _restarts(trace: Trace, row: int, leap: int) -> bool:
    """Whether the rate has jumped since shortly before `row`, to one that it had earlier."""
    low, high = _rates(trace, row, leap)
    earlier = trace.rows["learning_rate"][: max(row - STRETCH, 1)]
    return bool(low < high <= 1.05 * np.fmax.reduce(earlier, initial=low))
