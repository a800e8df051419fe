"""The probe's examples, as calls of the model that can be repeated."""

import copy
import dataclasses
import enum
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from tb_layerstats.backends.randomness import kept_random_states
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST, start_copy_to_host, wait_for
from tb_layerstats.core.examples import MAX_BYTES, Examples, room_for
from tb_layerstats.task.data import DataSample

BATCH_SIZE = 32
"""The batch size that is assumed where nothing tells the size of training's batches."""
_UNCHANGING = (numbers.Number, str, bytes, enum.Enum, slice, torch.dtype, torch.device, torch.Size)


class Target(NamedTuple):
    values: torch.Tensor
    place: int | None = None
    """The place of its scores among the result's tensors; None if only shapes can tell."""
    class_axis: int | None = None
    only_labels: bool = False
    """The loss did not get any of the model's results as they were."""


@dataclass
class Call:
    """The arguments of one call, on the host."""

    inputs: tuple[tuple, dict[str, object]]
    """The positional arguments and the keywords."""
    targets: list[Target] = field(default_factory=list)
    devices: list[torch.device] | None = None
    """Where training had each tensor. It is None for `data=`."""
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    """The type that autocast was set to, for each type of device on which it was on."""

    @classmethod
    def copied(cls, args: tuple, kwargs: Mapping[str, object]) -> "Call":
        """Raises for an argument that could change before it is used again."""
        devices: list[torch.device] = []

        def copied(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                devices.append(leaf.device)
                return start_copy_to_host(leaf)
            if leaf is None or isinstance(leaf, _UNCHANGING):
                return leaf
            raise TypeError(f"the model takes a {type(leaf).__name__}, which cannot be copied")

        inputs = nested.mapped(copied, (args, dict(kwargs)))
        return cls(inputs, _labels_in(inputs), devices, autocast_state(devices))

    @property
    def nbytes(self) -> int:
        tensors = nested.tensors(self.inputs)
        return sum(t.nbytes for t in tensors if t.layout == torch.strided)

    def size(self, axis: int = 0) -> int:
        """The number of examples, if the first tensor has them along that axis."""
        for leaf in nested.leaves(self.inputs):
            if isinstance(leaf, PackedSequence):
                return int(leaf.batch_sizes[0])
            if isinstance(leaf, torch.Tensor) and leaf.ndim > axis:
                return int(leaf.shape[axis])
        return 0

    def take(self, rows: Iterable[int], axis: int = 0) -> "Call":
        """A call of some of the examples. A tensor that has no axis of examples is kept whole."""
        size, index = self.size(axis), torch.tensor(list(rows), device=HOST)

        def taken(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            own = batch_axis(leaf.shape, size, axis)
            return leaf if own is None else leaf.index_select(own, index)

        targets = [target._replace(values=taken(target.values)) for target in self.targets]
        return dataclasses.replace(self, inputs=nested.mapped(taken, self.inputs), targets=targets)

    def arguments(self, device: torch.device) -> tuple[tuple, dict[str, object]]:
        """Fresh copies, since a model may write to its inputs. `device` is for `data=`."""
        devices = itertools.repeat(device) if self.devices is None else iter(self.devices)

        def placed(leaf: object) -> object:
            return leaf.to(next(devices), copy=True) if isinstance(leaf, torch.Tensor) else leaf

        return nested.mapped(placed, self.inputs)


def batch_axis(shape: tuple[int, ...], size: int, preferred: int) -> int | None:
    axes = [axis for axis, length in enumerate(shape) if length == size]
    return preferred if preferred in axes else next(iter(axes), None)


def autocast_state(devices: Iterable[torch.device]) -> dict[str, torch.dtype]:
    kinds = {"cpu", "cuda", *(device.type for device in devices)}
    return {
        kind: torch.get_autocast_dtype(kind)
        for kind in kinds
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    }


class CallExamples(Examples):
    """Calls are kept whole. Only running the model shows how they can be divided."""

    def __init__(self, wanted: int) -> None:
        super().__init__(wanted)
        self.wanted = wanted
        self.calls: list[Call] = []
        self.senders: set[torch.device] = set()
        """The devices from which copies may still be on their way."""

    @classmethod
    def read(cls, data: object, wanted: int) -> "CallExamples":
        """Takes them from `data=`, and leaves every random generator as it was."""
        examples = cls(wanted)
        if _is_batch(data):
            examples.add(sampled(_as_call(data), wanted))
            examples.batch_size = 0
        elif isinstance(data, Iterable | Dataset) and not isinstance(data, str | bytes):
            with kept_random_states():
                # The bound is for a stream of empty batches.
                for batch in itertools.islice(_batches(data, wanted), wanted + 1000):
                    examples.add(_as_call(batch))
                    if examples.is_full:
                        break
            examples.batch_size *= not isinstance(data, Dataset)
        else:
            raise _unusable(data)
        if not examples.size:
            raise ValueError("data= holds no examples. Pass some, or leave data= out.")
        examples.close()
        return examples

    def count_in(self, sample: DataSample) -> None:
        for call in self.calls:
            sample.add_inputs(nested.tensors(call.inputs)[:1])

    def add(self, call: Call) -> None:
        if count := self.admit(call.size(), call.nbytes):
            if call.nbytes > MAX_BYTES:
                self.wait()
                call = call.take(range(count))
            self.calls.append(call)

    def wait(self) -> None:
        """Call it before reading any of the calls' values."""
        wait_for(self.senders)
        self.senders.clear()


def _is_batch(data: object) -> bool:
    """A list of two tensors is (x, y), as a loader gives it. Longer lists hold batches."""
    if isinstance(data, list):
        arrays = all(hasattr(item, "shape") for item in data)
        return len(data) == 2 and arrays and data[0].shape[1:] != data[1].shape[1:]
    return isinstance(data, torch.Tensor | np.ndarray | tuple | Mapping)


def _as_call(batch: Any) -> Call:
    x, y = batch, None
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        if not 0 < len(batch) <= 2:
            raise _unusable(batch)
        x, y = (*batch, None)[:2]
    x, y = (nested.mapped(_on_host, part) for part in (x, y))
    spread = isinstance(x, list | tuple) and not isinstance(x, PackedSequence)
    inputs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x) if spread else (x,), {})
    if not any(tensor.ndim for tensor in nested.tensors(inputs)):
        raise _unusable(batch)
    parts = nested.tensors(y)
    targets = [Target(part, index if len(parts) > 1 else None) for index, part in enumerate(parts)]
    call = Call(inputs, targets or _labels_in(inputs))
    if any(call.size() not in part.shape for part in parts):
        sizes = [call.size(), *(len(part) if part.ndim else 1 for part in parts)]
        raise ValueError(f"x and y in data= must be equally long. Received lengths {sizes}.")
    return call


