"""The watched modules as one tree of layers and weights."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn

from tb_layerstats.backends.torch import distributed, private
from tb_layerstats.backends.torch.model import random_streams, stored
from tb_layerstats.backends.torch.model.walk import (
    TorchNode,
    TorchWeight,
    by_key,
    is_sharded,
    walk,
    weights_of,
)
from tb_layerstats.backends.torch.tensors.ops import TorchOps
from tb_layerstats.selection import Selection
from tb_layerstats.stats.blocks import FEW
from tb_layerstats.stats.reducer import Reducer
from tb_layerstats.task.sources import SourceNotes
from tb_layerstats.words import listed

OLDEST = "2.6"


class ModuleTree:
    def __init__(self, models: object, selection: Selection) -> None:
        if torch.__version__ < OLDEST:
            raise RuntimeError(f"This needs PyTorch {OLDEST} or newer, not {torch.__version__}.")
        self.models = by_key(models)
        self.sources = SourceNotes()
        self._held: tuple[list[TorchNode], list[TorchWeight]] | None = None
        self._nodes: list[TorchNode] = []
        self._modules: list[nn.Module] = []
        self._outline: object = None
        """These three are from the latest walk through the model."""
        self._weights: tuple[object, list[TorchWeight]] | None = None
        """What the latest list of weights depends on, and that list."""
        self.rank = distributed.rank()
        self._shards: dict[tuple[int, str], torch.Tensor] = {}
        self.selection = Selection(*map(_with_slashes, selection))
        self.loss: nn.Module | None = None
        """The module that was given as `loss=`."""
        self.scored_by: nn.Module | None = None
        """That module, or one that does the same as the function which scores the outputs."""
        self.called: set[str] = set()
        """The modules whose calls have been copied."""
        self.has_run = False
        """A forward pass has moved the buffers since training started."""
        self.is_late = False
        """Watching began after training's first forward pass."""
        for node in self.nodes():
            _refuse_unsupported(node.module)
        self.reducer = Reducer(TorchOps())

    def nodes(self) -> list[TorchNode]:
        if self._held:
            return self._held[0]
        if private.outline(self._modules) != self._outline:
            self._nodes = walk(self.models)
            self._modules = [each for model in self.models.values() for each in model.modules()]
            self._outline = private.outline(self._modules)
        return self._nodes

    def weights(self) -> list[TorchWeight]:
        if self._held:
            return self._held[1]
        nodes = self.nodes()
        facts = [_facts(*each) for each in private.tensors_in(self._modules)]
        if self._weights and self._weights[0] == (nodes, facts, self.has_run):
            return self._weights[1]
        weights = list(weights_of(nodes, self._shards))
        for weight in weights:
            is_as_at_start = weight.is_parameter or not self.has_run
            weight.may_be_kept = is_as_at_start and (weight.is_sharded or not self.rank)
        self._weights = ((nodes, facts, self.has_run), weights) if all(facts) else None
        return weights

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """While no code of the loop's runs, one walk through the model serves all who ask."""
        outer, self._held = self._held, (self.nodes(), self.weights())
        try:
            yield
        finally:
            self._held = outer

    def is_built(self) -> bool:
        is_made = not any(map(_is_unmade, self._tensors()))
        return is_made or all(map(has_weights, self.models.values()))

    def notes(self) -> list[str]:
        layers: dict[str, list[str]] = {}
        for node in self.nodes():
            for reason in stored.why_absent(node.module):
                if self.selection.selects(node.name, "weight"):
                    layers.setdefault(reason, []).append(node.describe().label)
        return [
            f"Statistics are absent for the weights that {reason}, in {listed(names, 3)}."
            for reason, names in layers.items()
        ]

    def is_sharded(self) -> bool:
        """`fully_shard` renames the class. During a call, the parameters do not show it."""
        tensors, kinds = self._tensors(), set(map(type, self._modules))
        is_renamed = any(kind.__name__.startswith("FSDP") for kind in kinds)
        return is_renamed or any(map(is_sharded, tensors))

    def is_chief(self) -> bool:
        """Every rank follows the schedule, to know when its part is due. Only the first writes."""
        return True

    def own_random_streams(self) -> AbstractContextManager[None]:
        return random_streams.own_random_streams()

    def obstacle_to_probing(self) -> str:
        if all(isinstance(model, torch.jit.ScriptModule) for model in self.models.values()):
            return "TorchScript hides the calls of its layers"
        tensors = self._tensors()
        # DeepSpeed marks the parameters that it has partitioned.
        if self.is_sharded() or any(hasattr(tensor, "ds_id") for tensor in tensors):
            return "a sharded model cannot run on one rank alone"
        if any(map(_is_unmade, tensors)) and any(map(stored.is_offloaded, self.models.values())):
            return "some of its weights are offloaded"
        return ""

    def probe_roots(self) -> list[TorchNode]:
        """A model with no `forward` stands for the outermost modules in it that have one."""
        roots, shells = [], set()
        for node in self.nodes():
            is_outermost = node.parent is None or node.parent.name in shells
            if is_outermost and not private.has_forward(node.module):
                shells.add(node.name)
            elif (is_outermost and node.module is not self.loss) or node.name in self.called:
                roots.append(node)
        return roots

    def _tensors(self) -> list[torch.Tensor]:
        self.nodes()  # This brings the list of modules up to date.
        return [tensor for _, tensor in private.tensors_in(self._modules)]


def _facts(name: str, tensor: torch.Tensor) -> tuple | None:
    """What decides whether a tensor is a weight. None for one that must not be remembered.

    A subclass may change in other ways. A buffer that is large, or holds a graph, has to be freed
    when it is replaced.
    """
    is_light = type(tensor) is torch.Tensor and tensor.numel() <= FEW and not tensor.requires_grad
    if is_light or type(tensor) is nn.Parameter:
        return name, id(tensor), tensor.dtype, tensor.numel(), tensor.requires_grad, tensor.is_meta
    return None


def _with_slashes(patterns: Iterable[str]) -> tuple[str, ...]:
    return tuple(pattern.replace(".", "/") for pattern in patterns)


def has_weights(module: nn.Module) -> bool:
    tensors = (*module.parameters(), *module.buffers())
    return not any(map(_is_unmade, tensors)) or stored.is_offloaded(module)


def _is_unmade(tensor: torch.Tensor) -> bool:
    return bool(nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _refuse_unsupported(module: nn.Module) -> None:
    if type(module).__name__ == "FullyShardedDataParallel":
        raise TypeError("FullyShardedDataParallel cannot be watched. Use FSDP2's fully_shard.")
    sharded = filter(is_sharded, private.own_parameters(module).values())
    if not all(map(_is_split_once, sharded)):
        raise TypeError(
            "Only parameters that are split along one axis can be watched, as by fully_shard. "
            "Tensor parallelism cannot."
        )


def _is_split_once(tensor: torch.Tensor) -> bool:
    kinds = [type(placement).__name__ for placement in tensor.placements]
    return kinds.count("Shard") == 1 and set(kinds) <= {"Shard", "Replicate"}
