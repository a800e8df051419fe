"""The probe's examples, copied to the host and fixed."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np

from tb_layerstats.backends.keras.model import arrays
from tb_layerstats.backends.keras.model.arrays import leaves, map_leaves
from tb_layerstats.backends.keras.model.variables import local_parts
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.tf_interop import is_tensorflows, tensorflow
from tb_layerstats.backends.randomness import kept_random_states
from tb_layerstats.core.examples import Examples, room_for
from tb_layerstats.memory import Memory
from tb_layerstats.task.data import DataSample


class Batch(NamedTuple):
    """Each part may be nested. Leaves are NumPy arrays, ragged or sparse tensors, or None."""

    x: Nest
    y: Nest = None
    sample_weight: Nest = None

    @property
    def size(self) -> int:
        """A batch of graphs has more nodes and edges than examples, so targets count first."""
        return next((int(a.shape[0]) for a in leaves((self.y, self.x)) if len(a.shape)), 1)

    @property
    def has_rows(self) -> bool:
        """Whether each array has one row for each example."""
        return all(len(leaf.shape) and leaf.shape[0] == self.size for leaf in leaves(self))

    def take(self, start: int, stop: int) -> "Batch":
        return map_leaves(lambda leaf: arrays.sliced(leaf, start, stop), self)


class TensorExamples(Examples):
    def __init__(self, wanted: int, memory: Memory | None = None) -> None:
        super().__init__(wanted, memory)
        self.batches: list[Batch] = []
        """The batches as they were given. The last one may hold more examples than were wanted."""
        self.in_tuple = False
        """Whether inputs without targets came as `(x,)`, which a `train_step` can tell from `x`."""
        self.is_given = False
        """Whether they came from `data=`, which may be sorted, and not from training."""
        self.default_sizes: dict[str, int] | None = {}
        """How many examples each model's probe runs, by the model's name. None means all."""

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> "TensorExamples":
        """Holds the batches as they are, with no copy."""
        examples = cls(0)
        examples.batches = list(batches)
        examples.size = sum(batch.size for batch in examples.batches)
        return examples

    @classmethod
    def read(
        cls, data: Nest, wanted: int, inputs: int = 1, memory: Memory | None = None
    ) -> "TensorExamples":
        """Takes examples from anything that `fit()` takes, for a model with that many `inputs`."""
        examples = cls(wanted, memory)
        examples.is_given = True
        if is_stream(data):
            with kept_random_states(), primitives().own_random_streams():
                # The bound is for a stream of empty batches.
                for batch in itertools.islice(_batches(data), wanted + 1000):
                    examples.add(batch)
                    if examples.is_full:
                        break
        else:
            examples.add(_sample(data, wanted, inputs, memory))
            examples.batch_size = 0
        if not examples.size:
            raise ValueError("data= holds no examples. Pass some, or leave data= out.")
        examples.close()
        return examples

    def __iter__(self) -> Iterator[Nest]:
        return map(self.packed, self.batches)

    @property
    def has_rows(self) -> bool:
        return all(batch.has_rows for batch in self.batches)

    def add(self, data: Nest) -> None:
        batch = as_batch(data)
        size_in_bytes = arrays.size_in_bytes(batch)
        if count := self.admit(batch.size, size_in_bytes):
            self.in_tuple = isinstance(data, tuple) and len(data) == 1
            # Some models take no part of a batch, so all of it is kept where there is room.
            if batch.has_rows and room_for(size_in_bytes / batch.size, self.memory) < batch.size:
                batch = batch.take(0, count)
            # It is copied, because a generator may fill the same buffer again.
            self.batches.append(
                map_leaves(lambda a: a.copy() if isinstance(a, np.ndarray) else a, batch)
            )

    def chunks(self, size: int) -> Iterator[Batch]:
        """The examples in order, at most `size` at a time. Like-shaped batches are joined."""
        if not self.has_rows:
            yield from self.batches
            return
        left = self.size
        for _, group in itertools.groupby(self.batches, _trailing_shapes):
            pieces: list[Batch] = []
            held = 0
            for batch in group:
                start = 0
                while start < batch.size and left:
                    pieces.append(batch.take(start, start + min(size - held, left)))
                    taken = pieces[-1].size
                    start, held, left = start + taken, held + taken, left - taken
                    if held == size:
                        yield map_leaves(arrays.joined, *pieces)
                        pieces, held = [], 0
            if pieces:
                yield map_leaves(arrays.joined, *pieces)

    def kinds(self) -> set[str]:
        """The shapes of one example that there are."""
        return {repr(_trailing_shapes(batch)) for batch in self.batches}

    def pick(self, count: int, among: int) -> list[int]:
        """Picks `count` indices: the first ones of training's, or some from all over `data=`."""
        if count >= among or not self.is_given:
            return list(range(min(count, among)))
        # One comes from each stretch. Even steps would miss classes that take turns.
        edges = np.arange(count + 1) * among // count
        offsets = np.diff(edges) * np.random.default_rng(0).random(count)
        return list(edges[:-1] + offsets.astype(np.intp))

    def subset(self, size: int) -> "TensorExamples":
        """Picks the same examples each time. Every array must have a row for each example."""
        rows = [(batch, row) for batch in self.batches for row in range(batch.size)]
        chosen = (rows[place] for place in self.pick(size, self.size))
        return self.of(self.of(batch.take(row, row + 1) for batch, row in chosen).chunks(size))

    def count_in(self, sample: DataSample) -> None:
        for batch in self.chunks(128):
            sample.add_inputs(numeric(batch.x))

    def resembles(self, data: Nest) -> bool:
        """Whether the inputs in a batch have the number, ranks and features of those held."""

        def outline(batch: Batch) -> list[tuple]:
            found = [(leaf, "float" in leaf.dtype.name) for leaf in leaves(batch.x)]
            return [(len(a.shape), tuple(a.shape)[1:][-1:] * real) for a, real in found]

        return not self.batches or outline(self.batches[0]) == outline(as_batch(data))

    def packed(self, batch: Batch) -> Nest:
        """The batch in the form in which `train_step` is given it."""
        if batch.y is None and batch.sample_weight is None:
            return (batch.x,) if self.in_tuple else batch.x
        return tuple(batch[: 2 if batch.sample_weight is None else 3])


