"""Counts how the examples and the batches of streams repeat each other.

The share of validation that chance would put among n distinct examples of training is 1 − exp(−rn),
where r is the `near_rate` of the first 1,024. If 16 of training's examples repeat, it is at most
twice the share of those that do.

A pass is validation if it has training's loss, is followed by a log named `val_…`, or a trainer
says so. The one that shares least is judged, and any other evaluation can clear it. Without such a
name, a pass over the whole training set is not judged if it is made once or logged as `train…`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tb_layerstats.task import fingerprints
from tb_layerstats.task.fingerprints import TARGETS, Arrays, HashedBatch, SeenBatches, mixed
from tb_layerstats.task.summary import Batches, Overlap

TRAINING_EXAMPLES, TRAINING_BATCHES = 1 << 14, 512
PASS_EXAMPLES, PASS_BATCHES = 1 << 13, 128
FEWEST = 8
"""Fewer examples, or batches, show no pattern."""
_NEAR = 2
"""Another category changes two values of a one-hot feature."""
_MANY_ROWS = 256
"""Among so many rows, the values of a category would repeat."""
_MOST_SETS = 3
"""In a pass of so few batches, each may be a whole set: training's, validation's or the test's."""
_ALL = 0.95
"""A pass that shares this much with training holds nothing else."""
_FAR_FEWER = 0.25
"""Sampling does not take a count down to this share of what is expected."""
_MOST = 0.8
"""This share of a pattern counts as all of it, as an epoch's end or a sample may break it."""


@dataclass(eq=False)
class Pass:
    """One pass of evaluation, the first time that the program makes it."""

    seen: SeenBatches
    is_validation: bool = False
    """The program has called it that, or has computed training's loss on it."""
    is_scored: bool = False
    is_declared: bool = False
    """It is one set of validation, with any mask among its parts, whatever its batches are like."""
    is_routine: bool = False
    """It comes with nearly every step. If it has training's examples, it is a part of the step."""
    is_once: bool = False
    is_logged_as_training: bool = False
    """Neither holds of a pass that the program has called validation."""
    trained_before: int = 0
    """The examples of training that had been hashed when it began."""
    offered: int = 0
    """All its examples, also those in batches that were passed over."""
    obstacle: str = ""
    """See `Overlap.obstacle`."""

    @classmethod
    def of(cls, arrays: Arrays, is_declared: bool = False) -> "Pass":
        seen = SeenBatches(arrays, PASS_EXAMPLES, PASS_BATCHES)
        return cls(seen, is_validation=is_declared, is_declared=is_declared)


