"""Differences that a seed cannot cause: in the model, the optimizer, the batch or the rate."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tb_layerstats.comparison.pair import Clue, Difference, Pair, Rank, Value
from tb_layerstats.comparison.summary import settings_of
from tb_layerstats.storage.history import History

_RATE_TOLERANCE = 0.02


def clues(pair: Pair) -> Iterator[Clue]:
    found = [*_model(pair), *_freezing(pair), *_settings(pair), *_rates(pair)]
    return (Clue(difference, Rank.SET_UP, difference.step) for difference in found)


def _model(pair: Pair) -> Iterator[Difference]:
    step = int(pair.steps[0])
    layers = {layer.name: layer for layer in pair.base.layers}
    sizes, other_sizes = _sizes(pair.base), _sizes(pair.other)
    for layer in pair.other.layers:
        twin = layers.pop(pair.base_name.get(layer.name, ""), None)
        kind = twin.kind if twin else None
        compared: list[tuple[str, Value, Value]] = [("class", kind, layer.kind)]
        if twin:
            compared.append(("activation", twin.activation or None, layer.activation or None))
            compared.append(("parameters", sizes[twin.name], other_sizes[layer.name]))
        for name, base, other in [each for each in compared if each[1] != each[2]][:1]:
            yield Difference(layer.name, "", name, step, base, other)
    for layer in layers.values():
        yield Difference(layer.name, "", "class", step, layer.kind, None)


def _sizes(history: History) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tensor in history.tensors:
        if tensor.role == "weight":
            sizes[tensor.layer] += math.prod(tensor.shape)
    return sizes


def _freezing(pair: Pair) -> Iterator[Difference]:
    seen, known = set(), set()
    for step, i, j in zip(pair.steps.tolist(), pair.nearest, pair.columns, strict=True):
        base, other = pair.base.records[i].layout, pair.other.records[j].layout
        if (base, other) in seen or pair.base.steps[i] != step:
            continue
        seen.add((base, other))
        was = {tensor.key: tensor.trainable for tensor in base.tensors}
        for tensor in other.tensors:
            before = was.get((pair.base_name.get(tensor.layer, ""), tensor.name), tensor.trainable)
            if before != tensor.trainable and tensor.layer not in known:
                known.add(tensor.layer)
                yield Difference(*tensor.key, "trainable", step, before, tensor.trainable)


def _settings(pair: Pair) -> Iterator[Difference]:
    base, other = settings_of(pair.base), settings_of(pair.other)
    for name in ("optimizer", "batch_size"):
        if name in base and name in other and base[name] != other[name]:
            yield Difference("", "", name, int(pair.steps[0]) + 1, base[name], other[name])


def _rates(pair: Pair) -> Iterator[Difference]:
    """The trace has the exact step. Only measurements know the rates of single variables."""
    steps, base, other = pair.traced("learning_rate")
    if (at := _parting(base, other)) is not None:
        rates = (float(str(values[at])) for values in (base, other))  # Not 0.00100000005.
        yield Difference("", "", "learning_rate", int(steps[at]), *rates)
        return
    is_shared = pair.base.steps[pair.nearest] == pair.steps
    base, other = (np.where(is_shared, table, np.nan) for table in pair.matched("learning_rate"))
    whole = [row for row, tensor in enumerate(pair.tensors) if tensor.role == "run"][:1]
    if whole:
        base, other = (np.where(np.isnan(table), table[whole], table) for table in (base, other))
    for row in whole + [row for row, tensor in enumerate(pair.tensors) if tensor.trainable]:
        if (at := _parting(base[row], other[row])) is not None:
            yield pair.at(row, at, "learning_rate", base[row, at], other[row, at])
            if row in whole:
                return


def _parting(base: np.ndarray, other: np.ndarray) -> int | None:
    """The first index at which two series of rates differ, if they do."""
    apart = np.abs(base - other) > _RATE_TOLERANCE * np.fmax(base, other)
    if not apart.any():
        return None
    # A schedule that waits for a plateau drops to the same rates, at times that depend on the seed.
    known = (values[~np.isnan(values)] for values in (base, other))
    stairs = [values[np.r_[True, np.diff(values) != 0]] for values in known]
    count = min(map(len, stairs))
    is_stairs = all((values[1:] < 0.95 * values[:-1]).all() for values in stairs)
    if count > 1 and is_stairs and np.allclose(stairs[0][:count], stairs[1][:count], atol=0):
        return None
    return int(apart.argmax())
