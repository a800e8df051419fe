"""Folds training's first batches into the summary of their targets."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tb_layerstats.task import alignment
from tb_layerstats.task.alignment import Alignment, Targets
from tb_layerstats.task.targets import entropy
from tb_layerstats.task.targets.columns import ColumnSearch
from tb_layerstats.task.targets.endings import RowEnds
from tb_layerstats.task.targets.summary import FIRST_BATCHES, Baseline, Shifts, TargetSummary

MOST_VALUES = 1 << 17
"""Of a batch with more values in one input, only the first rows are looked at."""
MOST_KEPT = 4 * MOST_VALUES
"""An array that is still larger is not looked at."""
INPUT_BYTES = 4 << 20
"""The copies of the inputs take about so much, over all batches."""
PART = "auditing the targets"
_FEW_CLASSES, _FEWEST_COUNTED = 4, 32
_MOST_UNKNOWN = 0.2
"""Where more of the labels cannot be read, the loss is no plain cross-entropy."""


class Declared(NamedTuple):
    """What a model's library says of it."""

    end_tokens: tuple[int, ...] = ()
    generates: bool = False
    vocabulary: int = 0
    """It is 0 unless an output is known to read its own position, as in a library's model."""
    are_ends_unset: bool = False
    """The end tokens are the library's defaults, which were meant for another vocabulary."""


@dataclass
class TargetBatch:
    """One call of a model, with what its loss got."""

    inputs: Sequence[np.ndarray] | None
    """None if they were not kept."""
    targets: Sequence[Targets]
    step: int = 0
    batch_axis: int = 0
    declared: Declared = field(default_factory=Declared)
    has_images: bool = False
    """The loss got targets with too many axes to be looked for in an input."""
    rows: entropy.Rows | None = None
    """Some scores of the only output with classes."""
    loss: float = math.nan
    """The mean cross-entropy of that output, where the model gives it itself."""
    left_out: Callable[[int], tuple[int, ...] | None] | None = None
    """Where no gradient shows what kind of loss it is: `entropy.labels_left_out`."""
    names: Sequence[str] = ()
    """Those of the inputs, where they are known."""


class _Labels(NamedTuple):
    values: np.ndarray
    classes: int
    positions: int
    rows: int


