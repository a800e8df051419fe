"""Joins the ranks' steps on the first: the mean of their losses, the sum over their shards."""

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tb_layerstats.backends.torch.loop.steps import TorchSteps
from tb_layerstats.backends.torch.model.walk import TorchWeight, split_of
from tb_layerstats.backends.torch.ranks.store import Ranks, world_size
from tb_layerstats.core.tracing import FETCH_STEPS, Steps
from tb_layerstats.storage.trace import ABSENT

if TYPE_CHECKING:
    from tb_layerstats.backends.torch.network import TorchNetwork

_SECONDS = 5.0
"""How long the first rank waits at the end for another's last steps."""
_PATIENCE = 8 * FETCH_STEPS
"""After so many steps, what another rank has not sent is left out."""


class _Share(NamedTuple):
    """One rank's part of one step."""

    place: int
    """The steps before it."""
    loss: float | None
    squares: np.ndarray
    """Of the sharded parameters only."""


class RankSteps(TorchSteps):
    def __init__(self, network: "TorchNetwork") -> None:
        super().__init__()
        self.ranks: Ranks | None = None
        """None for a lone watcher, which sees its own loss and none of a sharded gradient."""
        self._network = network
        self._sharded: tuple[object, dict[int, TorchWeight]] = None, {}
        """With the `keys` for which they were found."""
        self._count = 0
        """The steps that have been sent, or on the first rank joined."""
        self._waiting: deque[Steps] = deque()
        self._shares: list[deque[_Share]] = [deque() for _ in range(1, world_size())]

    def fetch(self, wait: bool, is_last: bool) -> list[Steps]:
        own = super().fetch(wait, is_last)
        if self._sharded[0] is not self.keys:
            self._sharded = self.keys, {w.key: w for w in self._network.weights() if w.is_sharded}
        weights = self._sharded[1]
        sharded = [i for i, key in enumerate(self.keys) if key in weights]
        if self.ranks is None:
            for steps in own if sharded else ():
                steps.squares[:] = ABSENT
            return own
        if self.ranks.rank:
            for steps in own:
                self.ranks.post("trace", self._shares_of(steps, sharded, self._count))
                self._count += len(steps.losses)
            return own
        self._waiting += own
        # Replicas hold the same shards, so each counts only in part.
        tensors = (weights[self.keys[i]].tensor for i in sharded)
        parts = np.array([t.device_mesh.size(split_of(t)[0]) for t in tensors])
        parts = parts / (len(self._shares) + 1)
        joined = []
        while self._waiting:
            stop = self._count + len(self._waiting[0].losses)
            is_overdue = is_last or sum(len(each.losses) for each in self._waiting) > _PATIENCE
            if not (self._receive(stop, _SECONDS if is_last else 0) or is_overdue):
                break
            joined.append(self._join(self._waiting.popleft(), sharded, parts))
            self._count = stop
        return joined

    def agree(self, step: int, has_leapt: bool) -> bool:
        """The first rank decides. No rank can reach the next round before it has said so."""
        if self.ranks is None:
            return has_leapt and not self._network.is_sharded()
        turn = step // FETCH_STEPS
        if has_leapt and not self.ranks.rank:
            self.ranks.announce(f"leap/{turn}")
        return self.ranks.was_announced(f"leap/{turn - 1}")

    def _shares_of(self, steps: Steps, sharded: list[int], first: int) -> list[_Share]:
        return [
            _Share(first + i, float(loss) if steps.has_loss[i] else None, steps.squares[i, sharded])
            for i, loss in enumerate(steps.losses)
        ]

    def _receive(self, stop: int, seconds: float) -> bool:
        assert self.ranks
        for rank, shares in enumerate(self._shares, 1):
            while not (shares and shares[-1].place >= stop - 1):
                if (sent := self.ranks.take_post("trace", rank, seconds)) is None:
                    break
                shares.extend(sent)
        return all(shares and shares[-1].place >= stop - 1 for shares in self._shares)

    def _join(self, steps: Steps, sharded: list[int], parts: np.ndarray) -> Steps:
        for i, own in enumerate(self._shares_of(steps, sharded, self._count)):
            everyone = [own]
            for shares in self._shares:
                while shares and shares[0].place <= own.place:
                    everyone += [share] if (share := shares.popleft()).place == own.place else []
            is_whole = len(everyone) > len(self._shares)
            losses = [share.loss for share in everyone if share.loss is not None]
            steps.has_loss[i] = is_whole and len(losses) == len(everyone)
            steps.losses[i] = sum(losses) / len(everyone)
            if sharded:
                squares = np.array([share.squares for share in everyone])
                had = squares != ABSENT
                steps.squares[i, sharded] = np.where(had[0], squares.sum(axis=0) * parts, ABSENT)
                if not (is_whole and (had == had[0]).all()):
                    steps.squares[i] = ABSENT
        return steps
