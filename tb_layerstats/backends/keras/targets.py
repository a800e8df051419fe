"""Keeps the first batches of a Keras model, for the audit of the targets."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tb_layerstats.backends.keras.model.arrays import map_leaves
from tb_layerstats.backends.keras.probe.alignment import inputs_of, targets_of
from tb_layerstats.backends.keras.probe.examples import Batch, numeric
from tb_layerstats.backends.keras.probe.heads import KerasHead, is_stock
from tb_layerstats.task.alignment import Targets
from tb_layerstats.task.data import DataSample
from tb_layerstats.task.study import Objective, Scored, lenient
from tb_layerstats.task.targets import entropy
from tb_layerstats.task.targets.audit import (
    INPUT_BYTES,
    MOST_KEPT,
    Declared,
    TargetBatch,
    rows_within,
)
from tb_layerstats.task.targets.summary import FIRST_BATCHES

_SAMPLE = 1 << 18
_SCATTERED = 0.25
"""With this share of the rows counting several stretches, what counts is no prefix or suffix."""


class KerasTargets:
    """Without a `sample` of training's batches, the probe's examples stand in for them."""

    def __init__(self) -> None:
        self.sample: DataSample | None = None
        self._waiting: list[tuple[Batch, bool, bool]] = []
        """Each batch, whether it has kept its inputs, and whether some targets were images."""
        self._bytes = self._label_bytes = 0
        self._has_begun = False

    def add(self, batch: Batch) -> None:
        small = [each for each in numeric(batch.x) if 0 < each.ndim < 4]
        if batch.has_rows and (arrays := small + numeric(batch.y)):
            batch = batch.take(0, min(rows_within(each.shape) for each in arrays))
        has_room = self._bytes < INPUT_BYTES and all(
            each.size <= MOST_KEPT for each in numeric(batch.x)[:1] if each.ndim < 4
        )
        if self._label_bytes < INPUT_BYTES:
            kept = map_leaves(_copied, batch if has_room else batch._replace(x=None))
            self._bytes += sum(each.nbytes for each in numeric(kept.x))
            self._label_bytes += sum(each.nbytes for each in numeric(kept[1:]))
            self._waiting.append((kept, has_room, any(y.ndim > 3 for y in numeric(batch.y))))

    def batches(
        self, probe: Any, scored: list[list[Scored]], objectives: Sequence[Objective], step: int
    ) -> tuple[list[TargetBatch], bool]:
        """Those that have come since the last time, and whether they are the last."""
        if not probe:
            return [], False
        is_first = not self._has_begun
        if is_first and self.sample is None:
            for batch in probe.examples.batches[:FIRST_BATCHES]:
                self.add(batch)
        waiting, self._waiting = self._waiting, []
        self._has_begun |= bool(waiting)
        found = []
        if waiting:
            firsts = [each[0] if each else None for each in scored]
            firsts += [None] * (len(probe.heads) - len(firsts))
            chunk = next(probe.chunks())
            sources = [
                _mask_source(chunk, *pair) for pair in zip(probe.heads, firsts, strict=False)
            ]
            found = [_described(*each, probe.heads, sources) for each in waiting]
            is_plain = not (self.sample and self.sample.is_weighted) and len(objectives) == 1
            if is_first and is_plain and firsts[0] and len(probe.heads) == 1:
                _add_scores(found[0], firsts[0], objectives[0], step)
                if _is_bare_entropy(probe.heads[0], objectives[0]):
                    found[0].left_out = None  # A trial would compile kernels for its shapes.
        return found, not (self.sample and self.sample.wants_inputs)


def _described(
    batch: Batch,
    has_inputs: bool,
    has_images: bool,
    heads: Sequence[KerasHead],
    sources: list[int | None],
) -> TargetBatch:
    inputs = inputs_of(batch)
    places = [at for at, each in enumerate(inputs) if each is not None and each.dtype.kind != "b"]
    arrays = [each for at, each in enumerate(inputs) if each is not None and at in places]
    paths = ["/".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(batch.x)]
    masks = []
    for source in sources:
        if source is not None and not (0 <= source < len(inputs) and inputs[source] is not None):
            return TargetBatch(arrays if has_inputs else None, [])  # What counts is unknown.
        masks.append(None if source is None else _not_zero(inputs[source]))
    targets = targets_of(batch, heads, masks) if numeric(batch.y) else []
    fills_in = len(inputs) == len(arrays) == len(targets) == 1 and _fills_in(arrays[0], targets[0])
    return TargetBatch(
        arrays if has_inputs else None,
        targets,
        declared=Declared(vocabulary=targets[0].classes if fills_in else 0),
        has_images=has_images,
        names=[paths[at] for at in places],
    )


def _fills_in(tokens: np.ndarray, targets: Targets) -> bool:
    """Whether the loss counts a few scattered tokens that are like the others, as a masked
    language model's does, and they are not masked. An autoencoder counts all of some values."""
    counted = targets.counted
    if not (tokens.ndim == 2 and tokens.shape == counted.shape and 0 < counted.mean() < 0.5):
        return False
    if (tokens != targets.values)[counted].any():
        return False
    stretches = (np.diff(counted.astype(np.int8), prepend=0) > 0).sum(axis=1)
    are_ordinary = np.isin(tokens[counted], tokens[~counted]).mean() > 0.5
    return bool(are_ordinary and (stretches > 1).mean() > _SCATTERED)