class TargetAudit:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lies: Counter[tuple[str, int]] = Counter()
        """In how many batches the targets lay so against some input."""
        self._columns, self._ends = ColumnSearch(), RowEnds()
        self._labels: list[_Labels] = []
        self._first: list[TargetBatch] = []
        """The first batches with scores or a loss, and without their inputs."""
        self._left_out: tuple[int, ...] | None = ()
        self._try_loss: Callable[[int], tuple[int, ...] | None] | None = None
        self._empty_step = 0
        self._classes: dict[tuple[int | None, int], np.ndarray] = {}
        """For each output with few classes, how often each was ignored and how often it counted."""
        self._summary: TargetSummary | None = None

    def add(self, batch: TargetBatch) -> None:
        self._summary, counts = None, self._counts
        inputs = [each for each in batch.inputs or () if each.size]
        counts.update(calls=1, has_tokens=any(map(alignment.are_tokens, inputs)))
        if batch.targets or batch.has_images:
            counts.update(batches=1, compared=batch.inputs is not None or not batch.targets)
        if not batch.targets:
            return
        found: list[Alignment] = []
        if inputs and (counts["aligned"] < FIRST_BATCHES or self._lies["next", 0]):
            found = alignment.align(inputs, batch.targets, batch.batch_axis)
            counts["aligned"] += any(each.counted.any() for each in batch.targets)
            self._lies.update(_lies_in(found, batch))
            counts["has_tokens"] += any(each.are_tokens for each in found)
        if len(batch.targets) == 1:  # An autoencoder may have a head for each column.
            self._columns.add(inputs, batch.targets[0], batch.names)
        if not batch.has_images:
            self._count_rows(batch, found)
        if labelled := [each for each in batch.targets if each.classes]:
            self._count_ends(batch, inputs, labelled[0], found)
        for each in (each for each in labelled if each.classes <= _FEW_CLASSES):
            self._count_classes(each)
        if len(batch.targets) == len(labelled) == 1 and _is_plain(labelled[0]):
            self._count_labels(batch, labelled[0], found)

    def summary(self, is_complete: bool) -> TargetSummary:
        if self._summary and self._summary.is_complete >= is_complete:
            return self._summary
        counts = self._counts
        lies = {name: n for (name, n), times in self._lies.items() if 2 * times > counts["aligned"]}
        same = next((kind for kind in ("tokens", "values") if kind in lies), "")
        flags = ("inexact" in lies, "declared" in lies)
        self._summary = TargetSummary(
            counts["calls"],
            counts["batches"],
            counts["compared"],
            is_complete,
            bool(counts["has_tokens"]),
            counts["rows"],
            counts["empty_rows"],
            bool(counts["has_positions"]),
            self._empty_step,
            max(map(_hidden_class, self._classes.values()), default=0),
            Shifts("next" in lies, same, lies.get(same, 0), lies.get("ahead", 0), *flags),
            self._columns.summary(),
            self._ends.summary(),
            self._baseline(),
        )
        if is_complete:
            self._columns, self._ends = ColumnSearch(), RowEnds()
            self._labels, self._first = [], []
        return self._summary

    def _count_rows(self, batch: TargetBatch, found: list[Alignment]) -> None:
        """An example is empty if no output counts anything in it."""
        if not all(map(_is_plain, batch.targets)):
            return
        used = [_by_row(each, found, batch.batch_axis).max(axis=1) for each in batch.targets]
        is_used = used[0]
        for other in used[1:]:
            is_used = is_used | (other if len(other) == len(is_used) else other.any())
        self._counts.update(
            rows=len(is_used),
            empty_rows=int((~is_used).sum()),
            has_positions=batch.targets[0].classes > 0
            and batch.targets[0].values.size > len(is_used),
        )
        if not (is_used.any() or self._empty_step):
            self._empty_step = batch.step

    def _count_classes(self, targets: Targets) -> None:
        values, classes = targets.values, targets.classes
        cells = (values + classes * targets.counted.astype(int))[(values >= 0) & (values < classes)]
        counts = np.bincount(cells, minlength=2 * classes).reshape(2, classes)
        key = targets.output, classes
        self._classes[key] = self._classes.get(key, 0) + counts

    def _count_ends(
        self, batch: TargetBatch, inputs: list[np.ndarray], targets: Targets, found: list[Alignment]
    ) -> None:
        ends = tuple(each for each in batch.declared.end_tokens if 0 <= each < targets.classes)
        if batch.declared.are_ends_unset:
            held = (*inputs[:1], targets.values)
            ends = tuple(each for each in ends if any((array == each).any() for array in held))
        own = (a for a in found if a.is_next and a.are_tokens and a.targets is targets)
        unknown = np.zeros_like(targets.counted) if targets.unknown is None else targets.unknown
        parts = targets.values, targets.counted, unknown
        if lying := min(own, key=lambda each: abs(each.surplus), default=None):
            behind = lying.sequences(inputs[lying.input])[..., 0] if lying.shift == 1 else None
            labels, counted, unknown = (lying.arranged(each)[..., 0] for each in parts)
            self._ends.add(labels, counted, unknown, behind, ends)
        elif batch.declared.generates and targets.values.ndim == 2 and not found:
            self._ends.add(*parts, None, ends)

    def _count_labels(self, batch: TargetBatch, targets: Targets, found: list[Alignment]) -> None:
        values = targets.values[targets.counted]
        if not len(values) or values.min() < 0 or values.max() >= targets.classes:
            return
        rows = len(_by_row(targets, found, batch.batch_axis))
        kept = values.astype(np.int32)
        self._labels.append(_Labels(kept, targets.classes, targets.values.size, rows))
        self._try_loss = batch.left_out or self._try_loss
        if len(self._first) < FIRST_BATCHES and (batch.rows or batch.loss >= 0):
            self._first.append(TargetBatch(None, (), batch.step, rows=batch.rows, loss=batch.loss))

    def _baseline(self) -> Baseline:
        batches, first = self._labels, self._first
        if not first or len({each.classes for each in batches}) != 1:
            return Baseline()
        labels, classes = np.concatenate([each.values for each in batches]), batches[0].classes
        if self._try_loss:
            tried, self._try_loss = self._try_loss, None
            self._left_out = tried(int(np.bincount(labels).argmax()))
        smoothing = entropy.smoothing_of([each.rows for each in first if each.rows])
        if self._left_out is None or math.isnan(smoothing):
            return Baseline()
        labels = labels[~np.isin(labels, self._left_out)]
        own = _first_loss(first, self._left_out, smoothing, classes)
        if len(labels) < entropy.FEWEST_LABELS or not own:
            return Baseline()
        sizes = [sum(b.positions for b in batches), sum(b.rows for b in batches), len(batches)]
        sizes.append(len(labels) + sizes[1])
        return Baseline(
            *entropy.constant_loss(labels, classes, smoothing),
            *own,
            (first[0].step, first[-1].step),
            tuple(round(len(labels) / size, 3) for size in sizes),
        )


