"""Withholds the gradients unless they are known to be the true ones."""

import gc

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop import notes
from tb_layerstats.backends.torch.loop.backward import BackwardPasses
from tb_layerstats.backends.torch.loop.events import Listener
from tb_layerstats.backends.torch.loop.optimizers import keys_of
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.examples import autocast_state
from tb_layerstats.backends.torch.tensors import nested

_MOST_CHECKS = 8
"""Checking an optimizer takes a while, and some loops make one for every step."""


class GradientTrust(Listener):
    part = "checking for a loss scale"

    def __init__(
        self, tree: ModuleTree, backward: BackwardPasses, said: notes.Notes, has_scaler: bool
    ) -> None:
        self._tree, self._backward, self._notes, self._has_scaler = tree, backward, said, has_scaler
        self._uses_float16 = False
        self._checks = 0
        # The first rank has the same gradients, unless they are sharded.
        backward.is_withheld = tree.rank > 0 and not tree.is_sharded()

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        devices = (tensor.device for tensor in nested.tensors((args, kwargs)))
        self._uses_float16 |= torch.float16 in autocast_state(devices).values()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._checks += 1
        if self._checks > _MOST_CHECKS:
            return
        is_scaled, is_averaged = _find_helpers(keys_of(optimizer))
        is_narrow = any(w.tensor.dtype == torch.float16 for w in self._tree.weights())
        if not self._has_scaler and (is_scaled or is_narrow or self._uses_float16):
            self._withhold(notes.MAYBE_SCALED)
        if world_size() > 1 and not (is_averaged or self._tree.is_sharded()):
            self._withhold(notes.NOT_AVERAGED)

    def _withhold(self, reason: str) -> None:
        self._backward.is_withheld = True
        self._notes.add(reason)


def _find_helpers(keys: set[int]) -> tuple[bool, bool]:
    """Whether a `GradScaler` is in the middle of an update, and whether any of these parameters
    is under `DistributedDataParallel`.

    Nothing leads from a model or an optimizer to either, and gradients that are scaled or not
    averaged look like any others. So the garbage collector is asked, once for each optimizer.
    """
    kinds = (torch.amp.GradScaler, DistributedDataParallel)
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    wrappers = [each for each in found if isinstance(each, DistributedDataParallel)]
    is_scaled = any(private.optimizers_served(each) for each in found if each not in wrappers)
    return is_scaled, any(id(p) in keys for each in wrappers for p in each.parameters())
