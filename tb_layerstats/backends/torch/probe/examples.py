"""The probe's examples, as calls of the model that can be repeated."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from tb_layerstats.backends.randomness import kept_random_states
from tb_layerstats.backends.torch.model.conventions import is_sequence_first
from tb_layerstats.backends.torch.model.random_streams import own_random_streams
from tb_layerstats.backends.torch.probe.objects import HeldObject, Template, held, restored
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST, start_copy_to_host, wait_for
from tb_layerstats.core.examples import Examples, room_for
from tb_layerstats.memory import Memory
from tb_layerstats.task.alignment import Targets
from tb_layerstats.task.data import DataSample

BATCH_SIZE = 32
"""The batch size that is assumed where nothing tells the size of training's batches."""
OnCopy = Callable[[torch.Tensor, torch.Tensor], None]
"""Takes one of a call's tensors and the fresh copy that a shadow will get, which it may change."""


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
    home: torch.device | None = None
    """Where the model was then."""
    division: tuple[int, int] | None = None
    """Among how many devices `DataParallel` has divided it, and along which axis."""
    scored_by: Callable[[], list[Targets]] | None = None
    """Gives what training's loss held the outputs against, in their own layout."""

    @classmethod
    def of(cls, args: tuple, kwargs: Mapping[str, object]) -> "Call":
        """It holds training's own tensors. Raises `CannotProbe` for what cannot be copied."""
        return cls(nested.mapped(held, (args, dict(kwargs))))

    def copied(self) -> "Call":
        devices: list[torch.device] = []

        def copied(leaf: object) -> object:
            if isinstance(leaf, torch.Tensor):
                devices.append(leaf.device)
                return start_copy_to_host(leaf)
            return leaf

        inputs = nested.mapped(copied, self.inputs)
        return Call(inputs, _labels_in(inputs), devices, autocast_state(devices))

    @property
    def nbytes(self) -> int:
        tensors = (*nested.tensors(self.inputs), *(target.values for target in self.targets))
        return sum(t.nbytes for t in tensors if t.layout == torch.strided)

    def size(self, axis: int = 0) -> int:
        """The number of examples, if the first tensor has them along that axis."""
        for leaf in nested.leaves(self.inputs):
            if isinstance(leaf, PackedSequence):
                return int(leaf.batch_sizes[0])
            if isinstance(leaf, torch.Tensor) and leaf.ndim > axis:
                return int(leaf.shape[axis])
        return 0

    def take(self, rows: Iterable[int]) -> "Call":
        """Some of a set of examples. A batch must never be divided."""
        size, index = self.size(), torch.tensor(list(rows), device=HOST)

        def taken(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            own = batch_axis(leaf.shape, size, 0)
            return leaf if own is None else leaf.index_select(own, index.to(leaf.device))

        targets = [target._replace(values=taken(target.values)) for target in self.targets]
        return dataclasses.replace(self, inputs=nested.mapped(taken, self.inputs), targets=targets)

    def shares(self) -> list["Call"]:
        """The calls that the model itself has had. `DataParallel` gives each replica a share."""
        if self.division is None:
            return [self]
        devices, axis = self.division
        size = self.size(axis)

        def share(place: int) -> "Call":
            def of_input(leaf: object) -> object:
                return leaf.chunk(devices, axis)[place] if isinstance(leaf, torch.Tensor) else leaf

            def of_target(target: Target) -> Target:
                own = batch_axis(target.values.shape, size, axis) or 0
                return target._replace(values=target.values.chunk(devices, own)[place])

            fitting = all(size in target.values.shape for target in self.targets)
            targets = [*map(of_target, self.targets)] if fitting else []
            return Call(nested.mapped(of_input, self.inputs), targets, None, self.autocast)

        counts = (len(each.chunk(devices, axis)) for each in nested.tensors(self.inputs))
        return [*map(share, range(min(counts)))]

    def arguments(
        self,
        device: torch.device,
        casts: Mapping[torch.dtype | None, torch.dtype | None],
        on_copy: OnCopy | None = None,
    ) -> tuple[tuple, dict[str, object]]:
        """Fresh copies, since a model may write to its inputs. They follow it to its `device`, and
        through the `casts` that it has had since."""
        moved = (device if each == self.home else each for each in self.devices or ())
        devices = itertools.repeat(device) if self.devices is None else moved

        def placed(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            fresh = leaf.to(next(devices), casts.get(leaf.dtype), copy=True)
            if on_copy:
                on_copy(leaf, fresh)
            return fresh

        return nested.mapped(restored, nested.mapped(placed, self.inputs), HeldObject)


def batch_axis(shape: tuple[int, ...], size: int, preferred: int) -> int | None:
    axes = [axis for axis, length in enumerate(shape) if length == size]
    return preferred if preferred in axes else next(iter(axes), None)


def precision_of(module: nn.Module) -> torch.dtype | None:
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), None)


