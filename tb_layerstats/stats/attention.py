"""The statistics of an attention layer, from sums that a back end has made of its scores."""

import math

import numpy as np

MASKED = -5e3
"""A term below this, added to a score, is taken for a mask. Real masks are −10,000 or less."""


class ReducedAttention:
    def __init__(self) -> None:
        self._nats = self._queries = self._largest = 0.0

    def add(self, sums: np.ndarray) -> None:
        """Takes three numbers: Σ entropy in nats over the queries that see any key, the count of
        those queries, and the largest absolute score that is not masked."""
        nats, queries, largest = map(float, sums)
        self._nats += nats
        self._queries += queries
        self._largest = max(self._largest, largest)

    @property
    def entropy(self) -> float:
        return self._nats / (self._queries or math.nan) / math.log(2)

    @property
    def max_logit(self) -> float:
        # A maximum may pass over a NaN, but the entropy shows it.
        return math.nan if math.isnan(self.entropy) else self._largest
