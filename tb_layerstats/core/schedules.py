"""The schedules. Each looks ahead, because a gradient window opens before its measurement."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tb_layerstats.faults import Faults

NEVER = 1 << 62
LONG_EPOCH = 1000
_THIRD_USUAL_STEP = 128


@dataclass
class Clock:
    step: int = 0
    epoch: int = 0
    """Epochs completed, and so the index of the one under way."""
    epoch_start: int = 0
    epoch_length: int = 0
    """As announced or last seen; 0 if unknown."""
    measured: int = 0
    """The step of the last measurement."""


class Schedule:
    def begin_epoch(self, epoch: int) -> None:
        """Called once for each epoch."""

    def next_step(self, clock: Clock) -> int:
        """The next step to measure, wherever in an epoch it falls."""
        return NEVER

    def next_epoch(self, clock: Clock) -> int:
        """The next epoch whose end to measure; it may be the one under way."""
        return NEVER


@dataclass
class EverySteps(Schedule):
    n: int

    def next_step(self, clock: Clock) -> int:
        return (clock.measured // self.n + 1) * self.n


@dataclass
class EveryEpochs(Schedule):
    n: int

    def next_epoch(self, clock: Clock) -> int:
        return (clock.epoch // self.n + 1) * self.n - 1


@dataclass
class Geometric(Schedule):
    ratio: float

    def next_step(self, clock: Clock) -> int:
        return _grown(clock.measured, self.ratio)


class Default(Schedule):
    """Dense while the model changes fast, then every 5% of growth: a few hundred records."""

    def next_step(self, clock: Clock) -> int:
        if clock.epoch == 0 and clock.measured < 512:
            return max(32, 1 << clock.measured.bit_length())
        if 0 < clock.epoch_length <= LONG_EPOCH:
            return NEVER
        return max(clock.measured + LONG_EPOCH, _grown(clock.measured, 1.05))

    def next_epoch(self, clock: Clock) -> int:
        wanted = _grown(clock.measured, 1.05)
        if clock.epoch < 20 or clock.step >= wanted:
            return clock.epoch
        if not clock.epoch_length:
            return NEVER
        return (
            clock.epoch + max(math.ceil((wanted - clock.epoch_start) / clock.epoch_length), 1) - 1
        )


@dataclass
class Brief(Default):
    """The default for a run that is stopped at `last`, before three of the usual measurements.

    The rules want three that have gradients. They are evenly spaced, for the longest windows.
    """

    first: int
    last: int

    def next_step(self, clock: Clock) -> int:
        thirds = (self.first + math.ceil((self.last - self.first) * k / 3) for k in (1, 2, 3))
        return next((step for step in thirds if step > clock.measured), NEVER)


def until(first: int, last: int) -> Schedule:
    """The default schedule of a run that trains from step `first`, and is stopped at `last`."""
    return Default() if first == 0 and last >= _THIRD_USUAL_STEP else Brief(first, last)


class Asked(Schedule):
    """A user's function. Where it gives None, because it failed, the default decides."""

    def __init__(self, ask: Callable[[int], bool | None]) -> None:
        self._ask = ask
        self._answer: bool | None = False

    def begin_epoch(self, epoch: int) -> None:
        self._answer = self._ask(epoch)

    def next_epoch(self, clock: Clock) -> int:
        if self._answer is None:
            return Default().next_epoch(clock)
        return clock.epoch if self._answer else NEVER


class Appointments(Schedule):
    """A schedule to which steps are added as they become known, in time for their windows."""

    def __init__(self, usual: Schedule) -> None:
        self.steps: dict[str, int] = {}
        """Each step under the name of what is expected then, such as "the end"."""
        self._usual = usual

    def begin_epoch(self, epoch: int) -> None:
        self._usual.begin_epoch(epoch)

    def next_step(self, clock: Clock) -> int:
        ahead = [step for step in self.steps.values() if step > clock.measured]
        return min([self._usual.next_step(clock), *ahead])

    def next_epoch(self, clock: Clock) -> int:
        return self._usual.next_epoch(clock)


def chosen(
    given: Schedule | Callable[[int], object] | None,
    faults: Faults,
    own_random_streams: Callable[[], AbstractContextManager[object]],
) -> Schedule:
    """The schedule that the argument `schedule=` stands for."""
    if given is None or isinstance(given, Schedule):
        return given or Default()

    def ask(epoch: int) -> bool | None:
        with faults.guard("the schedule", "The default one stands in"), own_random_streams():
            return bool(given(epoch))
        return None

    return Asked(ask)


@functools.lru_cache(maxsize=16)
def _grown(step: int, ratio: float) -> int:
    return max(step + 1, math.ceil(round(step * ratio, 6)))