def _labels_in(inputs: tuple[tuple, dict[str, object]]) -> list[Target]:
    """Transformers' classifiers take their targets as a keyword. Language models shift theirs."""
    labels = inputs[1].get("labels")
    is_class = isinstance(labels, torch.Tensor) and labels.ndim == 1
    return [Target(labels)] if is_class else []


def _on_host(leaf: object) -> object:
    if isinstance(leaf, np.ndarray):
        return torch.tensor(leaf, dtype=torch.get_default_dtype() if leaf.dtype == float else None)
    return leaf.detach().to(HOST, copy=True) if isinstance(leaf, torch.Tensor) else leaf


def sampled(call: Call, wanted: int, axis: int = 0) -> Call:
    """A fixed random subset, since the first rows may all be of one class."""
    size = call.size(axis)
    count = min(size, wanted, room_for(call.nbytes / max(size, 1)))
    return call if count == size else call.take(sorted(_rows(size, count)), axis)


def _rows(size: int, count: int) -> list[int]:
    """Chooses rows in a random order, so that the first few of them are a fair sample too."""
    return list(np.random.default_rng(0).choice(size, min(count, size), replace=False).tolist())


def _batches(data: Any, wanted: int) -> Iterator[object]:
    if isinstance(data, DataLoader):
        return iter(_twin(data))
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if indexed and not isinstance(data, list | IterableDataset):
        return iter(DataLoader(Subset(data, _rows(len(data), wanted)), BATCH_SIZE))
    return iter(DataLoader(data, BATCH_SIZE) if isinstance(data, Dataset) else data)


def _twin(loader: DataLoader) -> DataLoader:
    """Copies a loader. Iterating the user's would move its sampler and start its workers."""
    dataset = loader.dataset
    order: dict[str, object] = {"batch_size": loader.batch_size}
    if not isinstance(dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        order = {name: copy.deepcopy(getattr(loader, name), {id(dataset): dataset})}
        order |= {"batch_size": None} if name == "sampler" else {}
    return DataLoader(
        dataset,
        num_workers=min(loader.num_workers, 1),
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **order,
    )


def _unusable(data: object) -> TypeError:
    return TypeError(
        "data= must be a tensor, (x, y), a dict of keyword inputs, a Dataset, or an iterable of "
        f"such batches. For several inputs, pass ((x1, x2), y). Received: {data!r:.100}"
    )