def autocast_state(devices: Iterable[torch.device]) -> dict[str, torch.dtype]:
    kinds = {"cpu", "cuda", *(device.type for device in devices)}
    return {
        kind: torch.get_autocast_dtype(kind)
        for kind in kinds
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    }


class CallExamples(Examples):
    """Batches are kept whole. Only a set of examples from `data=` is ever divided."""

    def __init__(self, wanted: int, memory: Memory | None) -> None:
        super().__init__(wanted, memory)
        self.wanted = wanted
        self.calls: list[Call] = []
        self.is_set = False
        """Its one call holds examples along the first axis, which do not refer to each other."""
        self.senders: set[torch.device] = set()
        """The devices from which copies may still be on their way."""
        self.precisions: dict[str, torch.dtype | None] = {}
        """The type that each model's weights had when it first got these examples."""
        self.trials: dict[tuple, Any] = {}
        """What a first probe has found out, for a later one of the same layers."""

    @classmethod
    def read(
        cls, data: object, wanted: int, memory: Memory | None, modules: list[nn.Module]
    ) -> "CallExamples":
        """Takes them from `data=`, and leaves every random generator as it was."""
        examples = cls(wanted, memory)
        if _is_batch(data):
            call = _as_call(data)
            examples.is_set = _is_set(call, modules)
            examples.add(_on_host(sampled(call, wanted, memory) if examples.is_set else call))
            examples.batch_size = 0
        elif isinstance(data, Iterable | Dataset) and not isinstance(data, str | bytes):
            with kept_random_states(fork_torch=False), own_random_streams():
                # The bound is for a stream of empty batches.
                for batch in itertools.islice(_batches(data, wanted), wanted + 1000):
                    examples.add(_on_host(_as_call(batch)))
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
        if (not self.calls or self.has_room_for(call.nbytes)) and self.admit(
            call.size(), call.nbytes
        ):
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


def _is_set(call: Call, modules: list[nn.Module]) -> bool:
    """A graph is no set, and nor is anything else whose tensors may refer to its rows."""
    size, leaves = call.size(), list(nested.leaves(call.inputs))
    tensors = [tensor for tensor in nested.tensors(call.inputs) if tensor.ndim]
    if any(isinstance(leaf, PackedSequence | Template) for leaf in leaves):
        return False
    is_sequence = tensors[0].ndim > 1 + tensors[0].is_floating_point()
    if is_sequence and any(map(is_sequence_first, modules)):
        return False
    if any(each.layout != torch.strided or len(each) != size for each in tensors):
        return False
    held = (v for m in modules for v in (*m.buffers(recurse=False), *vars(m).values()))
    others = [*tensors[1:], *(each for each in held if isinstance(each, torch.Tensor))]
    has_features = tensors[0].is_floating_point()
    return not (has_features and any(_may_refer_to_rows(each, size) for each in others))


def _may_refer_to_rows(tensor: torch.Tensor, rows: int) -> bool:
    """Whether it looks like an adjacency matrix, or like indices of the rows."""
    if tensor.shape[-2:] == (rows, rows):
        return True
    is_integer = tensor.dtype in (torch.int32, torch.int64) and tensor.layout == torch.strided
    return is_integer and tensor.numel() > 1 and bool(rows // 2 <= tensor.max() < rows)


def _as_call(batch: Any) -> Call:
    """It may share the batch's memory."""
    x, y = batch, None
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        if not 0 < len(batch) <= 2:
            raise _unusable(batch)
        x, y = (*batch, None)[:2]
    x, y = (nested.mapped(_as_tensor, nested.mapped(_held, part)) for part in (x, y))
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


def _held(leaf: object) -> object:
    return leaf if isinstance(leaf, np.ndarray) else held(leaf)


def _as_tensor(leaf: object) -> object:
    if not isinstance(leaf, np.ndarray):
        return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf
    convert = torch.as_tensor if leaf.flags.writeable else torch.tensor
    return convert(leaf, dtype=torch.get_default_dtype() if leaf.dtype == float else None)


def _on_host(call: Call) -> Call:
    def copied(leaf: object) -> object:
        return leaf.to(HOST, copy=True) if isinstance(leaf, torch.Tensor) else leaf

    targets = [target._replace(values=copied(target.values)) for target in call.targets]
    return Call(nested.mapped(copied, call.inputs), targets)


def sampled(call: Call, wanted: int, memory: Memory | None) -> Call:
    """A fixed random subset, since the first rows may all be of one class."""
    size = call.size()
    count = min(size, wanted, room_for(call.nbytes / max(size, 1), memory))
    return call if count == size else call.take(sorted(_rows(size, count)))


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