class TrainingExamples:
    """The first examples of training, against which everything else is compared."""

    def __init__(self, seen: SeenBatches) -> None:
        self.seen = seen
        self._keys: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}
        self._near: dict[tuple, float] = {}
        self._overlaps: dict[Pass, tuple[tuple, Overlap]] = {}
        self._batches = Batches()
        self._length = 0

    @classmethod
    def of(cls, arrays: Arrays, most: int = TRAINING_EXAMPLES) -> "TrainingExamples":
        return cls(SeenBatches(arrays, most, TRAINING_BATCHES, keeps_rows=True))

    def batch_hashes(self) -> np.ndarray:
        """One for each of the first batches, in which the order of its examples counts."""
        heads = map(_head, self.seen.batches()[: 2 * fingerprints.FIRST_BATCHES])
        return np.array([mixed(head + np.arange(len(head))).sum() for head in heads], np.int64)

    def batches(self) -> Batches:
        if self._batches.count != self.seen.length:
            batches = self.seen.batches()
            first = np.sort(_head(batches[0]))
            self._batches = Batches(
                len(batches),
                max(batch.size for batch in batches),
                len(np.unique(first)),
                all(np.array_equal(np.sort(_head(batch)), first) for batch in batches),
                _times_in_a_row(self.batch_hashes()),
            )
        return self._batches

    def overlap(self, passes: Sequence[Pass], trained: float, is_exact: bool) -> Overlap:
        """Of the validation pass that shares the least with training.

        Training has had no more than `trained` different examples. If that `is_exact`, it is not
        merely the sum over an unknown number of epochs.
        """
        found = {each: self._overlap_with(each) for each in passes if each.seen.count}
        found = {each: o for each, o in found.items() if not (each.is_routine and o.share > _MOST)}
        judged = [e for e in found if e.is_validation and not (e.obstacle or found[e].obstacle)]
        chosen = min(judged, key=lambda each: found[each].share, default=None)
        others = [o.share for each, o in found.items() if each is not chosen and o.examples]
        if chosen is None:
            obstacles = (e.obstacle or o.obstacle for e, o in found.items() if e.is_validation)
            obstacle = next(obstacles, "unnamed" if any(others) else "")
            return Overlap(obstacle=obstacle, least_share=min(others, default=math.nan))
        is_whole = self._has_come_round()
        return replace(
            found[chosen],
            least_share=min(others, default=math.nan),
            coverage=1.0 if is_whole else min(self.seen.count / max(trained, 1), 1.0),
            is_coverage_exact=is_exact or is_whole,
        )

    def _overlap_with(self, other: Pass) -> Overlap:
        flags = other.is_scored, other.is_once, other.is_logged_as_training
        state = self.seen.length, other.seen.length, flags
        if other not in self._overlaps or self._overlaps[other][0] != state:
            self._overlaps[other] = state, self._compared(other)
        return self._overlaps[other][1]

    def _compared(self, other: Pass) -> Overlap:
        ours, theirs = self.seen.batches(), other.seen.batches()
        if not (parts := _common_inputs([*ours, *theirs])):
            return Overlap(obstacle="inputs")
        known, counts = self._known(parts)
        keys, copies = np.unique(_keys(theirs, parts), return_counts=True)
        is_shared = np.isin(keys, known, assume_unique=True)
        is_single = (copies == 1) & np.isin(keys, known[counts == 1], assume_unique=True)
        shared = int(is_shared.sum())
        found = Overlap(
            int(copies.sum()),
            len(keys),
            int(copies[is_shared].sum()),
            shared,
            int(is_single.sum()),
            len(known),
            commonest=int(copies[is_shared].max(initial=0)),
        )
        if shared < FEWEST:
            return found
        if not other.is_declared and (obstacle := self._doubt(other, found)):
            return replace(found, obstacle=obstacle)
        if _came_later(_keys(ours, parts)[: other.trained_before], known, keys[is_shared]):
            return replace(found, obstacle="later")
        if _have_other_targets(ours, theirs, parts):
            return replace(found, obstacle="targets")
        chance = -math.expm1(-self._near_rate(parts) * len(known))
        # Short sentences have many neighbours. Training's own repeats show how often they recur.
        if (counts > 1).sum() >= 2 * FEWEST:
            chance = min(chance, 2 * float(counts[counts > 1].sum() / counts.sum()))
        return replace(found, chance=chance)

    def _doubt(self, other: Pass, found: Overlap) -> str:
        """Why a pass that has training's examples may be no validation, or more than that."""
        theirs, sizes = other.seen.batches(), {batch.size for batch in self.seen.batches()}
        # The pass holds the whole training set, to judge by the part of it that was taken.
        shared = found.shared_distinct * max(other.offered / other.seen.count, 1)
        holds_all = shared > _MOST * found.training_distinct
        if len({_head(batch).sum() for batch in theirs}) == 1 and theirs[0].size in sizes:
            return "batch" if holds_all or not self.batches().are_all_alike else ""
        may_be_sets = not other.is_scored or 1 < len(theirs) <= _MOST_SETS
        if holds_all and may_be_sets and found.share < _ALL:
            return "blend"
        is_training = holds_all and (other.is_once or other.is_logged_as_training)
        is_training = is_training or (other.is_logged_as_training and found.share >= _ALL)
        return "training" if is_training else ""

    def _known(self, parts: tuple[tuple[str, bool], ...]) -> tuple[np.ndarray, np.ndarray]:
        if self._length != self.seen.length:
            self._length, self._keys = self.seen.length, {}
        if parts not in self._keys:
            self._keys[parts] = np.unique(_keys(self.seen.batches(), parts), return_counts=True)
        return self._keys[parts]

    def _has_come_round(self) -> bool:
        """Whether the latest examples were nearly all known, so that there are hardly any more."""
        batches = self.seen.batches()
        if any(batch.count < batch.size for batch in batches):
            return False
        parts = _common_inputs(batches)
        _, firsts = np.unique(_keys(batches, parts), return_index=True)
        late = self.seen.count // 8
        return bool((firsts >= self.seen.count - late).sum() < late / 10)

    def _near_rate(self, parts: tuple[tuple[str, bool], ...]) -> float:
        rows = [self.seen.rows(name) for name, _ in parts]
        key = parts, len(rows[0])
        if key not in self._near:
            keys = _keys(self.seen.batches(), parts)[: len(rows[0])]
            _, distinct = np.unique(keys, return_index=True)
            self._near = {key: near_rate([each[distinct] for each in rows])}
        return self._near[key]


