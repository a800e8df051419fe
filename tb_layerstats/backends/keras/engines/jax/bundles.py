"""Stacks the gradients of small variables of one shape, so that a few kernels serve them all.

XLA takes milliseconds to compile a kernel, and each result of a step costs its call microseconds.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tb_layerstats.backends.window import Arrays, Update

MOST_VALUES = 1 << 12
FEWEST = 4
K = TypeVar("K")


def squared_norms(gradients: list[jax.Array]) -> jax.Array:
    """‖g‖² of each."""
    groups = _groups(dict(enumerate(gradients)))
    alone = sorted(group[0] for group in groups if len(group) == 1)
    stacks = [group for group in groups if len(group) > 1]
    parts = [jnp.stack([(gradients[at] * gradients[at]).sum() for at in alone])] if alone else []
    for group in stacks:
        stack = jnp.stack([gradients[at] for at in group])
        parts.append((stack * stack).reshape(len(group), -1).sum(1))
    order = [*alone, *(at for group in stacks for at in group)]
    return jnp.concatenate(parts)[np.argsort(order)] if stacks else parts[0]


def bundled(updates: list[Update]) -> list[Update]:
    """A variable that several of a step's updates share stays alone, so no stacks overlap."""
    uses = Counter(keys for update in updates for keys in update.gradients)
    found = []
    for update in updates:
        groups = _groups({keys: each for keys, each in update.gradients.items() if uses[keys] == 1})
        groups += [[keys] for keys in update.gradients if uses[keys] > 1]
        gradients, before = _stacked(update.gradients, groups), _stacked(update.before, groups)
        found.append(dataclasses.replace(update, gradients=gradients, before=before))
    return found


def unstacked(stack: jax.Array) -> list[jax.Array]:
    if any(device.platform != "cpu" for device in stack.devices()):
        return list(stack)
    array = np.asarray(stack)  # This copies nothing, and its rows need no kernel.
    return [array[row, ...] for row in range(len(array))]


def _groups(arrays: Mapping[K, jax.Array]) -> list[list[K]]:
    # A stack could change how the compiler spreads training over several devices.
    most = 0 if keras.distribution.distribution() else MOST_VALUES
    kinds: dict[object, list[K]] = {}
    for place, (key, array) in enumerate(arrays.items()):
        kind = (array.dtype, array.shape) if 0 < array.size <= most else place
        kinds.setdefault(kind, []).append(key)
    stacks = [keys for keys in kinds.values() if len(keys) >= FEWEST]
    return stacks + [[key] for keys in kinds.values() if len(keys) < FEWEST for key in keys]


def _stacked(arrays: Arrays, groups: list[list[tuple[int, ...]]]) -> Arrays:
    found = {}
    for group in groups:
        members = [arrays[keys] for keys in group]
        found[tuple(key for [key] in group)] = jnp.stack(members) if group[1:] else members[0]
    return found
