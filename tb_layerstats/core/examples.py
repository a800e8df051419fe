"""How many examples a probe holds. Each back end has a subclass that stores them."""

import abc

from tb_layerstats.task.data import DataSample

MAX_BYTES = 256_000_000
MOST_BY_DEFAULT = 1024
EXAMPLES_PER_CLASS = 10
"""With fewer, I(T;Y) is absent."""
_VALUES = 30_000_000
_MOST_CLASSES = 20
_USUAL_BATCH = 32


def default_size(values: int, batch_size: int, classes: int) -> int:
    """The examples that a probe runs unless `probe_size` is given.

    Only shapes count, so that two runs of one model stay comparable.

    Args:
        values: How many one example has in all distinct outputs, whether they are selected or not.
        batch_size: Training's batch size, or 0 if it is unknown.
        classes: The number of classes, or 0 unless each example has one label.
    """
    for_the_plane = EXAMPLES_PER_CLASS * classes if classes <= _MOST_CLASSES else 0
    affordable = _VALUES // max(values, 1)
    return min(max(affordable, batch_size or _USUAL_BATCH, for_the_plane), MOST_BY_DEFAULT)


def room_for(example_bytes: float, used: int = 0) -> int:
    """How many more examples fit. An empty probe takes one, however large."""
    return max(int((MAX_BYTES - used) / max(example_bytes, 1)), int(not used))


class Examples(abc.ABC):
    """Takes examples until it has `wanted` of them or `MAX_BYTES`."""

    def __init__(self, wanted: int) -> None:
        self.size = 0
        self.batch_size = 0
        """Training's batch size, or the size of the first batch given. It is 0 while unknown."""
        self._wanted = wanted
        self._bytes = 0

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
        each = size_in_bytes / max(offered, 1)
        count = max(min(offered, self._wanted - self.size, room_for(each, self._bytes)), 0)
        self.size += count
        self._bytes += int(each * count)
        if count < offered:
            self.close()
        return count