def near_rate(inputs: Sequence[np.ndarray]) -> float:
    """The share of the pairs of distinct examples that differ in just one feature.

    Examples that are equal by chance come with more that are nearly equal, whereas copies do not.
    That holds for independent features, and also for those that depend on each other.
    """
    bits = [each.view(np.int32) for each in inputs]
    bits = [np.ascontiguousarray(each[:, (each != each[0]).any(axis=0)]) for each in bits]
    count, most = len(bits[0]), max(sum(each.shape[1] for each in bits) // 2, 1)
    pairs = 0.5  # None in a sample does not mean none at all.
    # Only a category changes two values at once. Two measurements that differ are two features.
    has_measurements = count >= _MANY_ROWS and sum(map(_columns_without_repeats, bits)) > 1
    for row in range(1, 0 if has_measurements else count):
        gaps = np.array([(each[:row] != each[row]).sum(axis=1, dtype=np.int16) for each in bits])
        pairs += int(((gaps.max(axis=0) <= _NEAR) & (gaps.sum(axis=0) <= most)).sum())
    return min(pairs / max(math.comb(count, 2), 0.5), 1.0)


def _columns_without_repeats(rows: np.ndarray) -> int:
    ordered = np.sort(rows, axis=0)
    return int(((ordered[1:] != ordered[:-1]).mean(axis=0) >= _ALL).sum())


def alike_ranks(own: np.ndarray, others: Sequence[np.ndarray]) -> tuple[int, int]:
    """How many of the other ranks have our batches in our order, and how many were compared."""
    count = min(len(each) for each in (own, *others))
    if len(np.unique(own[:count])) < FEWEST // 2:  # All may well train on one graph, or one grid.
        return 0, count
    return sum(bool(np.mean(each[:count] == own[:count]) > _MOST) for each in others), count


def _times_in_a_row(hashes: np.ndarray) -> int:
    """How often each batch comes before the next does, or 1 if there is no such pattern."""
    runs = np.diff(np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1]]))
    if len(runs) < 3 or len(np.unique(hashes)) < 3:
        return 1
    usual = int(np.bincount(runs).argmax())
    # Shuffled batches, or those of a second epoch, may add to a run.
    return usual if np.mean(runs % usual == 0) >= _MOST else 1


def _common_inputs(batches: Sequence[HashedBatch]) -> tuple[tuple[str, bool], ...]:
    """The inputs that all batches have, and whether each is padded to several lengths."""
    names = functools.reduce(set.intersection, (set(batch.widths) for batch in batches))
    return tuple((name, _varies(batches, name)) for name in sorted(names - {TARGETS}))


def _varies(batches: Sequence[HashedBatch], name: str) -> bool:
    return len({batch.widths[name] for batch in batches}) > 1


def _keys(batches: Sequence[HashedBatch], parts: Sequence[tuple[str, bool]]) -> np.ndarray:
    keys = np.zeros(sum(batch.count for batch in batches), np.int64)
    for name, is_padded in parts:
        keys = mixed(keys + np.concatenate([b.hashes[name][:, int(is_padded)] for b in batches]))
    return keys


def _head(batch: HashedBatch) -> np.ndarray:
    """The exact hashes of the inputs of a batch's first examples."""
    inputs = (hashes for name, hashes in batch.hashes.items() if name != TARGETS)
    return sum((each[: fingerprints.HEAD, 0] for each in inputs), np.zeros(1, np.int64))


def _came_later(earlier: np.ndarray, known: np.ndarray, shared: np.ndarray) -> bool:
    """Whether training took up the `shared` examples only after it had validated on them.

    Of all that it has `known`, it had the `earlier` ones by then, and a leak would be among them.
    """
    expected = len(shared) * len(np.unique(earlier)) / len(known)
    return bool(expected >= FEWEST and np.isin(shared, earlier).sum() < _FAR_FEWER * expected)


def _have_other_targets(
    ours: Sequence[HashedBatch], theirs: Sequence[HashedBatch], parts: Sequence[tuple[str, bool]]
) -> bool:
    """Whether the shared inputs mostly ask for something else, such as held-out ratings."""
    ours, theirs = ([batch for batch in each if TARGETS in batch.widths] for each in (ours, theirs))
    if not (ours and theirs):
        return False
    whole = *parts, (TARGETS, _varies([*ours, *theirs], TARGETS))
    shared, alike = (np.isin(_keys(theirs, by), _keys(ours, by)).sum() for by in (parts, whole))
    return bool(shared >= FEWEST and alike < shared / 2)
