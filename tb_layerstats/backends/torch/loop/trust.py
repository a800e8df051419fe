"""Withholds the gradients unless they are known to be the true ones."""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.loop import notes
from tb_layerstats.backends.torch.loop.backward import BackwardPasses
from tb_layerstats.backends.torch.loop.events import Listener, Update
from tb_layerstats.backends.torch.loop.passes import BackwardRoots
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.examples import autocast_state
from tb_layerstats.backends.torch.ranks.store import Ranks
from tb_layerstats.backends.torch.tensors import nested


class GradientTrust(Listener):
    """Gradients that are scaled, or not averaged over the ranks, look like any others."""

    part = "checking for a loss scale"

    def __init__(
        self,
        tree: ModuleTree,
        backward: BackwardPasses,
        roots: BackwardRoots,
        ranks: Ranks,
        said: notes.Notes,
    ) -> None:
        self.may_be_scaled = False
        self._tree, self._backward, self._roots = tree, backward, roots
        self._ranks, self._notes = ranks, said
        self._uses_float16 = self._is_decided = False
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        # The first rank has the same gradients, unless they are sharded.
        backward.is_withheld = tree.rank > 0 and not tree.is_sharded()

    def on_data_parallel(self, wrapper: DistributedDataParallel) -> None:
        if wrapper not in self._wrappers:
            self._wrappers.add(wrapper)
            keys = {weight.key for weight in self._tree.weights()}
            if any(id(parameter) in keys for parameter in wrapper.parameters()):
                self._ranks.data_parallel = weakref.ref(wrapper)

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if not self._is_decided:
            devices = (tensor.device for tensor in nested.tensors((args, kwargs)))
            self._uses_float16 |= torch.float16 in autocast_state(devices).values()

    def on_update(self, update: Update) -> None:
        """A closure runs the first backward pass only during the update."""
        self._decide()

    def on_step_end(self, count: int, losses: object) -> None:
        self._decide()

    def _decide(self) -> None:
        if self._is_decided:
            return
        self._is_decided = True
        self.ignore(Listener.on_call, Listener.on_update, Listener.on_step_end)
        is_narrow = any(w.tensor.dtype == torch.float16 for w in self._tree.weights())
        if not self._roots.has_scaler and (is_narrow or self._uses_float16):
            self.may_be_scaled = True
            self._withhold(notes.MAYBE_SCALED)
        if world_size() > 1 and not (self._ranks.data_parallel() or self._tree.is_sharded()):
            self._withhold(notes.NOT_AVERAGED)

    def _withhold(self, reason: str) -> None:
        self._backward.is_withheld = True
        self._notes.add(reason)
