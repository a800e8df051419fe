"""Finds, as steps come in, where a series leaps out of its own noise.

Steps are grouped in stretches. Of each, the median and the peak above that median are kept. So a
falling loss is not mistaken for noise, and an earlier leap spoils only its own stretch.

The level is the middle one of the last three medians. From the third stretch on, a value leaps if
it rises above the level by more than all of these:

- The usual noise: 3.5 times the median of the last 8 peaks.
- Heavy tails: twice the fifth highest of the last 128 peaks, or for a norm four times. Early in a
  run it is the second to fourth highest.
- What matters: for a loss, 15% of the level and of the fall since the first stretch. For a norm,
  three times the level, and all of that fall.

A stretch whose median loss rises by 1.5 usual peaks, and by twice what matters, is a leap too.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median_low

import numpy as np

STRETCH = 16
_LEVEL_STRETCHES, _NOISE_STRETCHES, _MEMORY = 3, 8, 128
_NOISE_FACTOR = 3.5
"""The usual peak of 16 Gaussian values is 1.77 deviations, so this asks for about six."""
RARE = 5
"""A peak that this many stretches have reached is part of the noise, however heavy its tail."""
MATERIAL = 0.15
"""A loss must rise by this share of its level, or of its fall so far if that is more."""


@dataclass(frozen=True)
class Kind:
    over_rare: float
    """A leap must be this many times as high as the occasional peaks. See `RARE`."""
    is_loss: bool

    def least_rise(self, start: float, level: float) -> float:
        """A smaller rise than this does not matter, however quiet the series has become."""
        if self.is_loss:
            return MATERIAL * max(start - level, abs(level))
        return max(3 * level, start - level)


LOSS, NORM = Kind(2, True), Kind(4, False)


class LeapDetector:
    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._start = math.nan
        self._medians: deque[float] = deque(maxlen=_LEVEL_STRETCHES)
        self._peaks: deque[float] = deque(maxlen=_MEMORY)
        self._stretch: list[float] = []
        self._step_limit = self._median_limit = math.inf

    def learn(self, values: np.ndarray) -> None:
        """Takes in the steps of an earlier part of the run."""
        finite = values[np.isfinite(values)]
        skipped = max(len(finite) // STRETCH - _MEMORY - 1, 0) * STRETCH
        self.judge(np.r_[finite[:STRETCH], finite[STRETCH + skipped :]])

    def judge(self, values: np.ndarray) -> np.ndarray:
        """Whether each of these next values is a leap. One that is not finite is passed over.

        Where noise hides a lasting rise in single steps, the last step of its stretch is marked.
        """
        leaps = np.zeros(len(values), bool)
        for i, value in enumerate(values.tolist()):
            if not math.isfinite(value):
                continue
            self._stretch.append(value)
            if value > self._step_limit:
                leaps[i] = True
            if len(self._stretch) == STRETCH and self._end_stretch():
                leaps[i] = True
        return leaps

    def _end_stretch(self) -> bool:
        ordered, self._stretch = sorted(self._stretch), []
        median = ordered[STRETCH // 2]
        has_risen = median > self._median_limit
        self._start = median if math.isnan(self._start) else self._start
        self._medians.append(median)
        self._peaks.append(ordered[-1] - median)
        if len(self._peaks) > 1:
            peaks = list(self._peaks)
            level, noise = median_low(self._medians), median_low(peaks[-_NOISE_STRETCHES:])
            rare = sorted(peaks)[-min(RARE, 2 + len(peaks) // _NOISE_STRETCHES)]
            least = self._kind.least_rise(self._start, level)
            self._step_limit = level + max(
                _NOISE_FACTOR * noise, self._kind.over_rare * rare, least
            )
            if self._kind.is_loss:
                self._median_limit = level + max(1.5 * noise, 2 * least)
        return has_risen
