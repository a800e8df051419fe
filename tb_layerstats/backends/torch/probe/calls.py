"""Finds the tensors that modules and activation functions return during one forward pass."""

import contextlib
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model import conventions
from tb_layerstats.backends.torch.model.shadow import Shadow
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe.attention_calls import AttentionCalls
from tb_layerstats.backends.torch.probe.lines import PassLines, name_of
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.core.calls import CallLog, Output
from tb_layerstats.storage.record import Layer

MOST_CALLS = 16
"""A module in a loop over time steps has only this many of its calls recorded."""


@dataclass(eq=False)
class _Value:
    """Stands for a tensor until that is changed in place, and does not keep it alive."""

    version: int
    shape: tuple[int, ...]


@dataclass(eq=False)
class _Function:
    """Implements `core.model.Node` for an activation that is no module."""

    name: str
    activation: str
    parent: None = None
    module: None = None
    looped: bool = False

    def describe(self) -> Layer:
        return Layer(self.name, self.activation, self.activation)

    def unit_axis(self, rank: int) -> None:
        return None


Place = tuple[str, int, str]
"""A layer's name, the number of its call, and a tensor's name."""
Arrange = Callable[[Place, torch.Tensor], torch.Tensor]


class ForwardPass(TorchFunctionMode):
    """Listens to one call of a model. `arrange` puts a tensor's examples on its first axis."""

    def __init__(
        self,
        nodes: Sequence[TorchNode],
        arrange: Arrange,
        on_output: Callable[[Output, torch.Tensor], None],
        attention: AttentionCalls | None = None,
        lines: PassLines | None = None,
    ) -> None:
        super().__init__()
        self.log = CallLog()
        self.sequence_batches: list[int] = []
        """The batch size that each module with time on the first axis was given."""
        self._nodes = [node for node in nodes if not (node.only_holds_weights or node.why_unseen)]
        self._names = {node.name for node in nodes}
        self._arrange, self._on_output = arrange, on_output
        self._attention, self._lines = attention, lines
        self._values = WeakIdKeyDictionary()
        self._calls: Counter[str] = Counter()
        self._stack: list[TorchNode] = []
        self._is_busy = False

    @contextlib.contextmanager
    def following(self, shadow: Shadow) -> Iterator[None]:
        """Hears a shadow's modules, and also its activation functions and its attention."""
        twins = ((id(shadow.copy(node.module)), node) for node in self._nodes)
        shadow.around = {key: functools.partial(self._around, node) for key, node in twins}
        try:
            with self:
                yield
        finally:
            shadow.around = {}

    def hear(self, node: TorchNode, result: object) -> None:
        """A module has returned."""
        # Selective checkpointing would expect our operations again in the backward pass.
        modes = private.without_dispatch_modes("tb_layerstats.", "torch.utils.checkpoint")
        with private.without_function_modes(), modes:
            self._visit(node, result, node.parent is None or isinstance(node.module, nn.Sequential))

    def output_of(self, tensor: torch.Tensor) -> Output | None:
        value = self._values.get(tensor)
        is_same = value and value.version == private.version_of(tensor)
        return self.log.output_of(value) if is_same else None

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        activation = conventions.ACTIVATION_FUNCTIONS.get(getattr(func, "__name__", ""))
        node = None
        if activation and args and self._stack and not self._is_busy:
            node = self._function(activation, args[0])
        if self._attention and self._stack and not self._is_busy:
            result = self._attention.call(self._stack[-1].name, func, args, kwargs or {})
        else:
            result = func(*args, **kwargs or {})
        if self._lines and self._stack and not self._is_busy:
            name = name_of(func)
            self._tell(self._lines.hear, name, args, kwargs or {}, result, node and node.name)
        if node:
            self._visit(node, result, is_container=False)
        return result

    def _function(self, activation: str, argument: torch.Tensor) -> _Function | None:
        """A function is named after the module whose output it takes, or else after its caller."""
        caller = self._stack[-1]
        if conventions.activation(caller.module):
            return None
        if source := self.output_of(argument):
            name = f"{source.layer.name.partition('#')[0]}/{activation}"
        elif activation == "relu":  # Other functions are as often part of some formula.
            name = caller.prefix + activation
        else:
            return None
        return _Function(name + "_" * (name in self._names), activation)

    def _around(self, node: TorchNode, call: Callable[[], object], args: tuple) -> object:
        sequence = args[0] if args and conventions.is_sequence_first(node.module) else None
        if isinstance(sequence, torch.Tensor) and sequence.ndim == 3:
            self.sequence_batches.append(sequence.shape[1])
        self._stack.append(node)
        if self._lines:
            self._tell(self._lines.enter, node, sys._getframe())
        result = None
        try:
            result = call()
        finally:
            self._stack.pop()
            if self._lines:
                self._tell(self._lines.leave, args, result)
        self.hear(node, result)
        return result

    def _tell(self, hear: Callable[..., None], *arguments: object) -> None:
        """A fault in finding lines costs the remaining lines, and not the probe."""
        try:
            hear(*arguments)
        except Exception:
            self._lines = None

    def _visit(self, node: TorchNode | _Function, result: object, is_container: bool) -> None:
        self._calls[node.name] += 1
        attended = self._attention.take(node.name) if self._attention else []
        if (call := self._calls[node.name]) > MOST_CALLS:
            return
        self._is_busy = True
        try:
            values, arranged = [], {}
            for name, tensor in nested.float_outputs(result):
                if tensor.ndim and tensor.numel():  # A single number is a loss, not an activation.
                    arranged[name] = self._arrange((node.name, call, name), tensor)
                    values.append((name, self._value(tensor, arranged[name])))
            for output, _ in self.log.add(node, values, is_container):
                if output.same_as == output.key and node.unit_axis(len(output.shape)) is None:
                    output.unit_axis = self._unit_axis(output)
                self._on_output(output, arranged[output.name])
            for sums in attended:
                fault = sums if isinstance(sums, str) else ""
                self._on_output(self.log.attention_of(node, fault), sums)
        finally:
            self._is_busy = False

    def _unit_axis(self, output: Output) -> int:
        """Channels stay first when their number changes, as by `cat`, unless they went last."""
        shape, earlier = output.shape, self._before(output)
        before = next((o for o in earlier if len(o.shape) == len(shape)), None)
        if before is None:
            return 0 if len(shape) > 2 else -1
        stays_first = before.unit_axis == 0 and shape[-1] != before.shape[0]
        return (
            0
            if stays_first or (before.unit_axis == 0 and shape[1:] == before.shape[1:])
            else output.unit_axis
        )

    def _before(self, output: Output) -> Iterator[Output]:
        """The outputs that came before this one, from the latest back."""
        outputs = itertools.dropwhile(lambda each: each is not output, reversed(self.log.outputs))
        return itertools.islice(outputs, 1, None)

    def _value(self, tensor: torch.Tensor, arranged: torch.Tensor) -> _Value:
        version, value = private.version_of(tensor), self._values.get(tensor)
        if value is None or value.version != version:
            value = self._values[tensor] = _Value(version, tuple(arranged.shape))
        return value
