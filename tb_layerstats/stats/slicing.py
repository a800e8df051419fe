"""Divides an array of any shape and layout into pieces of bounded size, without a copy."""

import math
from collections.abc import Iterator, Sequence

Index = tuple[slice, ...]


def slices(shape: Sequence[int], most: int, whole_axes: int = 0) -> Iterator[Index]:
    """Yields the indices of pieces of up to `most` values, in C order. The first is the largest.

    An index leaves out the last axes where it takes all of them. It always takes all of the last
    `whole_axes`, even if that is more than `most`.
    """
    if math.prod(shape) <= most or len(shape) <= whole_axes:
        yield ()
        return
    step = max(most // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        for rest in slices(shape[1:], most, whole_axes):
            yield slice(start, min(start + step, shape[0])), *rest


def power_of_two_within(size: float) -> int:
    """Sizes that follow the free memory are rounded down, so that they seldom change."""
    return 1 << max(int(size).bit_length() - 1, 0)
