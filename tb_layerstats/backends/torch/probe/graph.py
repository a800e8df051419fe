"""Reads from autograd's graph which activation came last, and what a backward pass starts from."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node

_RESHAPES = (
    "View", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward", "ToCopy",
    "Clone", "Select", "Slice", "Alias", "UnsafeView", "Expand",
)  # fmt: skip
_ACTIVATIONS = {
    "SoftmaxBackward0": "softmax",
    "LogSoftmaxBackward0": "log_softmax",
    "SigmoidBackward0": "sigmoid",
    "TanhBackward0": "tanh",
    "ReluBackward0": "relu",
    "SoftplusBackward0": "softplus",
    "ExpBackward0": "exponential",
}
_SCALINGS = ("Mul", "Div", "ToCopy", "Clone", "Alias", "View", "Squeeze", "Unsqueeze")


class LossCall(NamedTuple):
    loss: nn.Module
    outputs: torch.Tensor
    targets: torch.Tensor
    activation: str
    is_swapped: bool = False
    """The targets came first."""
    last_weight: int | None = None
    """The id of the weight that is nearest to the outputs in their graph."""


def last_activation(node: Node | None) -> str:
    """The activation that made a tensor, also if it is a function or lies outside the model."""
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "" if node is None else _ACTIVATIONS.get(node.name(), "")


def last_weight(node: Node | None) -> int | None:
    """The id of the nearest tensor that gets a gradient through a node."""
    waiting, seen = deque([node] if node else []), set()
    while waiting:
        if hasattr(node := waiting.popleft(), "variable"):
            return id(node.variable)
        if node not in seen:
            seen.add(node)
            waiting += _inputs_of(node)
    return None


def sources_of(root: torch.Tensor) -> Iterator[Node]:
    """The nodes of the tensors that a scalar is a constant multiple of, or the plain mean of."""
    node, is_reduced = root.grad_fn, False
    while node is not None:
        yield node
        inputs = [each for each, _ in node.next_functions if each is not None]
        # Under the mean, a factor may be a mask or a weight for each example.
        if is_reduced or len(inputs) != 1 or not node.name().startswith((*_SCALINGS, "Mean")):
            return
        node, is_reduced = inputs[0], node.name().startswith("Mean")


def leaves_of(tensor: torch.Tensor) -> set[int]:
    """The ids of the tensors that would get a gradient through this one."""
    return set(map(id, leaves(tensor)))


def leaves(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Their order depends on the graph alone, so it is the same on all ranks."""
    return [node.variable for node in _reached([tensor.grad_fn]) if hasattr(node, "variable")]


def is_in_series(loss: torch.Tensor, part: Collection[int], rest: Collection[int]) -> bool:
    """Whether each result of one model is made from another's, or goes into that one.

    They are given by the ids of their parameters. An encoder and a head are in series with the
    body. A teacher is not, and nor is a network that compares the output with an example.
    """
    nodes = _reached([loss.grad_fn])
    takers = defaultdict(list)
    for node in nodes:
        for each in _inputs_of(node):
            takers[each].append(node)

    def operations(keys: Collection[int]) -> set[Node]:
        weights = [each for each in nodes if id(getattr(each, "variable", None)) in keys]
        views = _reached(
            weights, lambda n: (t for t in takers[n] if t.name().startswith(_RESHAPES))
        )
        return {taker for view in views for taker in takers[view]}.difference(views)

    def beyond(starts: set[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
        return set(_reached((each for start in starts for each in step(start)), step))

    own, others = operations(part), operations(rest)
    results = own - beyond(own, _inputs_of)
    return results <= beyond(others, _inputs_of) | beyond(others, takers.__getitem__)


def _inputs_of(node: Node) -> Iterator[Node]:
    return (each for each, _ in node.next_functions if each is not None)


def _reached(
    starts: Iterable[Node | None], step: Callable[[Node], Iterable[Node]] = _inputs_of
) -> dict[Node, None]:
    seen: dict[Node, None] = {}
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += step(node)
    return seen
