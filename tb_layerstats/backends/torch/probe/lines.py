"""Notes the lines of a model's own code, as a shadow runs it."""

import math
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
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
_CUTS = {"detach", "round", "sign", "floor", "ceil", "trunc", "argmax", "long", "int"}
_CUTS |= {"data", "tensor"}
_OUT_OF_PYTORCH = {"numpy", "tolist", "item", "__array__"}
_LOGARITHMS = {"log", "log2", "log10", "log1p", "log_"}
_STEEP = {"sqrt", "rsqrt", "norm", "linalg_norm", "linalg_vector_norm", "std", "acos", "asin"}
_STEEP |= _LOGARITHMS
_ALONG_AN_AXIS = {"softmax", "log_softmax", "mean", "sum", "std", "var", "amax", "amin", "cumsum"}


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


class _Running(NamedTuple):
    node: TorchNode
    frame: FrameType
    line: Line | None


class PassLines:
    """Follows one call of a model, on `size` examples."""

    def __init__(self, notes: SourceNotes, size: int, most_calls: int) -> None:
        self._notes, self._size, self._most_calls = notes, size, most_calls
        self._running: list[_Running] = []
        self._calls: Counter[str] = Counter()
        self._trails = WeakIdKeyDictionary()

    def enter(self, node: TorchNode, frame: FrameType) -> None:
        """The module's code will run inside that frame."""
        self._running.append(_Running(node, frame, self._line() if self._running else None))

    def leave(self, args: tuple, result: object) -> None:
        node, _, line = self._running.pop()
        if self._running:
            self._note_call(node.name, line)
        learns = bool(private.own_parameters(node.module))
        for tensor in nested.tensors(result):
            trail = self._trails.get(tensor, _Trail())
            # What a layer only hands on, as dropout does, was computed by the one around it.
            is_handed_on = self._running and args and tensor is args[0]
            maker = self._running[-1].node if is_handed_on else node
            for site, seen in (Site.ATTENTION, trail.attention), (Site.MIXING, trail.mixing):
                if seen:
                    self._notes.note(site, seen, maker.name)
            if trail.cut and (learns or not self._running):
                self._notes.note(Site.CUT, *trail.cut)
            if trail.activation and not self._running:
                self._notes.note(Site.ACTIVATION, *trail.activation)
            trail = trail._replace(learner=node.name, cut=None) if learns else trail
            self._trails[tensor] = trail._replace(attention=None, mixing=None)

    def hear(self, name: str, args: tuple, kwargs: dict, result: object, layer: str | None) -> None:
        """A function has returned. `layer` is its name in the log, if it has one."""
        if not (results := nested.tensors(result)) and name not in _OUT_OF_PYTORCH:
            return
        given = nested.tensors((args, kwargs))
        trails = [self._trails[each] for each in given if each in self._trails]
        known = (next(filter(None, each), None) for each in zip(*trails, strict=True))
        trail = _Trail._make(known) if trails else _Trail()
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
        if name in _CUTS and trail.learner:
            trail = trail._replace(cut=(self._line(), trail.learner))
        if name in _ALONG_AN_AXIS and given and self._is_along_batch(given[0], args, kwargs):
            trail = trail._replace(mixing=self._line())
        if name in ("view", "reshape") and self._splits_examples(given[0], results[0]):
            trail = trail._replace(mixing=self._line())
        if name in _ATTENTION or (name == "softmax" and results[0].ndim > 2):
            trail = trail._replace(attention=self._line())
        for each in results:
            self._trails[each] = trail

    def _line(self) -> Line | None:
        """It is None unless the module that is running has code of the user's."""
        return user_line(until=self._running[-1].frame)

    def _line_of_module(self) -> Line | None:
        node, _, line = self._running[-1]
        is_activation = conventions.activation(node.module)
        return line or making.line_at(Site.MADE, node.module) if is_activation else None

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


def _is_steep(name: str, args: tuple) -> bool:
    """Whether the function's slope may be infinite."""
    exponent = args[1] if name in ("pow", "__pow__") and len(args) > 1 else 1
    return name in _STEEP or (isinstance(exponent, int | float) and exponent < 1)


class FirstNan(TorchFunctionMode):
    """Follows each NaN or ∞ back to where it arose. −∞ is a mask, unless a logarithm gave it."""

    def __init__(self) -> None:
        super().__init__()
        self.origins = WeakIdKeyDictionary()
        """For each tensor that holds any: the line, or None for one that came with the inputs."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        given = nested.tensors((args, kwargs))
        bad = next((each for each in given if _is_bad(each, each in self.origins)), None)
        result = func(*args, **kwargs or {})
        is_no_mask = bad is not None or name_of(func) in _LOGARITHMS
        for tensor in nested.tensors(result):
            if _is_bad(tensor, is_no_mask):
                self.origins[tensor] = user_line() if bad is None else self.origins.get(bad)
        return result


def _is_bad(tensor: torch.Tensor, is_no_mask: bool) -> bool:
    is_readable = nested.is_plain(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
    if not (is_readable and tensor.numel()):
        return False
    return not (tensor.abs() if is_no_mask else tensor).max() < math.inf
