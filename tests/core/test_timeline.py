"""The schedules and their gradient windows, on simulated training."""

import itertools

import numpy as np
import pytest

import tb_layerstats as ls
from tb_layerstats.core import schedules
from tb_layerstats.core.cost import CostMeter
from tb_layerstats.core.tap import Mode
from tb_layerstats.core.timeline import Timeline
from tb_layerstats.faults import Faults
from tests.support import our_warnings


def simulate(schedule, lengths, window=32, announced=True):
    """{measured step: the steps in its window}, and the steps that had a window open."""
    timeline = Timeline(schedule, window, 0, 0)
    timeline.final_epoch = len(lengths) - 1
    clock, found, open_steps = timeline.clock, {}, 0

    def measure():
        found.setdefault(clock.step, timeline.window_steps)
        timeline.mark_measured()
        timeline.forget_window()

    for length in lengths:
        timeline.begin_epoch(length if announced else 0)
        end = clock.step + length
        while clock.step < end:
            if timeline.step_is_due:
                measure()
            plan = timeline.plan()
            timeline.follow(plan)
            count = min(plan.steps, end - clock.step)
            open_steps += count * (plan.mode != Mode.CLOSED)
            timeline.advance(count)
        due = timeline.epoch_is_due
        timeline.end_epoch()
        if due:
            measure()
    return found, open_steps


def test_the_default_schedule():
    found, open_steps = simulate(schedules.Default(), [469] * 30)
    epochs = [*range(1, 22), 23, 25, 27, 29, 30]
    assert list(found) == [32, 64, 128, 256, *(469 * epoch for epoch in epochs)]
    assert set(found.values()) == {32}
    assert open_steps == 32 * len(found)


def test_a_long_epoch_is_measured_inside():
    found, _ = simulate(schedules.Default(), [30_000])
    steps = list(found)
    assert steps[:7] == [32, 64, 128, 256, 512, 1512, 2512]
    assert all(b - a >= max(1000, 0.05 * a) for a, b in itertools.pairwise(steps[4:-1]))


@pytest.mark.parametrize("lengths", [[10] * 20_000, [5_000] * 2_000, [10**8]], ids=len)
def test_a_run_stays_at_a_few_hundred_records(lengths):
    assert 100 < len(simulate(schedules.Default(), lengths)[0]) < 300


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        (ls.schedule.epochs(2), [20, 40, 50]),
        (ls.schedule.steps(15), [15, 30, 45, 50]),
        (ls.schedule.geometric(3), [1, 3, 9, 27, 50]),
        (schedules.Asked(lambda epoch: epoch in (0, 3)), [10, 40, 50]),
    ],
)
def test_the_other_schedules(schedule, steps):
    assert list(simulate(schedule, [10] * 5)[0]) == steps
    timeline = Timeline(schedule, 32, 0, 0)
    timeline.final_epoch = 4
    timeline.begin_epoch(10)
    assert (
        isinstance(schedule, schedules.Asked) or timeline.expected_measurements() == len(steps) + 1
    )


@pytest.mark.parametrize("seed", range(100))
def test_a_window_is_full_where_the_epochs_are_known_and_never_too_long(seed):
    rng = np.random.default_rng(seed)
    n, window, known = int(rng.integers(1, 60)), int(rng.integers(1, 50)), seed % 2 == 0
    choices = [schedules.Default(), schedules.EverySteps(n), schedules.EveryEpochs(n % 4 + 1)]
    lengths = rng.integers(1, 90, 1 if known else 25).tolist() * (25 if known else 1)
    found, _ = simulate(choices[seed % 3], lengths, window, announced=known)
    for before, step in itertools.pairwise([0, *found]):
        most = min(window, step - before)
        assert found[step] == most if known else found[step] <= most


def test_an_epoch_window_covers_the_epoch():
    for announced in (True, False):
        assert simulate(schedules.EveryEpochs(2), [70] * 4, "epoch", announced)[0] == {
            140: 70,
            280: 70,
        }


@pytest.mark.parametrize(
    ("seconds", "share", "cure"),
    [(0.5, 0.5, "Measure less often"), (9.0, 0.5, "Lower probe_size"), (9.0, 0.1, None)],
)
def test_costly_measuring_is_mentioned_once_with_its_cure(seconds, share, cure):
    watch = CostMeter(Faults())
    with our_warnings() as said:
        for count in range(1, 100):
            watch.add(seconds, count * seconds / share)
    assert [cure in message for message in said] == ([True] if cure else [])


def test_one_stall_is_not_costly_measuring():
    watch = CostMeter(Faults())
    with our_warnings() as said:
        for seconds, elapsed in ((0.1, 1), (80, 82), (0.1, 83)):
            watch.add(seconds, elapsed)
    assert said == []
