"""Follows training's steps and epochs, and says what to do at each."""

import dataclasses
import math
from typing import NamedTuple

from tb_layerstats.core.schedules import LONG_EPOCH, NEVER, Appointments, Clock, Schedule
from tb_layerstats.core.tap import Mode
from tb_layerstats.storage.record import Moment


class Plan(NamedTuple):
    mode: Mode
    steps: int
    """How many steps the plan holds for."""
    restart: bool
    """Whether the window starts afresh."""


class Progress:
    """A view of the clock for back ends, which may read it and not move it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def epoch(self) -> int:
        return self._clock.epoch

    @property
    def epoch_step(self) -> int:
        """The steps of the present epoch that have ended."""
        return self._clock.step - self._clock.epoch_start


class Timeline:
    def __init__(self, schedule: Schedule, window: int | str, step: int, epoch: int) -> None:
        self.clock = Clock(step, epoch, epoch_start=step, measured=step)
        self.final_epoch = NEVER
        self._schedule = Appointments(schedule)
        self._last_validation = step
        self._window = window if isinstance(window, int) else NEVER
        self._by_epoch = window == "epoch"
        self._opened: int | None = None
        self._seen_length = 0
        self._lengths_vary = False

    def begin_epoch(self, announced_length: int = 0, steps_done: int = 0) -> None:
        """`steps_done` is for a run that resumes in the middle of the epoch."""
        self.clock.epoch_start = self.clock.step - steps_done
        self.clock.epoch_length = 0 if self._lengths_vary else self._seen_length or announced_length
        self._schedule.begin_epoch(self.clock.epoch)
        if self._by_epoch:
            self._opened = None

    def plan(self) -> Plan:
        """Plans the steps that come next."""
        clock = self.clock
        left = max(self._next_measurement() - clock.step, 1)
        to_epoch_end = clock.epoch_start + clock.epoch_length - clock.step
        held = NEVER if self._opened is None else clock.step - self._opened
        in_reach = left <= self._window and left < NEVER // 2
        if self._by_epoch and clock.epoch_length:
            in_reach = left <= to_epoch_end
        # An epoch of unknown length may end at any step, so a window stays open for a while.
        unsure = not clock.epoch_length and self._next_epoch() == clock.epoch
        if unsure and (self._by_epoch or clock.step - clock.epoch_start < LONG_EPOCH):
            restart = held >= self._window or (in_reach and held + left > self._window)
            to_restart = self._window - (0 if restart else held)
            to_reach = left - 1 if in_reach else left - self._window
            steps = min(left - 1, to_restart, to_reach, clock.epoch_start + LONG_EPOCH - clock.step)
            return Plan(Mode.LAST if left == 1 else Mode.KEEP, max(steps, 1), restart)
        if not in_reach:
            return Plan(Mode.CLOSED, left if self._by_epoch else left - self._window, False)
        restart = held + left > self._window
        return Plan(Mode.LAST, 1, restart) if left == 1 else Plan(Mode.SUM, left - 1, restart)

    def measure_soon(self) -> bool:
        """Adds a measurement after the next window, unless that cuts another window short."""
        step = self.clock.step + self._window
        if self._next_measurement() < step + self._window or self._by_epoch:
            return False
        self._schedule.steps["a leap"] = step
        return True

    def expect_end(self, step: int) -> None:
        """Has the window open in time for training's last step."""
        self._schedule.steps["the end"] = step

    def expect_stop(self, step: int) -> None:
        """The same for the step at which training is stopped, which may come sooner."""
        self._schedule.steps["the stop"] = step

    @property
    def is_far_from_measurement(self) -> bool:
        """Whether a validation pass here deserves a measurement of its own."""
        return self.clock.step >= self._far_step()

    def expect_validation(self) -> None:
        """Call it at each pass. Later ones will likely be as far apart as the last two, so a
        window is opened in time for the first of them that deserves a measurement."""
        step = self.clock.step
        if period := step - self._last_validation:
            passes = max(math.ceil((self._far_step() - step) / period), 1)
            self._schedule.steps["validation"] = step + passes * period
        self._last_validation = step

    def steps_in(self, mode: Mode) -> int:
        """The steps from here after which the plan is surely this mode, inside this epoch."""
        clock, plan = self.clock, self.plan()
        steps = plan.steps if plan.mode == mode and not plan.restart else 0
        if clock.epoch_length:
            steps = min(steps, clock.epoch_start + clock.epoch_length - clock.step)
        return max(steps - 1, 0)

    @property
    def may_open_unforeseen(self) -> bool:
        """A schedule may come to want the end of an epoch of unknown length at any of its steps."""
        clock = self.clock
        is_short = self._by_epoch or clock.step - clock.epoch_start < LONG_EPOCH
        return is_short and not clock.epoch_length and clock.epoch > 0

    def follow(self, plan: Plan) -> None:
        if plan.mode == Mode.CLOSED:
            self._opened = None
        elif plan.restart:
            self._opened = self.clock.step

    def advance(self, steps: int) -> None:
        clock = self.clock
        clock.step += steps
        if clock.step > clock.epoch_start + clock.epoch_length:
            clock.epoch_length = 0

    @property
    def step_is_due(self) -> bool:
        return self.clock.step >= self._schedule.next_step(self.clock)

    @property
    def at_expected_epoch_end(self) -> bool:
        return 0 < self.clock.epoch_length == self.clock.step - self.clock.epoch_start

    @property
    def epoch_is_due(self) -> bool:
        return self.step_is_due or self._next_epoch() == self.clock.epoch

    @property
    def window_steps(self) -> int:
        return 0 if self._opened is None else self.clock.step - self._opened

    def end_epoch(self, complete: bool = True) -> None:
        """`complete` is false for an epoch cut short, whose steps say nothing of its length."""
        clock = self.clock
        if complete and (length := clock.step - clock.epoch_start):
            self._lengths_vary |= self._seen_length not in (0, length)
            clock.epoch_length = self._seen_length = length
        clock.epoch += 1
        self._schedule.steps.pop("validation", None)

    def moment(self, epoch_ended: bool, window_steps: int) -> Moment:
        clock = self.clock
        in_epoch = clock.step - clock.epoch_start
        return Moment(
            step=clock.step,
            epoch=clock.epoch,
            epoch_step=0 if epoch_ended else in_epoch,
            epoch_length=clock.epoch_length,
            population=clock.epoch_length if 0 < window_steps <= in_epoch else 0,
        )

    def mark_measured(self) -> None:
        self.clock.measured = self.clock.step

    def forget_window(self) -> None:
        self._opened = None

    def expected_measurements(self) -> int:
        """Estimates how many lie ahead, the start included. It is 0 if the end is unknown."""
        if self.final_epoch == NEVER:
            return 0
        clock = dataclasses.replace(self.clock, epoch_length=self.clock.epoch_length or 1)
        count = 1
        for clock.epoch in range(self.clock.epoch, self.final_epoch + 1):
            end = clock.epoch_start + clock.epoch_length
            while (step := self._schedule.next_step(clock)) < end:
                clock.step = clock.measured = step
                count += 1
            clock.step = end
            if (
                step == end
                or min(self._schedule.next_epoch(clock), self.final_epoch) <= clock.epoch
            ):
                clock.measured = end
                count += 1
            clock.epoch_start = end
        return count

    def _far_step(self) -> float:
        """Measurements at validation passes are no denser than the default schedule's."""
        return max(self.clock.measured + 32, 1.05 * self.clock.measured)

    def _next_measurement(self) -> int:
        return min(self._schedule.next_step(self.clock), self._next_epoch_end())

    def _next_epoch(self) -> int:
        return max(min(self._schedule.next_epoch(self.clock), self.final_epoch), self.clock.epoch)

    def _next_epoch_end(self) -> int:
        clock = self.clock
        if not clock.epoch_length:
            return NEVER
        ahead = self._next_epoch() - clock.epoch + 1
        end = clock.epoch_start + ahead * clock.epoch_length
        return end if end > clock.step else NEVER
