"""How much memory we may take beside training, on the host and on each accelerator.

Beyond training's own peak that is 64 MB or 5% of the peak, whichever is more, and never over half
of what is free at the peak. An accelerator has no room until the first update has shown it.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

HOST = None
"""The device of an array that NumPy reduces."""
LEAST = 64_000_000
SHARE_OF_PEAK = 0.05
_UNLIMITED = 1 << 60
_OWN_GROUP, _GROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"

# The budget is shared out among all that can be alive at one time.
WINDOW = 0.55
"""A gradient window's sums and copies. The weights of step 0 may take half as much."""
EXAMPLES = 0.2
"""The probe's examples, and what is kept of the loss's arguments or of a validation pass."""
TEMPORARIES = 0.25
"""What reductions need while training's own tensors are alive."""


class Usage(NamedTuple):
    """A device's memory, in bytes."""

    in_use: int = 0
    peak: int = 0
    free_at_peak: int = _UNLIMITED


class Memory:
    """Asking takes a few system calls, so ask once a window or a measurement, not at each step."""

    def __init__(self, usage_of: Callable[[Hashable], Usage] = lambda device: Usage()) -> None:
        """`usage_of` describes an accelerator."""
        self.has_updated = False
        """Training has made an update, so that its peak includes the optimizer's state."""
        self.expected: dict[Hashable, int] = {}
        """The peak that training is about to reach on a device, if that is foreseen."""
        self._usage_of = usage_of
        self._peaks: dict[Hashable, int] = {HOST: 0}
        """Training's own. They outlast a program's resetting of the device's counter."""
        self._raised_to: dict[Hashable, int] = {}
        """Where a measurement has left the device's counter."""

    def usage(self, device: Hashable) -> Usage:
        """Its peak is training's own, and may be one that is only expected."""
        usage = self._usage(device)
        return usage._replace(peak=max(usage.peak, self.expected.get(device, 0)))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A pickled probe may go to another process, whose memory is another."""
        return Memory, ()

    def budget(self, device: Hashable, share: float = 1.0) -> int:
        """What we may hold while training runs."""
        return int(share * self._budget(device, self._usage(device)))

    def half_of_free(self, device: Hashable) -> int:
        """Half of what is free at training's peak, which binds even what the user asks for."""
        is_known = device is HOST or self.has_updated
        return max(self._usage(device).free_at_peak // 2, 0) if is_known else 0

    def room(self, device: Hashable) -> int:
        """What we may take right now, if it is freed before training goes on.

        Between two steps that includes what training's activations took.
        """
        usage = self._usage(device)
        spare = self._budget(device, usage)
        if device is not HOST and not self.has_updated:
            # The optimizer has yet to make its state, and finds the room free again.
            spare = min(LEAST, usage.free_at_peak // 2)
        return max(usage.peak - usage.in_use, 0) + int(TEMPORARIES * max(spare, 0))

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """A peak that is reached inside is ours, and must not raise the next budget."""
        for device in list(self._peaks):
            self._usage(device)
        try:
            yield
        finally:
            self._raised_to = {device: self._read(device).peak for device in self._peaks}

    def _budget(self, device: Hashable, usage: Usage) -> float:
        if device is not HOST and not self.has_updated:
            return 0
        return max(min(max(LEAST, SHARE_OF_PEAK * usage.peak), usage.free_at_peak / 2), 0)

    def _usage(self, device: Hashable) -> Usage:
        usage, known = self._read(device), self._peaks.get(device, 0)
        is_ours = usage.peak == self._raised_to.get(device)
        self._peaks[device] = known if is_ours else max(known, usage.peak)
        to_come = max(self.expected.get(device, 0) - usage.peak, 0)
        return Usage(usage.in_use, self._peaks[device], usage.free_at_peak - to_come)

    def _read(self, device: Hashable) -> Usage:
        return host_usage() if device is HOST else self._usage_of(device)


def host_usage() -> Usage:
    """Only Linux tells of a peak and of all the limits. Elsewhere the budget is the least."""
    if sys.platform != "linux":
        return Usage()
    import resource

    own = _fields("/proc/self/status", r"Vm\w+", 1024)
    in_use = own.get("VmRSS", 0)
    free = [_fields("/proc/meminfo", "MemAvailable", 1024).get("MemAvailable", _UNLIMITED)]
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free.append(limit - own.get(field, 0))
    least, peak = min([*free, *_free_in_control_groups()]), own.get("VmHWM", in_use)
    # A peak that no longer fits was not training's. It may have come from loading the data.
    peak = peak if peak - in_use < least else in_use
    return Usage(in_use, peak, least + in_use - peak)


def _free_in_control_groups() -> Iterator[int]:
    """A container or a cluster's scheduler may limit our group, or any group above it."""
    with contextlib.suppress(OSError):
        for name in re.findall(r"^0::/(.*)", Path(_OWN_GROUP).read_text(), re.MULTILINE):
            for group in (Path(_GROUPS, each) for each in (name, *Path(name).parents)):
                with contextlib.suppress(OSError, ValueError):  # Most have no limit.
                    limit = int((group / "memory.max").read_text())
                    taken = _fields(str(group / "memory.stat"), "anon|shmem", 1)
                    yield limit - taken.get("anon", 0) - taken.get("shmem", 0)


def _fields(path: str, names: str, unit: int) -> dict[str, int]:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        found = re.findall(rf"\n({names}):?\s+(\d+)", "\n" + file.read().decode("latin-1"))
        return {name: int(value) * unit for name, value in found}
    return {}