def numeric(structure: Nest) -> list[np.ndarray]:
    found = (leaf for leaf in leaves(structure) if isinstance(leaf, np.ndarray))
    return [array for array in found if array.dtype.kind in "biuf"]


def is_stream(data: Nest) -> bool:
    """Whether `data` yields batches, as opposed to being arrays."""
    if _is_dataset(data) or isinstance(data, keras.utils.PyDataset | Iterator):
        return True
    is_arrays = hasattr(data, "shape") or isinstance(data, list | tuple | dict | str | bytes)
    return isinstance(data, Iterable) and not is_arrays


def batch_size_of(data: Nest) -> int:
    """Counts over all local replicas. A batch with no batch axis counts as 1."""
    has_targets = isinstance(data, tuple) and len(data) in (2, 3)
    first = next(iter(leaves((data[1], data) if has_targets else data)), None)
    parts = local_parts(first)
    return sum(int((*getattr(part, "shape", ()), 1)[0] or 0) for part in parts) or 1


def check_data(data: Nest) -> None:
    """Raises for what cannot be data, and reads no stream."""
    if data is not None and not is_stream(data):
        _sample(data, 1, 1, None)


def picklable(data: Nest, held: Mapping[str, Examples], wanted: int, name: str = "") -> Nest:
    """A dataset or a generator cannot be pickled, so its examples take its place."""
    if isinstance(data, dict):
        return {key: picklable(part, held, wanted, key) for key, part in data.items()}
    if (_is_dataset(data) or isinstance(data, Iterator)) and name in held:
        return held[name]
    return TensorExamples.read(data, wanted) if _is_dataset(data) else data


def as_batch(data: Nest) -> Batch:
    """A `train_step` of the user's may take more than three parts. They all count as inputs."""
    data = keras.tree.lists_to_tuples(data)
    parts = data if isinstance(data, tuple) and len(data) <= 3 else (data,)
    return Batch(*map_leaves(arrays.on_host, parts))


def _batches(data: Nest) -> Iterator[Nest]:
    if isinstance(data, keras.utils.PyDataset):
        data.on_epoch_begin()
        count = data.num_batches
        return (data[i] for i in (itertools.count() if count is None else range(count)))
    if _is_dataset(data):
        from tb_layerstats.backends.keras.tf_interop.private import clone_dataset

        # It may hold a resource that cannot be copied.
        with contextlib.suppress(tensorflow().errors.OpError):
            return iter(clone_dataset(data))
    return iter(data)


def _is_dataset(data: object) -> bool:
    return is_tensorflows(data, "data.Dataset")


def _sample(data: Nest, wanted: int, inputs: int, memory: Memory | None) -> Nest:
    """A fixed random subset of arrays, since their first rows may all be of one class."""
    parts, found = data, leaves(data)
    if not found or not all(len(getattr(leaf, "shape", ())) for leaf in found):
        raise TypeError(
            "data= must be arrays, as x or (x, y), a tf.data.Dataset, a PyDataset or a generator "
            f"of batches. Turn lists of numbers into NumPy arrays. Received: {data!r:.100}"
        )
    if isinstance(parts, list | tuple) and len(parts) == len(found) == inputs > 1:
        parts = (parts,)  # These are the model's inputs, and not inputs and targets.
    sizes = sorted({int(leaf.shape[0]) for leaf in found})
    if len(sizes) > 1:
        raise ValueError(f"The arrays in data= must be equally long. Received lengths {sizes}.")
    first = map_leaves(lambda leaf: arrays.rows_of(leaf, np.arange(sizes[0])[:1]), parts)
    count = min(sizes[0], wanted, room_for(arrays.size_in_bytes(first), memory))
    rows = np.sort(np.random.default_rng(0).choice(sizes[0], count, replace=False))
    return map_leaves(lambda leaf: arrays.rows_of(leaf, rows), parts)


def _trailing_shapes(batch: Batch) -> list[tuple]:
    return [tuple(leaf.shape[1:]) for leaf in leaves(batch)]
