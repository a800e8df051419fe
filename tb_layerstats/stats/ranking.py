"""The sorted scores of several classes side by side, exact or as a sample by rank."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Ranking:
    """Each row of `keys` is one class's, in rising order. The highest score has the lowest key.

    A row that is longer than its total ends in padding. A shorter one is a sample: the keys were
    cut into runs, and one drawn at random stands for each run. Only ranks are used, so scale,
    offset and ties do not matter. As the draws are unbiased, their errors do not pile up when
    samples are merged.
    """

    keys: np.ndarray
    totals: np.ndarray
    """A column with the number of examples in each row, or with one number for all rows."""
    are_positives: bool

    @classmethod
    def of_positives(cls, keys: np.ndarray, chosen: np.ndarray) -> "Ranking":
        totals = np.bincount(np.flatnonzero(chosen) // keys.shape[1], minlength=len(keys))[:, None]
        padded = np.full((len(keys), max(totals.max(), 1)), np.inf, keys.dtype)
        padded[np.arange(padded.shape[1]) < totals] = keys[chosen]
        padded.sort()
        return cls(padded, totals, True)

    @classmethod
    def of_negatives(cls, keys: np.ndarray, left_out: np.ndarray) -> "Ranking":
        """Overwrites `keys`. What is left out ranks last, so that all rows have the same runs."""
        np.copyto(keys, np.inf, where=left_out)
        keys.sort()
        return cls(keys, np.array([[keys.shape[1]]]), False)

    def ends(self, size: int = 0) -> np.ndarray:
        """How many examples the first 0, 1, 2, … keys stand for, if there are `size` of them.

        Runs are shortest among the highest scores, where one example moves precision most.
        """
        size = size or self.keys.shape[1]
        ends, extra = np.minimum(np.arange(size + 1), self.totals), (self.totals - size).clip(0)
        if extra.any():
            shares = np.arange(size + 1) / size
            # Every positive adds alike to the average. A negative counts in proportion to its rank.
            more = extra * shares**2 if self.are_positives else (extra + 1) ** shares - 1
            ends += np.rint(more).astype(np.int64)
        return ends

    def counts(self) -> np.ndarray:
        """How many examples each key stands for."""
        return np.broadcast_to(np.diff(self.ends()), self.keys.shape)

    def up_to(self, thresholds: np.ndarray) -> np.ndarray:
        """Counts, for each threshold in a row, that class's examples whose key is no higher."""
        return take_rows(self.ends(), search_rows(self.keys, thresholds, "right"))

    def rows(self, chosen: np.ndarray) -> "Ranking":
        totals = self.totals[chosen] if self.are_positives else self.totals
        return Ranking(self.keys[chosen], totals, self.are_positives)

    def sampled(self, size: int, random: np.random.Generator) -> "Ranking":
        """Shortens the rows of an exact ranking to at most `size`."""
        if self.keys.shape[1] <= size:
            return self
        keys = take_rows(self.keys, self._one_rank_in_each_run(size, random).clip(0))
        return Ranking(keys, self.totals, self.are_positives)

    def merged(self, other: "Ranking", size: int, random: np.random.Generator) -> "Ranking":
        keys = np.hstack([self.keys, other.keys])
        both = Ranking(keys, self.totals + other.totals, self.are_positives)
        order = np.argsort(keys, kind="stable")  # This kind merges two sorted runs in one pass.
        ends = take_rows(np.hstack([np.diff(self.ends()), np.diff(other.ends())]), order).cumsum(1)
        ranks = both._one_rank_in_each_run(min(size, max(both.totals.max(), 1)), random)
        drawn = take_rows(keys, take_rows(order, search_rows(ends, ranks, "right")))
        return Ranking(drawn, both.totals, self.are_positives)

    def _one_rank_in_each_run(self, size: int, random: np.random.Generator) -> np.ndarray:
        """A row's runs share one random offset, or some keys would be drawn twice and seem tied."""
        ends, offsets = self.ends(size), random.random((len(self.keys), 1))
        return ends[:, 1:] - 1 - (offsets * np.diff(ends)).astype(np.int64)


def take_rows(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """A quicker `take_along_axis`. A single row serves for all."""
    return rows.ravel().take(places + np.arange(0, rows.size, rows.shape[1])[:, None])


def search_rows(rows: np.ndarray, values: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
    """`searchsorted` for each row. NumPy has no such function, and a row takes a microsecond."""
    return np.array(list(map(np.ndarray.searchsorted, rows, values, [side] * len(rows))))
