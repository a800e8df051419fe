"""Knows each backward pass by its roots, and the loss scale that is in it."""

import functools
import threading
from dataclasses import dataclass, field

import torch

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop.events import BackwardPass, Events, Listener, LossResult
from tb_layerstats.backends.torch.model.hooks import on_gradient
from tb_layerstats.backends.torch.tensors import nested


@dataclass
class _Running:
    roots: object = None
    weights: object = None
    found: BackwardPass = field(default_factory=BackwardPass)
    scaler: torch.amp.GradScaler | None = None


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

    @property
    def scale(self) -> torch.Tensor | None:
        """The loss scale in the gradients of the pass under way, which has reached the model."""
        scaler = self._present.scaler or self._given
        self.has_scaler |= scaler is not None
        self.may_skip |= scaler is not None and scaler.is_enabled()
        return private.loss_scale(scaler) if scaler else None

    def reach(self, keys: set[int]) -> BackwardPass:
        """Notes that the pass under way has given these parameters gradients, and returns it."""
        self._present.found.reached |= keys
        return self._present.found

    def end_if_unseen(self) -> None:
        if self._present is self._unseen:
            ended, self._unseen = self._unseen, _Running()
            self._events.send(Listener.on_pass, ended.found)

    def pass_through(self, result: LossResult, gradient: torch.Tensor | None) -> None:
        """A hook for the result of a loss. `autograd.grad` calls it too, which is no pass."""
        result.has_gradient = True
        if gradient is not None and self._present is not self._unseen:
            result.weights = gradient.detach()
            self._present.found.results.append(result)

    def on_scale(self, scaler: torch.amp.GradScaler, scaled: object) -> None:
        if scaler is self._given:  # From now on, each pass shows whether it was scaled.
            self._given = None
        for tensor in nested.tensors(scaled):
            if tensor.requires_grad:
                on_gradient(tensor, self._note_scaler, scaler)

    def before_autograd(self, roots: object, weights: object) -> None:
        self._running[threading.get_ident()], self._unseen = _Running(roots, weights), _Running()

    def after_autograd(self, is_complete: bool) -> None:
        if not (ended := self._running.pop(threading.get_ident(), None)) or not is_complete:
            return
        scaler = ended.scaler or self._given
        with torch.no_grad():
            ended.found.loss = _total(ended, private.loss_scale(scaler) if scaler else None)
        self._events.send(Listener.on_pass, ended.found)

    @property
    def _present(self) -> _Running:
        """An accelerator's passes run on threads of PyTorch's own."""
        only = next(iter(self._running.values())) if len(self._running) == 1 else self._unseen
        return self._running.get(threading.get_ident(), only)

    def _note_scaler(self, scaler: torch.amp.GradScaler, gradient: object) -> None:
        self._present.scaler = scaler


def _total(ended: _Running, scale: torch.Tensor | None) -> torch.Tensor | None:
    roots = list(ended.roots) if isinstance(ended.roots, list | tuple) else [ended.roots]
    weights = ended.weights if isinstance(ended.weights, list | tuple) else [ended.weights]
    terms = []
    for root, weight in zip(roots, [*weights, *[None] * len(roots)], strict=False):
        if not isinstance(root, torch.Tensor) or root.numel() != 1 or root.is_complex():
            return None
        term = private.local_part(root).to(torch.float32, copy=True).reshape(())
        terms.append(term if weight is None else term * weight.to(term).reshape(()))
    total = functools.reduce(lambda one, other: one + other.to(one), terms)
    return total if scale is None else total / scale.to(total).reshape(())
