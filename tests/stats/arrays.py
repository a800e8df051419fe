"""Seeded, awkward arrays for property tests."""

import itertools

import numpy as np

from tb_layerstats.stats import catalog
from tb_layerstats.stats.gradients import GradientSums, reduce_gradient


def awkward(seed, dimensions=None):
    """Varies in shape, dtype, scale, offset and ties; some span several blocks."""
    rng = np.random.default_rng(seed)
    dimensions = rng.integers(1, 4) if dimensions is None else dimensions
    most = (200_000 if seed % 5 == 0 else 3_000) ** (1 / dimensions)
    shape = tuple(rng.integers(1, int(most) + 1, dimensions))
    draw = [rng.standard_normal, rng.random, rng.standard_cauchy][seed % 3]
    values = draw(shape) + rng.choice([0, 0, 1, 1000])
    values = np.round(values, 1) if rng.random() < 0.3 else values
    values *= rng.random(shape) > rng.choice([0, 0, 0.7])
    array = (values * 10.0 ** rng.integers(-12, 12)).astype(rng.choice(["float32", "float64"]))
    return array.T if rng.random() < 0.3 else array


def spoiled(array, seed):
    """A copy with some NaN and Inf, and its finite values."""
    rng = np.random.default_rng(seed)
    bad = rng.random(array.shape) < 0.1
    bad.flat[0] = False
    copy = np.where(bad, rng.choice([np.nan, np.inf, -np.inf], array.shape), array)
    return copy.astype(array.dtype), np.float64(array[~bad])


def spread_in_groups(batches):
    """`activation_spread` by its definition, for batches of any shapes."""
    examples = [np.float64(example) for batch in batches for example in batch]
    groups = [np.stack(list(group)) for _, group in itertools.groupby(examples, np.shape)]
    groups = [group for group in groups if len(group) > 1]
    deviations = sum(((group - group.mean(axis=0)) ** 2).sum() for group in groups)
    return deviations / sum((group**2).sum() for group in groups)


def of_several_lengths(width, noise=1.0):
    """Batches with lone examples, a shape that returns, and groups that span several batches."""
    rng = np.random.default_rng(0)
    common = rng.normal(size=(9, width))
    sizes = [(1, 9), (4, 3), (3, 3), (1, 5), (1, 7), (1, 7), (2, 7), (5, 3), (1, 2)]
    noises = [noise * rng.normal(size=(*size, width)) for size in sizes]
    return [np.float32(common[: each.shape[1]] + each) for each in noises]


def update_ratio(before, after):
    return reduce_gradient(GradientSums(1, np.ones(1), 1, weight_before=before), after).update_ratio


def present(reduced, *on):
    """The catalog's statistics, without those that a record would leave out."""
    return {name: x for name, x in catalog.evaluate(reduced, *on).items() if np.isfinite(x)}
