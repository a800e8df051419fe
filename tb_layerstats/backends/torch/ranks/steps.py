"""Joins the ranks' steps on the first: the mean of their losses, the sum over their shards."""

from collections import deque
from typing import NamedTuple

import numpy as np

from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import split_of
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.core.tap import Steps, StepSource
from tb_layerstats.core.tracing import FETCH_STEPS
from tb_layerstats.storage.trace import ABSENT

_SECONDS = 5.0
"""How long the first rank waits at the end for another's last steps."""
_PATIENCE = 8 * FETCH_STEPS
"""After so many steps, what another rank has not sent is left out."""
_END = 2, 0
"""A place after every step's."""


class _Share(NamedTuple):
    """One rank's part of one step."""

    place: tuple[int, int]
    """See `Ranks.place`."""
    loss: float | None
    squares: np.ndarray
    """‖g‖² of this rank's shard of each sharded parameter, in the model's order."""


class RankSteps:
    """Implements `core.tap.StepSource` on top of this rank's `own` source.

    A rank that watches alone has its own loss, and no norm if the gradients are sharded.
    """

    def __init__(self, own: StepSource, tree: ModuleTree, ranks: Ranks) -> None:
        self._own, self._tree, self._ranks = own, tree, ranks
        # Replicas hold the same shards, so each counts only in part.
        self._portions = {
            weight.key: weight.tensor.device_mesh.size(split_of(weight.tensor)[0]) / world_size()
            for weight in tree.weights()
            if weight.is_sharded
        }
        self._places: deque[tuple[int, int]] = deque()
        """The places of the steps that have not been sent, or on the first rank joined."""
        self._waiting: deque[Steps] = deque()
        self._shares: list[deque[_Share]] = [deque() for _ in range(1, world_size())]

    def end_steps(self, count: int, loss: object) -> None:
        self._own.end_steps(count, loss)
        if self._ranks.all_are_watching:
            kind, last = self._ranks.place
            self._places += [(kind, last - earlier) for earlier in reversed(range(count))]

    def fetch(self, wait: bool, is_last: bool) -> list[Steps]:
        own = [self._sharded_first(steps) for steps in self._own.fetch(wait, is_last)]
        if not self._ranks.all_are_watching:
            for steps in own if self._portions else ():
                steps.squares[:] = ABSENT
            return own
        if self._ranks.rank:
            for steps in own:
                self._ranks.post("trace", self._shares_of(steps))
            if is_last:
                self._ranks.post("trace", [_Share(_END, None, np.empty(0))])
            return own
        self._waiting += own
        joined = []
        while self._waiting:
            last = self._places[len(self._waiting[0].losses) - 1]
            is_overdue = is_last or sum(len(each.losses) for each in self._waiting) > _PATIENCE
            if not (self._receive(last, _SECONDS if is_last else 0) or is_overdue):
                break
            joined.append(self._join(self._waiting.popleft()))
        return joined

    def agree(self, step: int, has_leapt: bool) -> bool:
        """The first rank decides. No rank can reach the next round before it has said so."""
        if not self._ranks.all_are_watching:
            return has_leapt and not self._tree.is_sharded()
        turn = step // FETCH_STEPS
        if has_leapt and not self._ranks.rank:
            self._ranks.announce(f"leap/{turn}")
        return self._ranks.was_announced(f"leap/{turn - 1}")

    def _sharded_first(self, steps: Steps) -> Steps:
        """Gives every sharded parameter a column, in an order that all ranks share."""
        column = {key: at for at, key in enumerate(dict.fromkeys([*self._portions, *steps.keys]))}
        squares = np.full((len(steps.losses), len(column)), ABSENT)
        squares[:, [column[key] for key in steps.keys]] = steps.squares
        return steps._replace(keys=tuple(column), squares=squares)

    def _shares_of(self, steps: Steps) -> list[_Share]:
        squares = steps.squares[:, : len(self._portions)].copy()
        return [
            _Share(self._places.popleft(), float(loss) if steps.has_loss[i] else None, squares[i])
            for i, loss in enumerate(steps.losses)
        ]

    def _receive(self, last: tuple[int, int], seconds: float) -> bool:
        for rank, shares in enumerate(self._shares, 1):
            while not (shares and shares[-1].place >= last):
                if (sent := self._ranks.take_post("trace", rank, seconds)) is None:
                    break
                shares.extend(sent)
        return all(shares and shares[-1].place >= last for shares in self._shares)

    def _join(self, steps: Steps) -> Steps:
        portions = np.array([*self._portions.values()])
        for i, own in enumerate(self._shares_of(steps)):
            everyone = [own]
            is_known = all(shares and shares[-1].place >= own.place for shares in self._shares)
            for shares in self._shares:
                while shares and shares[0].place <= own.place:
                    everyone += [share] if (share := shares.popleft()).place == own.place else []
            is_whole = len(everyone) > len(self._shares)
            # A rank that has sent a later step, and not this one, had run out of data.
            is_whole |= self._ranks.may_be_out_of_step and is_known
            losses = [share.loss for share in everyone if share.loss is not None]
            steps.has_loss[i] = is_whole and len(losses) == len(everyone)
            steps.losses[i] = sum(losses) / len(everyone)
            if len(portions):
                squares = np.array([share.squares for share in everyone])
                had = squares != ABSENT
                total = squares.sum(axis=0) * portions
                steps.squares[i, : len(portions)] = np.where(had[0], total, ABSENT)
                if not (is_whole and (had == had[0]).all()):
                    steps.squares[i] = ABSENT
        return steps