def rows_within(shape: Sequence[int]) -> int:
    """How many rows are looked at, of an input of that shape."""
    return min(max(MOST_VALUES // max(math.prod(shape[1:]), 1), 2), shape[0])


def _first_loss(
    batches: list[TargetBatch], left_out: tuple[int, ...], smoothing: float, classes: int
) -> tuple[float, float] | None:
    """The model's own mean cross-entropy in these batches, and its standard error."""
    if all(each.loss >= 0 for each in batches):
        whole = np.array([each.loss for each in batches])
        return float(whole.mean()), float(whole.std() / math.sqrt(len(whole)))
    samples = [each.rows for each in batches if each.rows]
    parts = [entropy.cross_entropies(s, smoothing)[~np.isin(s.labels, left_out)] for s in samples]
    if not len(own := np.concatenate([np.empty(0), *parts])):
        return None
    # A few positions of a trained model may all be easy ones by chance.
    spread = max(own.std(), 0.3 * (math.log(classes) - own.mean()))
    return float(own.mean()), float(spread / math.sqrt(len(own)))


def _lies_in(found: list[Alignment], batch: TargetBatch) -> set[tuple[str, int]]:
    lies, declared = set(), batch.declared
    # A head whose targets lie nowhere may have the next token among them.
    are_placed = all(any(a.targets is t for a in found) for t in batch.targets if t.classes)
    for each in found:
        if each.is_next:
            lies.add(("next", 0))
        elif each.is_same:
            lies.add(("tokens" if each.are_tokens else "values", each.features))
        elif are_placed and each in alignment.far_ahead(found):
            lies.add(("ahead", each.shift))
        if not each.targets.is_exact or (each.targets.output is None and each.surplus):
            lies.add(("inexact", 0))
        if each.targets.classes == declared.vocabulary > 0:
            lies.add(("declared", 0))
    return lies


def _hidden_class(counts: np.ndarray) -> int:
    ignored, counted = counts
    is_lone = np.count_nonzero(counted) == 1 and counted.sum() >= _FEWEST_COUNTED
    return int(ignored[counted == 0].sum()) * bool(is_lone)


def _is_plain(targets: Targets) -> bool:
    """Whether nearly all the labels that count could be read."""
    unknown = 0 if targets.unknown is None else targets.unknown.sum()
    return bool(unknown <= _MOST_UNKNOWN * (unknown + targets.counted.sum()))


def _by_row(targets: Targets, found: list[Alignment], batch_axis: int) -> np.ndarray:
    """Whether each position counts, with a row for each example."""
    if lying := next((each for each in found if each.targets is targets), None):
        return lying.counted
    counted = targets.counted.reshape(len(targets.counted), -1)
    # Time may come first. If in doubt, the reading with fewer empty rows is taken.
    is_turned = (
        batch_axis and counted.shape[1] > 1 and counted.any(0).mean() >= counted.any(1).mean()
    )
    return counted.T if is_turned else counted
