"""Notes the lines of a model's own code, as a shadow runs it."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tb_layerstats.backends.torch import making, private
from tb_layerstats.backends.torch.model import conventions
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.lines import Line, user_line
from tb_layerstats.task.sources import Site, SourceNotes

_KEEP_THE_VALUES = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim"),
    *("contiguous", "clone", "to", "float", "double", "type_as", "dropout", "__getitem__"),
}
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_CUTS = {"detach", "round", "sign", "floor", "ceil", "trunc", "data", "tensor"}
"""So does any function whose result is of whole numbers or of truth values."""
_OUT_OF_PYTORCH = {"numpy", "tolist", "item", "__array__"}
LOGARITHMS = {"log", "log2", "log10", "log1p", "log_"}
_STEEP = {"sqrt", "rsqrt", "norm", "linalg_norm", "linalg_vector_norm", "std", "acos", "asin"}
_STEEP |= LOGARITHMS
_ALONG_AN_AXIS = {"softmax", "log_softmax", "mean", "sum", "std", "var", "amax", "amin", "cumsum"}
_GRAD_MODES = torch.no_grad, torch.set_grad_enabled
_ENTERING = {each.__enter__.__code__ for each in _GRAD_MODES}
_LEAVING = {each.__exit__.__code__ for each in _GRAD_MODES}


class _Trail(NamedTuple):
    """What has been done to a tensor on its way."""

    learner: str = ""
    """The latest layer with weights that it has passed."""
    cut: tuple[Line | None, str] | None = None
    """Where its gradient was stopped since then, and the `learner` that this cuts off."""
    attention: Line | None = None
    mixing: Line | None = None
    """These two are since the latest layer."""
    activation: tuple[Line | None, str] | None = None
    length: int = 0
    """The number of positions in the attention that it has passed since the `learner`."""
    reshape: tuple[Line | None, set[int]] | None = None
    """A reshape since then that has put axes in other places, and their sizes."""

    @property
    def is_cut_off(self) -> bool:
        return self.cut is not None and self.cut[1] == self.learner


class _Running(NamedTuple):
    node: TorchNode
    frame: FrameType
    line: Line | None
    turn: int


class PassLines:
    """Follows one call of a model, on `size` examples."""

    def __init__(self, notes: SourceNotes, size: int, most_calls: int) -> None:
        self._notes, self._size, self._most_calls = notes, size, most_calls
        self._running: list[_Running] = []
        self._calls: Counter[str] = Counter()
        self._trails = WeakIdKeyDictionary()
        self._turns, self._clock = {"": 0}, itertools.count(1)
        """When each layer with weights last returned."""
        self._without_gradients: list[Line | None] = []
        """The blocks such as `no_grad()` that the model has entered."""

    def enter(self, node: TorchNode, frame: FrameType) -> None:
        """The module's code will run inside that frame."""
        line = self._line() if self._running else None
        self._running.append(_Running(node, frame, line, next(self._clock)))

    def leave(self, args: tuple, result: object) -> None:
        node, _, line, turn = self._running.pop()
        if self._running:
            self._note_call(node.name, line)
        learns = bool(private.own_parameters(node.module))
        if learns:
            self._turns[node.name] = next(self._clock)
            if self._without_gradients:
                self._notes.note(Site.CUT, self._without_gradients[-1], node.name)
        for tensor in nested.tensors(result):
            trail = self._trails.get(tensor, _Trail())
            # What a layer only hands on, as dropout does, was computed by the one around it.
            is_handed_on = self._running and args and tensor is args[0]
            for name in {node.name, self._running[-1].node.name if is_handed_on else node.name}:
                self._note_operations(trail, name)
            if line and trail.learner and self._turns[trail.learner] > turn and not learns:
                self._notes.replace(Site.HANDED_OUT, line, trail.learner)
            if trail.cut and (learns or not self._running):
                self._notes.note(Site.CUT, *trail.cut)
            if trail.activation and not self._running:
                self._notes.note(Site.ACTIVATION, *trail.activation)
            trail = _Trail(node.name, activation=trail.activation) if learns else trail
            self._trails[tensor] = trail._replace(attention=None, mixing=None)

    def hear(self, name: str, args: tuple, kwargs: dict, result: object, layer: str | None) -> None:
        """A function has returned. `layer` is its name in the log, if it has one."""
        if name == "_set_grad_enabled":
            return self._hear_grad_mode()
        if not (results := nested.tensors(result)) and name not in _OUT_OF_PYTORCH:
            return
        given = nested.tensors((args, kwargs))
        trail = self._joined([self._trails[each] for each in given if each in self._trails])
        if name in _OUT_OF_PYTORCH and trail.learner:  # No trail leads back from there.
            self._notes.note(Site.CUT, *trail.cut or (self._line(), trail.learner))
        if trail.learner and not trail.cut and _is_steep(name, args):
            self._notes.note(Site.STEEP, self._line(), trail.learner)
        if name not in _KEEP_THE_VALUES:
            trail = trail._replace(activation=None)
        if activation := conventions.ACTIVATION_FUNCTIONS.get(name):
            trail = trail._replace(activation=(self._line() or self._line_of_module(), activation))
        if layer:
            self._note_call(layer, self._line())
        is_cut = name in _CUTS or not any(map(_can_have_gradient, results))
        if is_cut and trail.learner and not trail.is_cut_off:
            trail = trail._replace(cut=(self._line(), trail.learner))
        if name in _ALONG_AN_AXIS and given and self._is_along_batch(given[0], args, kwargs):
            trail = trail._replace(mixing=self._line())
        if name in ("view", "reshape"):
            if self._splits_examples(given[0], results[0]):
                trail = trail._replace(mixing=self._line())
            if not trail.reshape and (sizes := _moved_axes(given[0], results[0])):
                trail = trail._replace(reshape=(self._line(), sizes))
        if name in _ATTENTION or (name == "softmax" and results[0].ndim > 2):
            length = 0 if results[0].is_nested else results[0].shape[-2]
            trail = trail._replace(attention=self._line(), length=length)
        for each in results:
            self._trails[each] = trail

    def _joined(self, trails: list[_Trail]) -> _Trail:
        """Where a branch joins the residual stream, the branch has passed the later layer. A cut
        holds unless the same layer's output also comes another way."""
        trails.sort(key=lambda each: -self._turns[each.learner or ""])
        reached = {each.learner for each in trails if not each.is_cut_off}
        cuts = (each.cut for each in trails if each.cut and each.cut[1] not in reached)
        known = (next(filter(None, each), None) for each in zip(*trails, strict=True))
        return _Trail._make(known)._replace(cut=next(cuts, None)) if trails else _Trail()

    def _hear_grad_mode(self) -> None:
        """A shadow never has gradients, so only the caller tells a block's start from its end."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._running[-1].frame:
            if frame.f_code in _ENTERING:
                self._without_gradients.append(self._line() or self._running[-1].line)
                break
            if frame.f_code in _LEAVING:
                del self._without_gradients[-1:]
                break
            frame = frame.f_back

    def _line(self) -> Line | None:
        """It is None unless the module that is running has code of the user's."""
        return user_line(until=self._running[-1].frame)

    def _line_of_module(self) -> Line | None:
        node, _, line, _ = self._running[-1]
        is_activation = conventions.activation(node.module)
        return line or making.line_at(Site.MADE, node.module) if is_activation else None

    def _note_operations(self, trail: _Trail, layer: str) -> None:
        for site, line in (Site.ATTENTION, trail.attention), (Site.MIXING, trail.mixing):
            if line:
                self._notes.note(site, line, layer)
        if trail.reshape and trail.length in trail.reshape[1]:
            self._notes.note(Site.RESHAPE, trail.reshape[0], layer)

    def _note_call(self, name: str, line: Line | None) -> None:
        self._calls[name] += 1
        if line and (count := self._calls[name]) <= self._most_calls:
            self._notes.note(Site.CALLED, line, name if count == 1 else f"{name}#{count}")

    def _splits_examples(self, before: torch.Tensor, after: torch.Tensor) -> bool:
        """Whether a reshape has put the batch's size on a later axis, as only a transpose may."""
        if (
            isinstance(before, nn.Parameter)
            or before.is_nested
            or before.shape[:1] != (self._size,)
        ):
            return False
        first, *others = [size for size in after.shape if size != 1] or [0]
        return bool(first % self._size) and self._size in others

    def _is_along_batch(self, tensor: torch.Tensor, args: tuple, kwargs: dict) -> bool:
        if (
            isinstance(tensor, nn.Parameter)
            or tensor.is_nested
            or tensor.shape[:1] != (self._size,)
        ):
            return False
        axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        axes = axes if isinstance(axes, tuple | list) else [axes]
        return any(axis is None or (type(axis) is int and not axis % tensor.ndim) for axis in axes)


def name_of(function: Callable) -> str:
    """Reading an attribute, such as `.data`, has the attribute's name."""
    name = getattr(function, "__name__", "")
    return (
        getattr(getattr(function, "__self__", None), "__name__", "") if name == "__get__" else name
    )


def _can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _moved_axes(before: torch.Tensor, after: torch.Tensor) -> set[int]:
    """The sizes of the axes that a reshape has moved as it split or joined others.

    Only a transpose can move an axis, so its entries are now mixed with those of other axes. The
    skewing of relative positions swaps two sizes on purpose, and splits nothing.
    """
    if before.is_nested or before.ndim < 3 or sorted(before.shape) == sorted(after.shape):
        return set()
    old, new = (
        {(size, math.prod(shape[:axis])) for axis, size in enumerate(shape) if size > 1}
        for shape in (before.shape, after.shape)
    )
    return (dict(old).keys() & dict(new).keys()) - dict(old & new).keys()


def _is_steep(name: str, args: tuple) -> bool:
    """Whether the function's slope may be infinite."""
    exponent = args[1] if name in ("pow", "__pow__") and len(args) > 1 else 1
    return name in _STEEP or (isinstance(exponent, int | float) and exponent < 1)
