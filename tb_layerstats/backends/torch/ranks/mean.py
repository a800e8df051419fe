"""A loss that stays on its rank until a record needs the mean over all ranks."""

import numpy as np

from tb_layerstats.backends.torch.ranks.store import Ranks, Topic

_SECONDS = 5.0
"""How long the first rank waits for the others' losses."""


class OverRanks:
    """A weighted mean. Reading it on any rank but the first sends that rank's share.

    Unless all shares arrive it is empty, or, where it `stands_alone`, the first rank's own.
    """

    def __init__(
        self,
        ranks: Ranks,
        topic: Topic,
        value: object,
        weight: float = 1,
        stands_alone: bool = False,
    ) -> None:
        self._ranks, self._topic, self._stands_alone = ranks, topic, stands_alone
        self._value, self._weight = value, weight
        self._mean: np.ndarray | None = None

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        if self._mean is None:
            self._mean = np.asarray(self._value)
            own = float(self._mean), self._weight
            if self._ranks.rank:
                self._ranks.send(self._topic, own)
            elif others := self._ranks.receive(self._topic, _SECONDS):
                values, weights = zip(own, *others, strict=True)
                with np.errstate(all="ignore"):
                    self._mean = np.asarray(np.average(values, weights=weights))
            elif not self._stands_alone:
                self._mean = np.empty(0)
        return self._mean