def _mask_source(chunk: Batch, head: KerasHead, scored: Scored | None) -> int | None:
    """The input whose zeros Keras masks in this output; None if there is no mask, and -1 if that
    has another source. The probe's first chunk shows it."""
    if scored is None or (keep := scored.keep) is None:
        return None
    weights = head.weights(chunk.sample_weight)
    candidates: list[tuple[int | None, np.ndarray]] = []
    if isinstance(weights, np.ndarray):
        weights = weights[..., 0] if weights.ndim > 1 and weights.shape[-1] == 1 else weights
        candidates.append((None, weights != 0))
    for place, array in reversed(list(enumerate(inputs_of(chunk)))):
        if array is not None and array.ndim in (2, 3):
            flags = _not_zero(array)
            if isinstance(weights, np.ndarray) and weights.shape == flags.shape[: weights.ndim]:
                flags = (flags.T & (weights != 0).T).T
            candidates.append((place, flags))
    fitting = (
        place
        for place, flags in candidates
        if any(np.array_equal(each, keep) for each in _parts_like(flags, keep))
    )
    return next(fitting, -1)


def _parts_like(flags: np.ndarray, keep: np.ndarray) -> Iterator[np.ndarray]:
    """Of many scores the probe keeps the first rows, and of those every so many positions."""
    yield (rows := flags[: len(keep)])
    if rows.ndim == keep.ndim == 2:
        yield from (rows[:, ::stride] for stride in range(3, rows.shape[1] // keep.shape[1] + 3, 2))


def _not_zero(array: Any) -> np.ndarray:
    return np.asarray((array != 0).any(axis=2) if array.ndim == 3 else array != 0)


def _add_scores(batch: TargetBatch, scored: Scored, objective: Objective, step: int) -> None:
    """The probe's scores show what the loss of the next step should be."""
    if len(batch.targets) != 1 or not (classes := batch.targets[0].classes):
        return
    scores, wanted = scored.scores, np.asarray(scored.targets)
    labels = wanted.argmax(axis=-1) if wanted.size == scores.size else wanted
    if labels.size * classes != scores.size:
        return
    labels = labels.reshape(scores.shape[:-1]).astype(np.intp)
    counted = (labels >= 0) & (labels < classes)
    if scored.keep is not None:
        counted = (counted.T & scored.keep.T).T
    if len(places := np.flatnonzero(counted)[: max(_SAMPLE // classes, 4)]):
        batch.step = step + 1
        batch.rows = entropy.Rows(scores.reshape(-1, classes)[places], labels.ravel()[places])
        few = [np.array(a[:2, :2] if scores.ndim > 2 else a[:2]) for a in (scores, wanted)]
        loss = lenient(objective.loss)
        batch.left_out = functools.partial(entropy.labels_left_out, loss, few[0], few[1])


def _is_bare_entropy(head: KerasHead, objective: Objective) -> bool:
    name = objective.loss_name.lower().replace("_", "")
    if not (is_stock(head.loss) and name.endswith("categoricalcrossentropy")):
        return False
    return not (isinstance(head.loss, keras.Loss) and head.loss.get_config().get("label_smoothing"))


def _copied(leaf: Any) -> np.ndarray | None:
    """None stands for an array that is of no use to the audit."""
    is_kept = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf" and 0 < leaf.ndim < 4
    return np.array(leaf) if is_kept and np.size(leaf) <= MOST_KEPT else None
