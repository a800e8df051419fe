"""Copies training's gradients while a window is open, and sums those that an update uses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from tb_layerstats.backends import window
from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.loop import notes
from tb_layerstats.backends.torch.loop.backward import BackwardPasses
from tb_layerstats.backends.torch.loop.events import GradientSet, Listener, Update
from tb_layerstats.backends.torch.loop.passes import BackwardRoots
from tb_layerstats.backends.torch.model.walk import TorchWeight
from tb_layerstats.backends.torch.tensors import memory
from tb_layerstats.backends.torch.tensors.arithmetic import ARITHMETIC
from tb_layerstats.backends.torch.tensors.norms import Norms
from tb_layerstats.backends.torch.tensors.transfer import Transfer
from tb_layerstats.core.tap import Mode
from tb_layerstats.core.windows import PART
from tb_layerstats.selection import Selection
from tb_layerstats.stats.gradients import GradientSums

_COPIES = 4
"""The copies of a parameter: the sum, the last gradient, the next one, and the earlier weight."""
_SMALL = 1 << 16
"""A table with sparse gradients is copied only up to this size, unless the step is known to be
the window's last."""


class _Copy(NamedTuple):
    """A gradient without the loss scale."""

    values: torch.Tensor | None
    """None for a parameter that is left out, which only counts in the global norm."""
    norms: Norms


class _Before(NamedTuple):
    """A parameter's values before its latest update."""

    values: torch.Tensor
    parameter: torch.Tensor
    version: int
    """The parameter's version counter after that update."""


