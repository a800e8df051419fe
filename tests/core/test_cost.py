import pytest

from tb_layerstats.core.cost import SECONDS, CostMeter
from tb_layerstats.faults import Faults
from tests.support import our_warnings


@pytest.fixture(autouse=True)
def with_the_real_limit(as_on_any_machine, monkeypatch):
    monkeypatch.setattr("tb_layerstats.core.cost.SECONDS", SECONDS)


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
