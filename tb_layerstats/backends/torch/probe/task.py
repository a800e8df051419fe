"""What the calls of a PyTorch loss show of the task."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from tb_layerstats.backends.torch.distributed import world_size
from tb_layerstats.backends.torch.model.shadow import shadow_of
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.probe import heads
from tb_layerstats.backends.torch.probe.forward import ShadowProbe
from tb_layerstats.backends.torch.probe.graph import LossCall
from tb_layerstats.backends.torch.probe.keeping import Keeper, has_classes_first
from tb_layerstats.backends.torch.tensors.memory import HOST
from tb_layerstats.backends.torch.tensors.ops import to_numpy
from tb_layerstats.core.protocols import CannotProbe
from tb_layerstats.task.data import EXAMPLES
from tb_layerstats.task.study import MOST_VALUES, Objective, Scored
from tb_layerstats.task.summary import Loop
from tb_layerstats.task.targets.audit import TargetBatch

_Pair = tuple[torch.Tensor, torch.Tensor]
_MOST_CALLS = 64


class TorchTask:
    """Implements `task.study.TaskSource`."""

    def __init__(
        self, network: ModuleTree, describe_loop: Callable[[int], Loop] | None = None
    ) -> None:
        self._network, self._describe_loop = network, describe_loop
        self.keeper = Keeper(network.reducer.memory)
        self._first: list[_Pair] = []
        self._has_shown_first = False
        self._recent: deque[_Pair] = deque(maxlen=_MOST_CALLS)
        self._sizes: deque[tuple[int, int]] = deque(maxlen=_MOST_CALLS)
        """The rows and the values of each of those."""
        self._moving: list[nn.Module] = []
        self._loss: nn.Module = nn.Identity()
        self._activation, self._is_swapped = "", False
        self._class_axis: int | None = None
        self._last_weight: int | None = None

    def read(self, tensor: torch.Tensor) -> np.ndarray:
        self.keeper.wait()
        return to_numpy(tensor)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.keeper.copy(tensor)

    def take(self, call: LossCall, keeps: bool) -> bool:
        """Takes what the keeper gave. Returns False if the call is not of the first one's kind."""
        loss, outputs, targets = call[:3]
        if not self._first:
            self._loss, self._activation, self._is_swapped = loss, call.activation, call.is_swapped
            self._last_weight = call.last_weight
            self._class_axis = 1 if has_classes_first(loss, outputs, targets) else None
        elif type(loss) is not type(self._loss) or (outputs.ndim, targets.ndim) != (
            self._first[0][0].ndim,
            self._first[0][1].ndim,
        ):
            return False
        elif call.activation != self._activation:
            return False  # The same loss serves another head.
        # By the time of the measurement, the loop may be evaluating.
        if (keeps or not self._first) and not self._recent:
            modules = (node.module for node in self._network.nodes())
            self._moving = [
                m for m in modules if getattr(m, "track_running_stats", 0) and m.training
            ]
        self._first = self._first or [(outputs, targets)]
        if keeps:
            self._recent.append((outputs, targets))
            self._sizes.append((outputs.shape[0], max(outputs.numel(), targets.numel())))
            self._forget_surplus()
        return True

    def objectives(
        self, probe: ShadowProbe | None, scored: list[list[Scored]], step: int
    ) -> Iterator[Objective]:
        """The first call stands for the start, also of a resumed run, and for no later step."""
        if self._network.is_late and not step:  # Its first call may have come after an update.
            return
        pairs = list(self._recent) if step else self._first
        if not (pairs or self._has_shown_first):
            pairs = self._first
        self._has_shown_first = bool(self._first)
        if step:
            self._recent.clear()
            self._sizes.clear()
        if not pairs:
            return
        self.keeper.wait()
        if self._activation in ("softmax", "log_softmax") and _has_channels_first(*pairs[0]):
            self._class_axis = 1
        asked = [heads.scored(self._network.reducer, *pair, self._class_axis) for pair in pairs]
        batches = [fetch() for pieces in asked for fetch in pieces]
        loss = self._loss
        outputs = [each for each in (probe.outputs if probe else ()) if each.is_output]
        layer = outputs[0].layer.name if len(outputs) == 1 else ""
        layer = "" if self._comes_from_another_model(layer) else layer
        head = 0 if probe and len(probe.heads) == len(scored) == 1 else None

        def call(outputs: np.ndarray, targets: np.ndarray) -> float:
            pair = [torch.tensor(outputs, device=HOST), torch.tensor(targets, device=HOST)]
            for i, like in enumerate(self._first[0]):
                if pair[i].ndim != like.ndim:  # The loop reshapes what the probe sees.
                    last = pair[i].shape[-1:] if like.ndim == self._first[0][0].ndim > 1 else ()
                    pair[i] = pair[i].reshape(-1, *(1,) * (like.ndim - 1 - len(last)), *last)
                pair[i] = pair[i].float() if like.is_floating_point() else pair[i].to(like.dtype)
                if self._class_axis and pair[i].ndim == pair[0].ndim:
                    pair[i] = pair[i].movedim(-1, 1)
            # On a GPU, a loss that refuses made-up values would end the process.
            with shadow_of(loss, training=True, device=HOST), torch.autocast("cpu", enabled=False):
                value = float(loss(*pair[:: -1 if self._is_swapped else 1]).float().mean())
            if getattr(loss, "reduction", "") != "sum":
                return value
            ignored = getattr(loss, "ignore_index", None) if pair[1].ndim == 1 else None
            count = len(pair[0]) if ignored is None else int((pair[1] != ignored).sum())
            return value / count if count else value

        name, is_unreduced = type(loss).__name__, getattr(loss, "reduction", "") == "none"
        yield Objective(layer, name, call, self._activation, batches, head, False, is_unreduced)

    def target_batches(self, *_: object) -> tuple[list[TargetBatch], bool]:
        """Only a loop shows them."""
        return [], False

    def has_modes(self) -> bool:
        return bool(self._moving)

    def in_training_mode(self, probe: ShadowProbe) -> Iterator[list[Scored]]:
        """Only the layers with running statistics change their mode."""
        batches: list[list[Scored]] = []
        if world_size() > 1 and any(isinstance(each, nn.SyncBatchNorm) for each in self._moving):
            return iter(batches)
        # Another layer may call a collective in training mode too, which a shadow refuses.
        with contextlib.suppress(CannotProbe), probe.shadow() as shadow:
            for module in self._moving:
                vars(shadow.copy(module))["training"] = True
            for batch in (each for part in probe.parts() for each in probe.scores_of(shadow, part)):
                batches.append(batch)
                if sum(each[0].scores.size for each in batches) >= MOST_VALUES:
                    break
        return iter(batches)

    def loop(self, step: int) -> Loop:
        return self._describe_loop(step) if self._describe_loop else Loop()

    def masks(self) -> bool:
        """A mask is an argument or a packed sequence here, so only its absence can be doubted."""
        modules = [node.module for node in self._network.nodes()]
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
        return not is_recurrent or any(getattr(m, "padding_idx", None) is not None for m in modules)

    def _comes_from_another_model(self, layer: str) -> bool:
        """The probe may run one model, and the loss get the outputs of a critic or a head."""
        if len(self._network.models) == 1:
            return False
        owners = (w.layer for w in self._network.weights() if w.key == self._last_weight)
        return next(owners, layer).partition("/")[0] != layer.partition("/")[0]

    def _forget_surplus(self) -> None:
        sizes = self._sizes
        rows, values = map(sum, zip(*sizes, strict=True))
        while rows - sizes[0][0] >= EXAMPLES or values - sizes[0][1] >= MOST_VALUES:
            rows, values = rows - sizes[0][0], values - sizes[0][1]
            del sizes[0], self._recent[0]


def _has_channels_first(outputs: torch.Tensor, targets: torch.Tensor) -> bool:
    """Where a loss does not say which axis holds the classes, one-hot targets do."""
    if outputs.ndim < 3 or outputs.shape != targets.shape:
        return False
    return bool(np.allclose(to_numpy(targets).sum(axis=1), 1, atol=0.02))
