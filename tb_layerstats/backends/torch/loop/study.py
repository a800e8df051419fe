"""Shows the study of the task the loop's batches and its calls of the loss."""

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch.loop.audit import LoopAudit
from tb_layerstats.backends.torch.loop.calls import ModelCalls
from tb_layerstats.backends.torch.loop.events import Listener
from tb_layerstats.backends.torch.model.hooks import ModuleHook
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.graph import call_behind
from tb_layerstats.backends.torch.probe.task import TorchTask, is_plain
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.core.tap import Mode, Tap
from tb_layerstats.faults import Faults
from tb_layerstats.task.data import DataSample
from tb_layerstats.task.study import PART, TaskStudy


class TrainingBatches(Listener):
    part = PART

    def __init__(self, tree: ModuleTree, tap: Tap, audit: LoopAudit) -> None:
        self._task = TorchTask(tree, audit.describe)
        self.study = TaskStudy(self._task)
        self._tree, self._tap, self._audit, self._sample = tree, tap, audit, self.study.training

    def on_call(self, node: TorchNode, args: tuple, kwargs: dict[str, object]) -> None:
        if node.parent is None and len(self._tree.models) == 1:
            _add_inputs(self._sample, args, kwargs)

    def on_loss_call(self, loss: nn.Module, arguments: list[torch.Tensor]) -> None:
        self._audit.count_loss()
        if self._is_measured or self._sample.wants_targets:
            self._add_targets(self._task.hear(arguments, self._is_measured))

    def on_loss_graph(self, value: torch.Tensor) -> None:
        if (self._is_measured or self._sample.wants_targets) and (call := call_behind(value)):
            self._audit.count_loss()
            self._add_targets(self._task.take(call, self._is_measured))

    @property
    def _is_measured(self) -> bool:
        return self._tap.mode != Mode.CLOSED

    def _add_targets(self, targets: torch.Tensor | None) -> None:
        if targets is not None:
            self._sample.add_targets(targets)


class ValidationBatches(Listener):
    """The model gets its hook only once a pass has begun, since a hook keeps it from scripting."""

    part = PART

    def __init__(self, sample: DataSample, calls: ModelCalls, faults: Faults) -> None:
        self._sample, self._calls, self._faults = sample, calls, faults
        self._handle: RemovableHandle | None = None
        self._has_stepped = self._has_heard = False
        self._passes = 0

    def on_step_end(self, count: int, losses: object) -> None:
        self._has_stepped = True

    def on_validation_loss(
        self, loss: nn.Module, arguments: list[torch.Tensor], value: torch.Tensor
    ) -> None:
        if self._passes or not self._has_stepped:
            return
        if len(arguments) == 2 and is_plain(arguments[1]):
            self._sample.add_targets(arguments[1])
        if not self._handle and (entrance := self._calls.entrance) is not None:
            hook = ModuleHook(self._hear, self._faults, PART)
            self._handle = entrance.register_forward_pre_hook(hook, with_kwargs=True)

    def on_validation_end(self) -> None:
        """The first batch came before the hook, so a pass of one batch takes a second pass."""
        self._passes += 1
        if self._has_heard or self._passes > 1:
            self._sample.close(is_whole=True)
            self.on_close()

    def on_close(self) -> None:
        if self._handle:
            self._handle.remove()
        self._handle = None

    def _hear(self, args: tuple, kwargs: dict[str, object]) -> None:
        if not torch.is_grad_enabled():
            self._has_heard = True
            _add_inputs(self._sample, args, kwargs)


def _add_inputs(sample: DataSample, args: tuple, kwargs: dict[str, object]) -> None:
    """Only the first tensor counts, as a later one may be a mask or a target."""
    if sample.wants_inputs:
        sample.add_inputs([each for each in nested.tensors((args, kwargs))[:1] if is_plain(each)])
