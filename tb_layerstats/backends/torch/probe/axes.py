"""Finds the axis of examples in each output, from shapes and from a change of one example."""

import dataclasses
from collections.abc import Callable

import torch

from tb_layerstats.backends.torch.probe.calls import Arrange, ForwardPass, Place
from tb_layerstats.backends.torch.probe.examples import Call, batch_axis
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import as_float
from tb_layerstats.backends.torch.tensors.transfer import numbers

_Sums = dict[Place, dict[int, torch.Tensor]]
"""For each axis of an output that could be that of the examples, a sum for each of its entries."""


@dataclasses.dataclass
class Axes:
    of_inputs: int = 0
    of_outputs: dict[Place, int] = dataclasses.field(default_factory=dict)
    """Only for the outputs whose shapes leave it open."""

    def arranged(self, place: Place, tensor: torch.Tensor, size: int) -> torch.Tensor:
        """The tensor with its `size` examples on the first axis, if they are on any."""
        axis = batch_axis(tensor.shape, size, self.of_outputs.get(place, 0))
        # Where the first axis holds examples and positions, another may have that length by chance.
        is_flat = tensor.ndim == 2 and size > 1 and len(tensor) % size == 0
        if is_flat and place not in self.of_outputs:
            return tensor
        if axis is not None:
            return tensor.movedim(axis, 0)
        is_first = tensor.ndim > 1 and (len(tensor) == 1 or len(tensor) % max(size, 1) == 0)
        return tensor if is_first else tensor[None]


def find_axes(call: Call, run: Callable[[Call, Arrange], ForwardPass], is_time_first: bool) -> Axes:
    """`run` runs a call on a new shadow. All calls have the shapes of this one."""
    first = next((each for each in nested.leaves(call.inputs) if getattr(each, "ndim", 0)), None)
    if not isinstance(first, torch.Tensor) or first.layout != torch.strided:
        return Axes()
    lengths = first.shape[: 1 + is_time_first]

    def sums_of(call: Call) -> tuple[_Sums, list[int]]:
        found: _Sums = {}

        def note(place: Place, tensor: torch.Tensor) -> torch.Tensor:
            axes = [axis for axis, length in enumerate(tensor.shape) if length in lengths]
            if axes and (axes != [0] or is_time_first):
                found[place] = {axis: _sums_along(tensor, axis) for axis in axes}
            return tensor

        return found, run(call, note).sequence_batches

    before, batches = sums_of(call)
    inputs = [axis for axis, length in enumerate(lengths) if length in batches[:1]] or [0]
    tried = []
    for axis in inputs:
        if not before or lengths[axis] < 2:
            return Axes(axis, dict.fromkeys(before, axis))
        after, _ = sums_of(_with_first_as_last(call, first, axis))
        tried.append(_follow(before, after, axis, lengths[axis]))
    # A change at the first position in time reaches the later ones. Other examples stay the same.
    return min(tried, key=lambda each: each[0])[1]


def _sums_along(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    others = [other for other in range(tensor.ndim) if other != axis]
    return torch.linalg.vector_norm(tensor[..., None], 2, [*others, -1], dtype=as_float(tensor))


def _with_first_as_last(call: Call, tensor: torch.Tensor, axis: int) -> Call:
    """No value is made up: in this input, the first example becomes a copy of the last.

    Integers may be indices whose rows have ranges of their own, as offsets and the two ends of a
    graph's edges have. One beyond its range would end the process on a GPU, so it is not copied.
    """
    changed, first, last = tensor.clone(), tensor.select(axis, 0), tensor.select(axis, -1)
    if tensor.dtype in (torch.int32, torch.int64) and first.numel():
        last = last.where((first.min() <= last) & (last <= first.max()), first)
    changed.select(axis, 0).copy_(last)
    inputs = nested.mapped(lambda leaf: changed if leaf is tensor else leaf, call.inputs)
    return dataclasses.replace(call, inputs=inputs)


def _follow(before: _Sums, after: _Sums, axis: int, size: int) -> tuple[int, Axes]:
    """Returns in how many outputs the change has spread, and the axes of the others."""
    moved = {
        (place, own): sums != after[place][own]
        for place, by_axis in before.items()
        for own, sums in by_axis.items()
        if len(sums) == size and len(after.get(place, {}).get(own, ())) == size
    }
    weighted = numbers([each[0] + 2.0 * each[1:].any() for each in moved.values()])
    changes = dict(zip(moved, weighted, strict=True))
    confined = {place: own for (place, own), kind in reversed(changes.items()) if kind == 1}
    spread = {place for (place, _), kind in changes.items() if kind > 1} - confined.keys()
    unknown = dict.fromkeys(before, axis) if axis else {}
    return len(spread), Axes(axis, unknown | confined)
