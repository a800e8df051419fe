"""Shows the first batches of training and of validation to the study of the task."""

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tb_layerstats.backends.torch.model.hooks import Listener
from tb_layerstats.backends.torch.task.source import is_plain
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.faults import Faults
from tb_layerstats.task.data import Census


def count_inputs(census: Census, args: tuple, kwargs: dict[str, object]) -> None:
    """A mask or a target among the later arguments is no input."""
    if census.wants_inputs:
        census.add_inputs([each for each in nested.tensors((args, kwargs))[:1] if is_plain(each)])


class ValidationBatches:
    """The model gets its hook only once a pass has begun, since a hook keeps it from scripting."""

    def __init__(self, census: Census, faults: Faults) -> None:
        self._census, self._faults = census, faults
        self._handle: RemovableHandle | None = None
        self._has_heard = False
        self._passes = 0

    def add(self, entrance: nn.Module | None, arguments: list[torch.Tensor]) -> None:
        """Takes the arguments of a call of the loss."""
        if not self._passes and len(arguments) == 2 and is_plain(arguments[1]):
            self._census.add_targets(arguments[1])
        if entrance is not None and not (self._handle or self._passes or self._has_heard):
            listener = Listener(self._hear, self._faults, "summarising the data")
            self._handle = entrance.register_forward_pre_hook(listener, with_kwargs=True)

    def end_pass(self) -> None:
        """The first batch came before the hook, so a pass of one batch takes a second pass."""
        self._passes += 1
        if self._has_heard or self._passes > 1:
            self._census.close(is_whole=True)
            self.end()

    def end(self) -> None:
        if self._handle:
            self._handle.remove()
        self._handle = None

    def _hear(self, args: tuple, kwargs: dict[str, object]) -> None:
        if not torch.is_grad_enabled():
            self._has_heard = True
            count_inputs(self._census, args, kwargs)
