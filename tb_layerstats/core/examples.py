"""How many examples a probe holds. Each back end has a subclass that stores them."""

import abc
from collections.abc import Sequence

from tb_layerstats.memory import EXAMPLES, HOST, LEAST, Memory
from tb_layerstats.stats.activations import NARROW, ReducedActivation
from tb_layerstats.stats.slicing import power_of_two_within
from tb_layerstats.task.data import DataSample

MAX_BYTES = 256_000_000
"""The limit on examples that the user has asked for, which the memory budget does not cover."""
MOST_BY_DEFAULT = 1024
EXAMPLES_PER_CLASS = 10
"""With fewer, I(T;Y) is absent."""
_VALUES = 30_000_000
"""What a small classifier's outputs may hold on the probe, for the sake of its plane."""
_FEW_VALUES = 1 << 20
"""Reducing this many takes less time than the rest of any measurement."""
_KEPT_BYTES = 30_000_000
_MOST_OUTPUTS, _MOST_CLASSES = 128, 20
_USUAL_BATCH = 32


def default_size(widths: Sequence[int], batch_size: int, classes: int) -> int:
    """The examples that a probe runs unless `probe_size` is given.

    Running and reducing one batch takes about as long as a training step, so only a small model
    gets more. Only shapes count, so that two runs of one model stay comparable.

    Args:
        widths: The values of one example in each distinct output, whether it is selected or not.
        batch_size: Training's batch size, or 0 if it is unknown.
        classes: The number of classes, or 0 unless each example has one label.
    """
    batch_size, values = batch_size or _USUAL_BATCH, max(sum(widths), 1)
    kept = sum(ReducedActivation.memory(width <= NARROW, width, 1) for width in widths)
    for_the_plane = EXAMPLES_PER_CLASS * classes
    size = min(_VALUES // values, _KEPT_BYTES // max(kept, 1), MOST_BY_DEFAULT)
    if not (classes and for_the_plane <= size and len(widths) <= _MOST_OUTPUTS):
        size = min(size, _FEW_VALUES // values)
        size -= size % batch_size if size < MOST_BY_DEFAULT else 0
    least = max(batch_size, for_the_plane if classes <= _MOST_CLASSES else 0, 2)
    return min(max(size, least), MOST_BY_DEFAULT)


def most_bytes(memory: Memory | None, is_first_batch: bool = False) -> int:
    """What a probe's examples may take on the host. Without `memory` they are exempt from it.

    Since there is no probe without it, the first batch may take the whole budget.
    """
    if memory is None:
        return MAX_BYTES
    budget = memory.budget(HOST)
    if budget > LEAST:  # Two runs of one program have peaks that differ a little.
        budget = LEAST * power_of_two_within(budget / LEAST)
    return min(budget if is_first_batch else int(EXAMPLES * budget), MAX_BYTES)


def room_for(example_bytes: float, memory: Memory | None = None) -> int:
    """How many examples of that size a first batch may hold. It takes one, however large."""
    return max(int(most_bytes(memory, True) / max(example_bytes, 1)), 1)


class Examples(abc.ABC):
    """Takes examples until it has `wanted` of them, or their `most_bytes`."""

    def __init__(self, wanted: int, memory: Memory | None = None) -> None:
        self.memory = memory
        self.size = 0
        self.batch_size = 0
        """Training's batch size, or the size of the first batch given. It is 0 while unknown."""
        self._wanted = wanted
        self._bytes = self._most_bytes = 0

    @property
    def is_full(self) -> bool:
        return self.size >= self._wanted

    def close(self) -> None:
        self._wanted = self.size

    @abc.abstractmethod
    def count_in(self, sample: DataSample) -> None:
        """Adds the examples to a sample of the data, for a model that is not training."""

    def admit(self, offered: int, size_in_bytes: int) -> int:
        """Counts in as many of a batch's examples as there is room for, and returns that number."""
        self.batch_size = self.batch_size or offered
        each = max(size_in_bytes / max(offered, 1), 1)
        room = self._room(size_in_bytes) // each if self.size else room_for(each, self.memory)
        count = max(min(offered, self._wanted - self.size, int(room)), 0)
        self.size += count
        self._bytes += int(each * count)
        if count < offered:
            self.close()
        return count

    def has_room_for(self, size_in_bytes: int) -> bool:
        """For a batch that cannot be divided. If it does not fit, no more examples are taken."""
        if not (fits := size_in_bytes <= self._room(size_in_bytes)) and self.size:
            self.close()
        return fits

    def admit_targets(self, size_in_bytes: int) -> bool:
        """For targets that come after their batch. Returns False if they are too large to keep."""
        fits = size_in_bytes <= self._most_bytes or size_in_bytes <= most_bytes(self.memory, True)
        self._bytes += size_in_bytes * fits
        return fits

    def _room(self, needed: int) -> int:
        if not self.size:
            return most_bytes(self.memory, is_first_batch=True)
        if self._bytes + needed > self._most_bytes:  # The budget grows with training's peak.
            self._most_bytes = most_bytes(self.memory)
        return self._most_bytes - self._bytes
