"""The first runs of a shadow, which show its outputs, their sizes and their axes of examples."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from tb_layerstats.backends.torch.probe.axes import Axes, find_axes
from tb_layerstats.backends.torch.probe.calls import Arrange, ForwardPass, Place
from tb_layerstats.backends.torch.probe.examples import Call
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.core.calls import Output
from tb_layerstats.core.model import Key

Run = Callable[[Call, Arrange, Callable[[Output, torch.Tensor], None]], tuple[ForwardPass, object]]
"""Runs a call on a new shadow, and hands over each output. Returns the pass and the result."""


class Trial(NamedTuple):
    call: Call
    axes: Axes
    outputs: list[Output]
    widths: list[int]
    """The values of one example in each distinct output."""
    largest: int
    """The bytes of one example in the largest output."""
    results: list[tuple[torch.Tensor, Output | None]]
    """The tensors of the model's result, without their values."""


def try_out(call: Call, run: Run, is_time_first: bool) -> Trial:
    """One run is enough, unless the shapes leave open where the examples are."""
    trials: list[Trial] = []
    lengths: dict[Place, int] = {}

    def look(changed: Call, note: Arrange) -> ForwardPass:
        if trials:
            return run(changed, note, lambda *_: None)[0]

        def arrange(place: Place, tensor: torch.Tensor) -> torch.Tensor:
            lengths[place] = len(tensor)
            return Axes().arranged(place, note(place, tensor), call.size())

        forward, trial = _described(call, run, Axes(), arrange)
        trials.append(trial)
        return forward

    axes = find_axes(call, look, is_time_first)
    are_first = all(not at and lengths[p] == call.size() for p, at in axes.of_outputs.items())
    if trials and are_first and not axes.of_inputs:
        return trials[0]._replace(axes=axes)
    arrange = functools.partial(axes.arranged, size=call.size(axes.of_inputs))
    return _described(call, run, axes, arrange)[1]


def _described(call: Call, run: Run, axes: Axes, arrange: Arrange) -> tuple[ForwardPass, Trial]:
    sizes: dict[Key, tuple[int, int]] = {}
    size = call.size(axes.of_inputs)

    def note(output: Output, tensor: torch.Tensor) -> None:
        sizes[output.key] = tensor.numel() // size, tensor.itemsize

    forward, result = run(call, arrange, note)
    outputs = forward.log.outputs
    widths = [sizes[each.key][0] for each in outputs if each.same_as == each.key]
    largest = max([1, *(width * itemsize for width, itemsize in sizes.values())])
    found = ((tensor, forward.output_of(tensor)) for tensor in nested.tensors(result))
    results = [(torch.empty(t.shape if o else 0, device="meta"), o) for t, o in found]
    return forward, Trial(call, axes, outputs, widths, largest, results)
