"""Notices when measuring takes a large share of the time."""

import contextlib
import time
from collections.abc import Iterator

from tb_layerstats.faults import Faults

SHARE = 0.25
SECONDS = 30.0
"""There is no warning until measuring has taken this long in all."""


class CostMeter:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._since = time.perf_counter()
        self._spent = self._longest = 0.0
        self._count = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(time.perf_counter() - start, time.perf_counter() - self._since)

    def add(self, seconds: float, elapsed: float) -> None:
        self._spent += seconds
        self._count += 1
        # The longest measurement is left out: it may include tracing, or a stall that is not ours.
        self._longest = max(self._longest, seconds)
        if self._spent - self._longest > max(SECONDS, SHARE * (elapsed - self._longest)):
            each = self._spent / self._count
            cure = (
                "Lower probe_size, or choose fewer layers with include= or exclude="
                if each > 1
                else "Measure less often, as with schedule=tb_layerstats.schedule.geometric(1.2)"
            )
            self._faults.warn(
                f"measuring has taken {self._spent / elapsed:.0%} of the time so far, "
                f"{each:.2g} s each time. {cure}.",
                key="cost",
            )
