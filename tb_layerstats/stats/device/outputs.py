"""The kernel for a layer's output on some examples."""

import math

from tb_layerstats.stats import Array, sketch
from tb_layerstats.stats.device import kernels
from tb_layerstats.stats.device.kernels import Range, Sums
from tb_layerstats.stats.device.ops import Ops
from tb_layerstats.stats.spread import WIDEST


def output(
    ops: Ops,
    powers: Array,
    batch: Array,
    signs: Array | None,
    count: Array | None,
    mean: Array | None,
    *,
    axis: int,
    ends: tuple[float, float] | None,
    is_careful: bool,
) -> tuple[Sums, Array | None]:
    """Returns the sums, and the `mean` for the next examples of the same group.

    Args:
        ops: The framework's operations.
        powers: See `kernels.inverse_power`.
        batch: The output, with at least two axes.
        signs: The signs of the sketch. Without them, the examples are not compared.
        count: The number of examples in the group so far, these included. See `Spread`.
        mean: The mean of the group's earlier examples, if it has any.
        axis: The axis of the units.
        ends: A value is saturated if it does not lie between these two.
        is_careful: Whether to allow for values that are huge, tiny or not finite, which takes
            twice as long.
    """
    xp, batch = ops.xp, kernels.as_float(ops, batch)
    values = xp.reshape(batch, (1, -1))
    finite = kernels.is_finite(ops, values) if is_careful else None
    low, high = kernels.extremes(ops, values, finite)
    factor = kernels.inverse_power(ops, xp.maximum(-low, high), powers) if is_careful else None
    span = Range(low, high, factor)
    sums = kernels.power_sums(ops, values, finite, span, 4)
    sums |= kernels.grid_counts(ops, values, finite, span, powers)
    others = tuple(each for each in range(len(batch.shape)) if each != axis)
    sums["alive"] = xp.any(batch != 0, axis=others)
    if ends:
        beyond = xp.logical_or(values <= ends[0], values >= ends[1])
        sums["saturated"] = xp.sum(beyond if finite is None else xp.logical_and(beyond, finite))
    if signs is None:
        return sums, None
    rows = xp.reshape(batch, (batch.shape[0], math.prod(batch.shape[1:])))
    signed = rows * ops.cast(signs[: rows.shape[1]], 8 * ops.itemsize(rows))
    sums["sketch"] = _folded(ops, signed, sketch.COLUMNS)
    rows = _folded(ops, signed, WIDEST) if rows.shape[1] > WIDEST else rows
    mean = rows[0] if mean is None else mean
    gaps = rows - mean
    total = xp.sum(gaps, axis=0)
    for name, each in (("gaps", gaps), ("total", total)):
        each = each if factor is None else each * factor[0]
        sums[name] = xp.sum(each * each)
    return sums, mean + total / ops.cast(count, 8 * ops.itemsize(rows))


def _folded(ops: Ops, signed: Array, columns: int) -> Array:
    """As `sketch.fold`, for rows that are already multiplied by their signs."""
    xp, (count, width) = ops.xp, signed.shape
    rest = width % columns
    if rest == width:
        return signed
    folded = xp.sum(xp.reshape(signed[:, : width - rest], (count, -1, columns)), axis=1)
    return xp.concatenate([folded[:, :rest] + signed[:, width - rest :], folded[:, rest:]], axis=1)
