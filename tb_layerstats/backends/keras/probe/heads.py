"""Pairs a model's outputs with their targets, and reads each one's task from its loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import keras
import numpy as np

from tb_layerstats.backends.keras.model.arrays import on_host, widened
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.private import class_axis, ignored_class, mask_of
from tb_layerstats.core.calls import CallLog, Head, Output
from tb_layerstats.stats.ops import Array
from tb_layerstats.stats.precision_recall import EXACT_SCORES, MAX_CLASSES
from tb_layerstats.task.study import Scored

Loss: TypeAlias = str | Callable | None
"""A name, a function, a `keras.Loss` or None."""


@dataclass(frozen=True)
class KerasHead(Head):
    index: int
    """Its place among the leaves of the model's result."""
    target_index: int
    class_axis: int
    """The batch axis counts as axis 0."""
    loss: Loss = field(default=None, compare=False)
    """The loss in the form in which `compile()` was given it."""

    def targets(self, y: Nest) -> Array:
        return keras.tree.flatten(y)[self.target_index]

    def weights(self, sample_weight: Nest) -> Array:
        leaves = keras.tree.flatten(sample_weight)
        return leaves[self.target_index] if self.target_index < len(leaves) else leaves[0]

    def tensors(self, result: Nest) -> tuple[Array, Array]:
        """The scores and their mask."""
        scores = keras.tree.flatten(result)[self.index]
        return widened(scores), mask_of(scores)

    @property
    def width(self) -> int:
        """The size of its axis of classes; 1 if it has none, and -1 if that varies."""
        return (1, *self.output.shape)[self.class_axis]

    @property
    def has_positions(self) -> bool:
        return math.prod(map(abs, self.output.shape)) != self.width or -1 in self.output.shape

    def is_ranked(self, scores: float) -> bool:
        """Whether so many scores in all could give precision-recall."""
        return self.task != "regression" and (self.width <= MAX_CLASSES or scores <= EXACT_SCORES)

    def scored(self, targets: Array, weights: Array, scores: Array, mask: Array) -> Scored:
        """Masked positions, and those with a sample weight of zero, are not kept."""
        scores, keep = on_host(scores), None

        def classes_last(array: Nest) -> np.ndarray:
            has_classes = np.ndim(array) == scores.ndim
            return np.moveaxis(array, self.class_axis, -1) if has_classes else np.asarray(array)

        for part in (mask, weights):
            if part is not None:
                flags = classes_last(on_host(part) != 0)
                flags = flags[..., 0] if flags.ndim > 1 and flags.shape[-1] == 1 else flags
                if keep is None or flags.shape == keep.shape[: flags.ndim]:
                    keep = flags if keep is None else (keep.T & flags.T).T
        return Scored(classes_last(on_host(targets)), classes_last(scores), keep)


def find(
    model: keras.Model, y: Nest, result: Nest, log: CallLog, task: str | None
) -> list[KerasHead]:
    """Marks the model's outputs in `log`, and returns a head for each that has dense targets."""
    leaves = keras.tree.flatten(result)
    outputs = log.mark_results(leaves)
    if y is None:
        return []
    names = [[str(path[0])] if path else [] for path, _ in keras.tree.flatten_with_path(result)]
    for aliases, name in zip(names, getattr(model, "output_names", None) or (), strict=False):
        aliases.append(name)
    loss = getattr(model, "loss", None)
    losses, targets = keras.tree.flatten(loss), keras.tree.flatten(y)
    own_losses = [
        None if at is None else losses[at] for at in _positions(loss, names, broadcast=True)
    ]
    target_positions = _positions(y, names)
    if loss is not None and not isinstance(y, Mapping) and len(targets) < len(names):
        # Targets then go with the outputs that have a loss.
        remaining = iter(range(len(targets)))
        target_positions = [None if own is None else next(remaining, None) for own in own_losses]
    return [
        _head(output, index, at, own, task)
        for index, (output, at, own) in enumerate(
            zip(outputs, target_positions, own_losses, strict=True)
        )
        if output and at is not None and _is_dense(targets[at]) and _is_dense(leaves[index])
    ]


def classes(heads: Sequence[KerasHead]) -> int:
    """The number of classes of the first head that may give each example one class, or 0."""
    single = (h for h in heads if h.task not in ("regression", "multilabel"))
    return next((max(head.width, 2) for head in single if not head.has_positions), 0)


def may_classify(model: keras.Model, task: str | None) -> bool:
    """False if every output is known to be a regression."""
    if task:
        return task != "regression"
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return any(_loss_kind(loss) != "regression" for loss in losses)


def _positions(
    structure: Nest, names: list[list[str]], broadcast: bool = False
) -> list[int | None]:
    """For each output, its place among the leaves of `structure`."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    if isinstance(structure, Mapping) and all(len(path) == 1 for path in paths):
        at = {str(path[0]): index for index, path in enumerate(paths)}
        named = [next((at[name] for name in aliases if name in at), None) for aliases in names]
        if any(index is not None for index in named):
            return named
    if len(paths) == len(names):
        return list(range(len(names)))
    return [0 if broadcast and len(paths) == 1 else None] * len(names)


def _head(output: Output, index: int, target_index: int, loss: Loss, task: str | None) -> KerasHead:
    kind = _loss_kind(loss)
    by_loss = {"categorical": "multiclass", "regression": "regression"}.get(kind)
    axis = class_axis(loss) if kind == "categorical" else output.unit_axis + (output.unit_axis >= 0)
    if kind == "binary":
        by_loss = "binary" if (1, *output.shape)[axis] in (1, -1) else "multilabel"
    logits = getattr(loss, "from_logits", None)
    if output.activation in ("sigmoid", "softmax"):
        logits = False
    elif "hinge" in _stock_name(loss):
        logits = True
    ignored = ignored_class(loss)
    return KerasHead(
        output, task or by_loss, logits, ignored, kind == "custom", index, target_index, axis, loss
    )


def is_stock(loss: Loss) -> bool:
    """Whether it is one of Keras's own, which keep no state."""
    source = loss if hasattr(loss, "__name__") else getattr(loss, "fn", type(loss))
    own = (getattr(each, "__module__", "") for each in (source, loss))
    return isinstance(loss, str) or all(module.startswith("keras.") for module in own)


def _loss_kind(loss: Loss) -> str:
    if loss is None:
        return "none"
    name = _stock_name(loss)
    if not name:
        return "custom"
    if "categorical" in name or name in ("cce", "scce"):
        return "categorical"
    if "binary" in name or "hinge" in name or name == "bce":
        return "binary"
    either = name in ("crossentropy", "ce", "dice", "tversky") or name.startswith("kl")
    return "custom" if either else "regression"


def _stock_name(loss: Loss) -> str:
    """The name of the Keras loss that this is, or extends; empty for the user's own."""
    if isinstance(loss, str):
        return loss.lower()
    for source in (loss, *type(loss).__mro__):
        name = getattr(source, "__name__", "")
        if name != "Loss" and getattr(keras.losses, name, None) is source is not None:
            return name.lower()
    return ""


def _is_dense(leaf: Array) -> bool:
    return isinstance(leaf, np.ndarray) or primitives().is_dense(leaf)
