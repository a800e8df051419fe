"""Notices a Keras model that PyTorch's own optimizers train, which neither side can watch."""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import keras
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from tb_layerstats.attach.session import Session


def hearing_updates(session: Session, tell: Callable[[], None]) -> AbstractContextManager[object]:
    """Calls `tell` after each update of Keras's variables by such an optimizer, but its first.

    By the second, a run has begun if the variables are part of a PyTorch module that is watched.
    """
    has_updated = weakref.WeakSet[Optimizer]()
    is_for_keras = weakref.WeakKeyDictionary[Optimizer, bool]()

    def after_update(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or session.is_training:
            return
        with session.guard("looking for Keras's variables in an optimizer"):
            if optimizer in has_updated and optimizer not in is_for_keras:
                is_for_keras[optimizer] = _holds_variables(optimizer)
            has_updated.add(optimizer)
            if is_for_keras.get(optimizer):
                tell()

    hook: AbstractContextManager[object] = register_optimizer_step_post_hook(after_update)
    return hook


def _holds_variables(optimizer: Optimizer) -> bool:
    """A parameter does not know its variable."""
    held = {id(each) for group in optimizer.param_groups for each in group["params"]}
    variables = (each for each in gc.get_objects() if issubclass(type(each), keras.Variable))
    return any(id(part) in held for each in variables for part in vars(each).values())
