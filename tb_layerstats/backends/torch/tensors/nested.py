"""Reaches the tensors in what modules take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def leaves(value: object) -> Iterator[object]:
    """Everything in tuples, lists, dicts and dataclasses. A packed sequence is one leaf."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
        for item in value:
            yield from leaves(item)
    elif value is not None:
        yield value


def tensors(value: object) -> list[torch.Tensor]:
    """A packed sequence gives its values."""
    if isinstance(value, torch.Tensor):
        return [value]
    found = (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves(value))
    return [leaf for leaf in found if isinstance(leaf, torch.Tensor)]


def float_outputs(result: object) -> list[tuple[str, torch.Tensor]]:
    """Each dense floating-point tensor in a module's result, under its name."""
    return [
        (f"output_{index}" if index else "output", tensor)
        for index, tensor in enumerate(tensors(result))
        if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested
    ]


def mapped(function: Callable[[Any], object], value: Any) -> Any:
    """The same structure, with `function` applied to whatever is no container."""
    if isinstance(value, Mapping):
        items = {key: mapped(function, item) for key, item in value.items()}
        return items if type(value) is dict else _refilled(value, items)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        parts = [mapped(function, item) for item in value]
        kind: Any = type(value)
        return kind(*parts) if hasattr(value, "_fields") else kind(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, mapped(function, getattr(value, field.name)))
        return twin
    return function(value)


def _refilled(original: Mapping, items: dict) -> object:
    """Keeps the class, since a model may read the entries as attributes."""
    twin = copy.copy(original)
    if not hasattr(twin, "__setitem__"):
        return items
    for key, item in items.items():
        twin[key] = item
    return twin
