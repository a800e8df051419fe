"""Runs one of the probe's calls through shadows, with some of its values changed."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from tb_layerstats.backends.torch import private
from tb_layerstats.backends.torch.model import user_code
from tb_layerstats.backends.torch.model.shadow import Around, Shadow
from tb_layerstats.backends.torch.model.tree import ModuleTree
from tb_layerstats.backends.torch.model.walk import TorchNode
from tb_layerstats.backends.torch.probe import alignment
from tb_layerstats.backends.torch.probe.calls import MOST_CALLS
from tb_layerstats.backends.torch.probe.examples import Call, OnCopy
from tb_layerstats.backends.torch.probe.functions import Functions
from tb_layerstats.backends.torch.tensors import nested
from tb_layerstats.backends.torch.tensors.memory import HOST
from tb_layerstats.backends.torch.tensors.ops import to_numpy
from tb_layerstats.core.model import WeightValues
from tb_layerstats.core.protocols import CannotProbe
from tb_layerstats.task.alignment import Alignment, align, next_position
from tb_layerstats.task.experiments.subject import CannotRun, Edit, Observer, Pass
from tb_layerstats.task.sources import Site

_LARGEST_CONSTANT, _MOST_GRAPHS = 1 << 22, 8
_MOST_KEPT = 1 << 20
"""A larger output does not wait for the rest of the measurement, and is computed again."""
_MANY_CLASSES, _FEW_CLASSES = 512, 31


class Runner(Protocol):
    """The part of the probe that makes shadows and calls them."""

    root: TorchNode
    network: ModuleTree

    def shadow(
        self, values: WeightValues | None = None, training: bool = False
    ) -> AbstractContextManager[Shadow]: ...

    def call(self, shadow: Shadow, chunk: Call, on_copy: OnCopy | None = None) -> object: ...


class ShadowSubject:
    """Implements `task.experiments.subject.Subject`. Each pass has a shadow of its own."""

    refills = False

    def __init__(
        self,
        runner: Runner,
        nodes: Sequence[TorchNode],
        calls: Sequence[Call],
        call: Call,
        batch_axis: int,
        loss: nn.Module | None,
        values: WeightValues | None,
    ) -> None:
        self._runner, self._call, self._values = runner, call, values
        self._nodes = [node for node in nodes if not (node.only_holds_weights or node.why_unseen)]
        self._unchanged: Pass | None = None
        self._tensors = nested.tensors(call.inputs)
        self._packed = {
            id(leaf.data): _places_in(leaf)
            for leaf in nested.leaves(call.inputs)
            if isinstance(leaf, PackedSequence)
        }
        self.inputs = list(map(self._values_of, self._tensors))
        self.targets = alignment.targets_of(call)
        shifted = next_position(alignment.inputs_of(call), self.targets, batch_axis)
        self.next_positions = shifted + self._fed_labels()
        self.batch_axes = [0] if self._packed else [batch_axis, 1 - batch_axis]
        shapes = ([tuple(t.shape) for t in nested.tensors(each.inputs)] for each in calls)
        self.shapes = [] if self._packed else [s for s in shapes if len(s) == len(self._tensors)]
        self.layers = len(self._nodes)
        self.is_weighted = getattr(loss, "reduction", "") == "none"
        self.is_told_to_train = _is_told_to_train(runner.root.module, *call.inputs)

    def run(
        self, edits: Sequence[Edit] = (), refill: int = 0, observe: Observer | None = None
    ) -> Pass:
        kept, self._unchanged = self._unchanged, None
        if kept and not (edits or observe):
            return kept
        with self._shadow() as shadow:
            return self._pass(shadow, edits, observe)[1]

    def overhear(self, shadow: Shadow, chunk: Call) -> object:
        """Makes the first call of a measurement's shadow. If that is of this batch, it also serves
        as the unchanged pass."""
        if chunk is not self._call:
            return self._runner.call(shadow, chunk)
        result, found = self._pass(shadow, (), None)
        if found.output is not None and found.output.numel() <= _MOST_KEPT:
            with _unheard():
                self._unchanged = found._replace(output=found.output.clone())
        return result

    def constants(self) -> list[np.ndarray]:
        modules = self._runner.root.module.modules()
        held = [v for m in modules for v in (*m.buffers(recurse=False), *vars(m).values())]
        with self._shadow() as shadow:
            held += user_code.named_by(shadow.functions, shadow.kinds)
        held += [each for v in held if type(v) in (list, tuple) for each in v[:_MOST_GRAPHS]]
        given = (t for t, values in zip(self._tensors, self.inputs, strict=True) if values is None)
        found = []
        for tensor in (each for each in (*given, *held) if type(each) is torch.Tensor):
            is_square = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]
            if tensor.is_nested or not (is_square or tensor.dtype in (torch.int32, torch.int64)):
                continue
            is_read = nested.is_plain(tensor) and tensor.numel() <= _LARGEST_CONSTANT
            found.append(to_numpy(tensor) if is_read else np.broadcast_to(np.nan, tensor.shape))
        return found

    def draws_noise(self) -> bool:
        functions = Functions(lambda: "")
        # In training mode a layer may call a collective, which a shadow refuses.
        with contextlib.suppress(CannotRun), self._shadow(training=True) as shadow, functions:
            self._runner.call(shadow, self._call)
        return functions.draws_noise

    def _pass(
        self, shadow: Shadow, edits: Sequence[Edit], observe: Observer | None
    ) -> tuple[object, Pass]:
        layers = _Layers(observe, self._fewest_scores)
        functions = Functions(layers.innermost)
        for key, node in {id(shadow.copy(node.module)): node for node in self._nodes}.items():
            shadow.around[key] = functools.partial(layers.around, node, shadow.around.get(key))
        shadow.on_stray = functions.note_stray
        with functions:
            on_copy = functools.partial(self._edit, edits, functions)
            result = self._runner.call(shadow, self._call, on_copy)
        shadow.on_stray = None
        output, layer = layers.scored(result, self._place_of_scores)
        draws = functions.draws(HOST if output is None else output.device)
        dropout = None if self._chooses(functions.dropout_rate) else functions.dropout
        if dropout is not None:
            self._runner.network.sources.note(Site.DROPOUT, functions.dropout_line, dropout)
        with _unheard():
            output = None if output is None else self._thinned(output)
            precisions = functions.precisions | _precisions_of(self._runner.root.module)
        return result, Pass(output, layer, dropout, frozenset(functions.fills), draws, precisions)

    def _thinned(self, output: torch.Tensor) -> torch.Tensor:
        """Of many classes a few are enough, so that a vocabulary's logits need not stay alive."""
        width = output.shape[-1]
        lengths = (
            size for tensor in self._tensors if not tensor.is_nested for size in tensor.shape
        )
        if output.ndim < 2 or width < _MANY_CLASSES or any(abs(width - n) < 2 for n in lengths):
            return output
        return output[..., :: width // _FEW_CLASSES | 1].clone()

    @contextlib.contextmanager
    def _shadow(self, training: bool = False) -> Iterator[Shadow]:
        try:
            with self._runner.shadow(self._values, training) as shadow:
                yield shadow
        except CannotProbe as error:
            raise CannotRun(f"The model cannot be probed: {error}.") from None

    @property
    def _place_of_scores(self) -> int | None:
        targets = (*(each.targets for each in self.next_positions), *self.targets)
        return next((each.output for each in targets if each.output is not None), None)

    @property
    def _fewest_scores(self) -> int:
        """A fused head returns one number for each token, which moves with that token's label."""
        own = (each.targets for each in self.next_positions if each.are_tokens)
        return 2 * next((each.values.size for each in own if each.output is None), 1)

    def _values_of(self, tensor: torch.Tensor) -> np.ndarray | None:
        if not nested.is_plain(tensor):
            return None
        places = self._packed.get(id(tensor))
        return to_numpy(tensor if places is None else tensor[places.clamp(min=0)])

    def _fed_labels(self) -> list[Alignment]:
        """A model that takes its targets may feed them to its decoder, each a place later."""
        labels = self._call.inputs[1].get("labels")
        pairs = zip(self._tensors, self.inputs, strict=True)
        own = [
            values if tensor.ndim == 2 and tensor is labels else None for tensor, values in pairs
        ]
        found = (each for each in align(own, self.targets) if each.shift == each.surplus == 0)
        return [dataclasses.replace(each, shift=1) for each in itertools.islice(found, 1)]

    def _chooses(self, rate: float) -> bool:
        """Whether it is training's call that asks for dropout, and so evaluation's may not."""
        rates = (leaf for leaf in nested.leaves(self._call.inputs) if isinstance(leaf, float))
        return self.is_told_to_train or any(each in (rate, 1 - rate) for each in rates)

    def _edit(
        self, edits: Sequence[Edit], functions: Functions, kept: torch.Tensor, fresh: torch.Tensor
    ) -> None:
        """`fresh` is the pass's own copy of the tensor that is `kept`."""
        place = next((at for at, each in enumerate(self._tensors) if each is kept), None)
        if place is None or self.inputs[place] is None:
            return
        with _unheard():
            own, places = [e for e in edits if e.input == place], self._packed.get(id(kept))
            are_ids = fresh.dtype in (torch.int32, torch.int64) and places is None
            unchanged = fresh.clone() if own and are_ids else fresh
            for _, axis, row, values in own:
                new = torch.tensor(values, device=HOST).to(fresh.device, fresh.dtype)
                if places is not None:
                    steps = places[row][places[row] >= 0]
                    fresh[steps.to(fresh.device)] = new[: len(steps)]
                else:
                    (fresh if axis is None else fresh.select(axis, row)).copy_(new)
            if are_ids:
                functions.follow(place, fresh, unchanged)


class _Layers:
    """Follows the modules of one pass."""

    def __init__(self, observe: Observer | None, fewest_scores: int) -> None:
        self._observe, self._fewest_scores = observe, fewest_scores
        self._stack: list[TorchNode] = []
        self._calls: Counter[str] = Counter()
        self._latest: tuple[torch.Tensor, str] | None = None

    def innermost(self) -> str:
        return self._stack[-1].name if self._stack else ""

    def around(
        self, node: TorchNode, inner: Around | None, call: Callable[[], object], args: tuple
    ) -> object:
        self._stack.append(node)
        try:
            result = inner(call, args) if inner else call()
        finally:
            self._stack.pop()
        # What a layer only hands on, as dropout does, was computed by the one around it.
        is_handed_on = args and result is args[0] and len(self._stack) > 1
        with _unheard():
            self._hear(node, result, self.innermost() if is_handed_on else node.name)
        return result

    def scored(self, result: object, place: int | None) -> tuple[torch.Tensor | None, str]:
        """Where the model returns only its loss, the output of its last layer stands in."""
        with _unheard():
            found = {name: t for name, t in nested.float_outputs(result) if self._may_be_scores(t)}
            first = max(found.values(), key=lambda each: each.ndim > 1, default=None)
        output = first if place is None else found.get(f"output_{place}" if place else "output")
        latest, self._latest = self._latest or (None, ""), None
        return latest if output is None or output is latest[0] else (output, "")

    def _hear(self, node: TorchNode, result: object, maker: str) -> None:
        tensors = [each for _, each in nested.float_outputs(result) if each.ndim and each.numel()]
        if self._is_loss(node) or not tensors:
            return
        is_new = self._latest is None or self._latest[0] is not tensors[0]
        if is_new and self._may_be_scores(tensors[0]):
            self._latest = tensors[0], node.name
        self._calls[node.name] += 1
        if self._observe and self._calls[node.name] <= MOST_CALLS:
            for tensor in tensors:
                self._observe(self._calls.total(), maker, tensor)

    def _may_be_scores(self, tensor: torch.Tensor) -> bool:
        return tensor.numel() >= (2 if tensor.ndim > 2 else self._fewest_scores)

    @staticmethod
    def _is_loss(node: TorchNode) -> bool:
        return type(node.module).__module__ == nn.CrossEntropyLoss.__module__


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    with private.without_function_modes(), private.without_dispatch_modes("tb_layerstats."):
        yield


def _is_told_to_train(model: nn.Module, args: tuple, kwargs: dict[str, object]) -> bool:
    """Whether some argument is True, and is named for training or has no name."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = dict(zip(names, args, strict=False)) | kwargs
    flags = (*args[len(names) :], *(value for name, value in named.items() if "train" in name))
    return any(flag is True for flag in flags)


def _places_in(packed: PackedSequence) -> torch.Tensor:
    """Where each example's steps lie in the packed values, with −1 past its end."""
    places = torch.arange(len(packed.data), device=HOST)
    return pad_packed_sequence(packed._replace(data=places), True, -1)[0]


def _precisions_of(model: nn.Module) -> frozenset[str]:
    """Those that no result of a function shows."""
    found = set()
    for parameter in model.parameters():
        if parameter.itemsize == 1 or private.is_encoded(parameter):
            found.add("int8")
        elif parameter.is_cuda and _allows_tf32():
            found.add("float16")  # It has as many digits.
    return frozenset(found)


def _allows_tf32() -> bool:
    try:
        return bool(torch.get_float32_matmul_precision() != "highest")
    except RuntimeError:  # It was set in the newer way, which this function refuses to read.
        return True
