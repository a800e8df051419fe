"""Knows who has each parameter: an optimizer, a watcher of ours, someone else, or nobody.

Parameters go by their ids. Even a weak reference to one would make `torch.utils.swap_tensors` fail.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from tb_layerstats.attach.torch.models import keys_in, parameters_of

BRIEF = 32
"""A model that trains for fewer steps may be a copy that serves another, as in meta-learning."""


class Claims:
    def __init__(self, watched: Callable[[bool], set[int]]) -> None:
        """`watched` gives our watchers' parameters, with or without those of untried ones."""
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        """In the order of their making, each with whether it has served a run."""
        self.left: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """The models that are left to a watcher of the program's, a trainer or Keras."""
        self.watched = watched
        self._passed: set[int] = set()
        """The parameters that have turned out to be no trained model's."""
        self._put_off: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        """Those whose models have been denied a run for now, with their updates up to `BRIEF`."""

    def put_off(self, keys: set[int]) -> None:
        for optimizer in self.holders(keys):
            self._put_off.setdefault(optimizer, 0)

    def count_if_put_off(self, optimizer: Optimizer) -> bool:
        """Counts an update. After the last, the parameters are free again."""
        if self._put_off.get(optimizer, BRIEF) >= BRIEF:
            return False
        self._put_off[optimizer] += 1
        if self._put_off[optimizer] == BRIEF:
            self.note_optimizer(optimizer, parameters_of(optimizer))
        return True

    def has_outlasted(self, keys: set[int]) -> bool:
        return any(self._put_off.get(each) == BRIEF for each in self.holders(keys))

    def note_optimizer(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> None:
        self.optimizers.setdefault(optimizer, False)
        self._passed.difference_update(map(id, parameters))

    def pass_over(self, parameters: Iterable[torch.Tensor]) -> None:
        self._passed.update(map(id, parameters))

    def left_keys(self) -> set[int]:
        return set().union(*map(keys_in, self.left))

    def held_keys(self) -> set[int]:
        return {id(each) for optimizer in self.optimizers for each in parameters_of(optimizer)}

    def holders(self, keys: set[int]) -> list[Optimizer]:
        return [o for o in self.optimizers if not keys.isdisjoint(map(id, parameters_of(o)))]

    def free(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those that may learn, and that nobody has looked into."""
        found = [each for each in parameters if each.requires_grad and id(each) not in self._passed]
        taken = self.watched(True) | self.left_keys() if found else set()
        return [each for each in found if id(each) not in taken]

    def are_unclaimed(
        self, parameters: list[torch.Tensor], or_on_trial: bool = False, heeds_passed: bool = True
    ) -> bool:
        """Whether some are free, and none of them is watched."""
        keys = {id(each) for each in parameters if each.requires_grad}
        if not keys.difference(self._passed if heeds_passed else ()):
            return False
        return keys.isdisjoint(self.watched(not or_on_trial)) and keys.isdisjoint(self.left_keys())

    def has_waiting_optimizer(self) -> bool:
        """Whether one holds parameters that no run has, and that may be a model's."""
        held = map(parameters_of, self.optimizers)
        weights = ([p for p in each if isinstance(p, nn.Parameter)] for each in held)
        is_counting = any(count < BRIEF for count in self._put_off.values())
        return is_counting or any(map(self.are_unclaimed, weights))
