"""Joins calls of a model into fewer, since each costs some time for every module."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import torch

from tb_layerstats.backends.torch.probe.examples import Call, batch_axis
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.transfer import numbers

_Run = Callable[[Call], list[torch.Tensor]]


def joined(calls: Iterable[Call], most: int, axis: int) -> Iterator[Call]:
    """The same examples in the same order. Neighbours that are alike become one, up to `most`."""
    return (_join(group, axis) for group in _groups(calls, most, axis))


def can_join(calls: Iterable[Call], most: int, axis: int, run: _Run, first_example: _Run) -> bool:
    """Calls cannot be joined if an example's outputs depend on the others in its batch.

    `run` gives a call's results. Those may hide it, as when the last layer starts at zero, so
    `first_example` gives all outputs of one example.
    """
    has_joined = False
    for group in _groups(calls, most, axis):
        if len(group) == 1:
            continue
        first, whole = group[0], _join(group, axis)
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        if not has_joined:
            pairs += zip(first_example(first), first_example(whole), strict=True)
        for together, *parts in zip(run(whole), *map(run, group), strict=True):
            if (own := batch_axis(parts[0].shape, first.size(axis), axis)) is not None:
                pairs.append((torch.cat(parts, own), together))
        if not _differ_by_rounding(pairs, bool(first.autocast)):
            return False
        has_joined = True
    return has_joined


def _differ_by_rounding(pairs: list[tuple[torch.Tensor, torch.Tensor]], is_narrow: bool) -> bool:
    if any(one.shape != other.shape for one, other in pairs):
        return False
    tolerance = 0.03 if is_narrow or any(one.itemsize < 4 for one, _ in pairs) else 1e-3
    floats = ((one.float(), other.float()) for one, other in pairs)
    excesses = [(one - other).norm() - tolerance * one.norm() for one, other in floats]
    return all(excess <= 0 for excess in numbers(excesses))


def _groups(calls: Iterable[Call], most: int, axis: int) -> Iterator[list[Call]]:
    group: list[Call] = []
    for call in calls:
        has_room = (len(group) + 1) * call.size(axis) <= most
        if group and not (has_room and _are_alike(group[0], call, axis)):
            yield group
            group = []
        group.append(call)
    if group:
        yield group


def _tensors(call: Call) -> list[torch.Tensor]:
    return [*nested.tensors(call.inputs), *(target.values for target in call.targets)]


def _outline(call: Call) -> object:
    """Describes everything about a call except the values of its tensors."""

    def outlined(leaf: object) -> object:
        return (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf

    # Keywords in another order would compare as equal, but give their tensors in another order.
    inputs = repr(nested.mapped(outlined, call.inputs))
    targets = [(outlined(target.values), *target[1:]) for target in call.targets]
    return inputs, targets, call.devices, call.autocast


def _are_alike(one: Call, other: Call, axis: int) -> bool:
    """In a call of one example, an axis of length 1 need not be that of the examples."""
    size = one.size(axis)
    if size < 2 or _outline(one) != _outline(other):
        return False
    return all(
        mine.layout == torch.strided
        and (batch_axis(mine.shape, size, axis) is not None or torch.equal(mine, theirs))
        for mine, theirs in zip(_tensors(one), _tensors(other), strict=True)
    )


def _join(calls: list[Call], axis: int) -> Call:
    first, size = calls[0], calls[0].size(axis)
    if len(calls) == 1:
        return first
    columns = zip(*map(_tensors, calls), strict=True)

    def join(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        own, parts = batch_axis(leaf.shape, size, axis), next(columns)
        return leaf if own is None else torch.cat(parts, own)

    inputs = nested.mapped(join, first.inputs)
    targets = [target._replace(values=join(target.values)) for target in first.targets]
    return dataclasses.replace(first, inputs=inputs, targets=targets)