class WindowListener(Listener):
    part = PART

    def __init__(
        self,
        selection: Selection,
        backward: BackwardPasses,
        said: notes.Notes,
        roots: BackwardRoots,
    ) -> None:
        self.mode = Mode.CLOSED
        self.optimizers: set[int] = set()
        """The ids of the optimizers that have made an update in this window."""
        self._selection, self._backward, self._notes = selection, backward, said
        self._roots = roots
        self._devices: dict[int, torch.device] = {}
        """Where each selected parameter's copies are kept."""
        self._sums = window.GradientWindow(ARITHMETIC, Transfer)
        self._copies: dict[int, _Copy] = {}
        self._before: dict[int, _Before] = {}
        self._under_way: dict[int, torch.Tensor] = {}
        """The weights before the update that has not returned yet."""
        self._has_updated = False
        """Until the first update the start is uncertain, and so is whether a window is open."""
        self._has_failed = False

    def set_mode(self, mode: Mode, restart: bool) -> None:
        opens = mode != Mode.CLOSED and (restart or self.mode == Mode.CLOSED)
        self.mode = mode
        if opens or mode == Mode.CLOSED:
            self._restart()
        if opens:
            self._backward.find_parameters()

    def collect(self) -> dict[int, Callable[[], GradientSums]]:
        """Nothing is fetched from a device until one of the functions is called."""
        if self._backward.is_withheld:
            return {}
        sums, before = self._sums.collect(), self._before
        return {key: functools.partial(_completed, sums[key], before.get(key)) for key in sums}

    def on_parameters(self, weights: Mapping[int, TorchWeight]) -> None:
        selects = self._selection.selects
        chosen = {key: w.tensor for key, w in weights.items() if selects(w.layer, w.name)}
        crowded = memory.crowded_devices((t for t in chosen.values() if t.requires_grad), _COPIES)
        self._devices = {
            key: memory.HOST if tensor.device in crowded else tensor.device
            for key, tensor in chosen.items()
        }

    def on_gradients(self, gradients: GradientSet) -> None:
        for key in gradients.grads if self._copies else ():
            self._copies.pop(key, None)
        if self._has_failed or (self.mode == Mode.CLOSED and self._has_updated):
            return
        try:
            for norms in gradients.norms:
                self._copy(gradients.grads, norms)
        except Exception:
            self._has_failed = True  # Most likely memory has run out, which training needs more.
            self._copies = {}
            self._restart()
            self._notes.add(notes.COPYING_FAILED, warns=False)
            raise

    def before_update(self, update: Update) -> None:
        self._has_updated, self._under_way = True, {}
        if self.mode == Mode.CLOSED or self._backward.is_withheld or self._has_failed:
            return
        self.optimizers.add(update.author)
        if update.is_past:
            return
        if not update.has_closure:
            # The window may have opened since the backward pass, as it does for a second optimizer.
            missed = (p for p in update.parameters if id(p) not in self._copies)
            if late := {id(p): p.grad for p in missed if self._backward.is_untouched(p)}:
                with torch.no_grad():
                    self.on_gradients(GradientSet(late, None))
        # A scaler may skip a window's last steps, so then the weights before every step are kept.
        if self.mode >= Mode.KEEP or self._roots.may_skip or len(self.optimizers) > 1:
            is_certain = not (update.has_closure or hasattr(update.optimizer, "found_inf"))
            self._keep_weights([*filter(self._needs_a_copy, update.parameters)], is_certain)

    def on_update(self, update: Update) -> None:
        before, self._under_way = self._under_way, {}
        waiting = update.parameters if self._copies else ()
        copies = [(p, self._copies.pop(id(p))) for p in waiting if id(p) in self._copies]
        if self.mode == Mode.CLOSED:
            self._copies = {}
        # A fused optimizer is called even for a step that the scaler skips.
        elif not getattr(update.optimizer, "found_inf", False):
            try:
                with torch.no_grad():
                    self._add([(p, each) for p, each in copies if id(p) in update.used], before)
            except Exception:
                self._restart()  # Half of a step would spoil the sums.
                raise

    def free(self) -> None:
        self._copies, self._under_way = {}, {}
        self._restart()

    def _restart(self) -> None:
        self._sums = window.GradientWindow(ARITHMETIC, Transfer)
        self._before, self.optimizers = {}, set()

    def _copy(self, grads: Mapping[int, torch.Tensor], norms: Norms) -> None:
        device, scale = norms.values.device, norms.scale_on_device()
        copies: dict[int, torch.Tensor] = {}
        sources, targets = [], []
        for key in filter(self._devices.__contains__, norms.keys):
            grad, home = private.local_part(grads[key]), self._devices[key]
            if grad.is_sparse or home != device:
                values = grad.to(memory.as_float(grad), copy=home == device)
                values = values if scale is None else values / scale
                copies[key] = (values.coalesce() if values.is_sparse else values).to(home)
            else:
                copies[key] = torch.empty_like(grad, dtype=memory.as_float(grad))
                sources.append(grad)
                targets.append(copies[key])
        private.copy_each(targets, sources, scale)
        self._copies |= {key: _Copy(copies.get(key), norms) for key in norms.keys}

    def _needs_a_copy(self, parameter: torch.Tensor) -> bool:
        sparse = parameter.grad is not None and parameter.grad.is_sparse
        costly = sparse and parameter.numel() > _SMALL and self.mode != Mode.LAST
        learns = parameter.requires_grad or parameter.grad is not None
        return id(parameter) in self._devices and learns and not costly

    def _keep_weights(self, parameters: list[torch.Tensor], is_certain: bool) -> None:
        """If the update `is_certain` to happen, it reuses the copies made for the last one."""
        sources = [private.local_part(each) for each in parameters]
        for key, source in zip(map(id, parameters), sources, strict=True):
            earlier = self._before.pop(key, None) if is_certain else None
            spare = earlier.values if earlier else None
            if spare is None or (spare.shape, spare.dtype) != (source.shape, source.dtype):
                spare = torch.empty_like(source, device=self._devices[key])
            self._under_way[key] = spare
        private.copy_each(list(self._under_way.values()), sources)

    def _add(
        self, used: Sequence[tuple[torch.Tensor, _Copy]], before: Mapping[int, torch.Tensor]
    ) -> None:
        by_norms: dict[Norms, dict[int, torch.Tensor | None]] = {}
        for parameter, copy in used:
            by_norms.setdefault(copy.norms, {})[key := id(parameter)] = copy.values
            self._before.pop(key, None)
            if key in before:
                self._before[key] = _Before(before[key], parameter, private.version_of(parameter))
        for norms, copies in by_norms.items():
            keys = tuple(key if key in copies else None for key in norms.keys)
            kept: window.Arrays = {(key,): grad for key, grad in copies.items() if grad is not None}
            self._sums.add(window.Update(keys, norms.squares(), kept))


def _completed(fetch: Callable[[], GradientSums], before: _Before | None) -> GradientSums:
    sums = fetch()
    sums.last = None if sums.last is None else sums.last.to_dense()
    # Weights that were loaded or swapped since would pass for a huge update.
    if before and private.version_of(before.parameter) == before.version:
        sums.weight_before = before.values
    return sums
