"""Knows each backward pass by its roots, and the loss scale that is in it."""

import functools
import threading
from typing import Any

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.events import BackwardPass, Events, Listener, LossResult
from tb_layerstats.backends.torch.model.hooks import on_gradient
from tb_layerstats.backends.torch.tensors import nested


class _Running:
    def __init__(self, roots: object = None, weights: object = None) -> None:
        self.roots, self.weights, self.found = roots, weights, BackwardPass()
        self.scaler: torch.amp.GradScaler | None = None


class BackwardRoots(Listener):
    """Sends `on_pass`."""

    part = "following the backward pass"

    def __init__(self, events: Events, scaler: torch.amp.GradScaler | None) -> None:
        self.has_scaler = scaler is not None
        """Whether a scaler, enabled or not, is known to serve the model."""
        self.may_skip = False
        """Whether that scaler is enabled."""
        self._events, self._given = events, scaler
        self._running: dict[int, _Running] = {}
        """By the thread that has started each."""
        self._unseen = _Running()
        """Stands for a pass that did not come through our wrapper."""
        self.only: BackwardPass | None = None
        """The pass under way, if there is just one and it came through our wrapper."""

    @property
    def scale(self) -> torch.Tensor | None:
        """The loss scale in the gradients of the pass under way, which has reached the model."""
        if (scaler := self._present.scaler or self._given) is None:
            return None
        self.has_scaler = True
        self.may_skip |= scaler.is_enabled()
        return private.loss_scale(scaler)

    @property
    def seen(self) -> BackwardPass | None:
        """The pass under way, if it came through our wrapper."""
        return None if (present := self._present) is self._unseen else present.found

    def reach(self, keys: set[int]) -> BackwardPass:
        """Notes that the pass under way has given these parameters gradients, and returns it."""
        found = self._present.found
        found.reached |= keys
        return found

    def end_if_unseen(self) -> None:
        if self._present is self._unseen:
            ended, self._unseen = self._unseen, _Running()
            self._events.send(Listener.on_pass, ended.found)

    def pass_through(self, result: LossResult, gradient: torch.Tensor | None) -> None:
        """A hook for the result of a loss. `autograd.grad` calls it too, which is no pass."""
        result.has_gradient = True
        if gradient is not None and self._present is not self._unseen:
            result.weights = gradient.detach() if result.is_exact else None
            self._present.found.results.append(result)

    def on_scale(self, scaler: torch.amp.GradScaler, scaled: object) -> None:
        if scaler is self._given:  # From now on, each pass shows whether it was scaled.
            self._given = None
        for tensor in nested.tensors(scaled):
            if tensor.requires_grad:
                on_gradient(tensor, self._note_scaler, scaler)

    def before_autograd(self, roots: object, weights: object) -> None:
        running = self._running[threading.get_ident()] = _Running(roots, weights)
        self.only = running.found if len(self._running) == 1 else None
        if self._unseen.scaler or self._unseen.found.reached:
            self._unseen = _Running()

    def after_autograd(self, is_complete: bool) -> None:
        self.only = None
        if not (ended := self._running.pop(threading.get_ident(), None)) or not is_complete:
            return
        scaler = ended.scaler or self._given
        ended.found.loss = _total(ended, private.loss_scale(scaler) if scaler else None)
        self._events.send(Listener.on_pass, ended.found)

    @property
    def _present(self) -> _Running:
        """An accelerator's passes run on threads of PyTorch's own."""
        running = [*self._running.values()]
        if len(running) == 1:
            return running[0]
        return self._running.get(threading.get_ident(), self._unseen)

    def _note_scaler(self, scaler: torch.amp.GradScaler, gradient: object) -> None:
        self._present.scaler = scaler


def _total(ended: _Running, scale: torch.Tensor | None) -> torch.Tensor | None:
    root: Any = ended.roots
    is_usual = type(root) is torch.Tensor and root.dtype == torch.float32 and not root.ndim
    if is_usual and ended.weights is None and scale is None:
        return root.detach().clone()  # The loop may go on to change it in place.
    roots = list(ended.roots) if isinstance(ended.roots, list | tuple) else [ended.roots]
    weights = ended.weights if isinstance(ended.weights, list | tuple) else [ended.weights]
    terms = []
    for root, weight in zip(roots, [*weights, *[None] * len(roots)], strict=False):
        if not isinstance(root, torch.Tensor) or root.numel() != 1 or root.is_complex():
            return None
        term = private.local_part(root).to(torch.float32, copy=True).reshape(())
        terms.append(term if weight is None else term * weight.detach().to(term).reshape(()))
    total = functools.reduce(lambda one, other: one + other.to(one), terms)
    return total if scale is None else total / scale.to(total).reshape(())
