import threading

import pytest

from tb_layerstats.core.jobs import MEMORY, running_jobs
from tb_layerstats.faults import Faults
from tests.support import our_warnings


def test_results_are_taken_in_order_on_the_calling_thread_and_a_fault_costs_one():
    taken, threads = [], set(threading.enumerate())

    def take(value):
        taken.append((value, threading.get_ident()))

    with our_warnings() as said, running_jobs(Faults()) as jobs:
        for number, size in enumerate([1, MEMORY, 1, 1, 2 * MEMORY, 1]):
            jobs.start("dividing", lambda number=number: 12 // (number - 2), take, size)
        jobs.then("ending", lambda: take("end"))
    assert taken == [(value, threading.get_ident()) for value in (-6, -12, 12, 6, 4, "end")]
    assert len(said) == 1 and "dividing failed (ZeroDivisionError" in said[0]
    assert set(threading.enumerate()) <= threads


def test_unfinished_jobs_hold_bounded_memory():
    taken = []
    with running_jobs(Faults()) as jobs:
        for started in range(1, 20):
            jobs.start("nothing", int, taken.append, MEMORY // 4)
            assert started - len(taken) <= 4
        jobs.start("nothing", int, taken.append, MEMORY + 1)
        assert len(taken) == 20


def test_jobs_run_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    taken = []
    with running_jobs(Faults()) as jobs:
        jobs.start("adding", lambda: 1 + 1, taken.append, MEMORY)
    assert taken == [2]


def test_an_interruption_passes_through_and_leaves_no_thread():
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), running_jobs(Faults()) as jobs:
        jobs.start("nothing", int, print, MEMORY)
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= threads
