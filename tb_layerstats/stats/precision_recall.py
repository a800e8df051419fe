"""Precision-recall curves and average precision, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tb_layerstats.stats import labels

EXACT_SCORES = 10_000_000
MAX_CLASSES = 8192
THRESHOLDS = 201
RECALLS = np.linspace(0, 1, 201)
_SAMPLED_SCORES = 1 << 23
_LARGEST_SAMPLE = 1 << 16
_COLUMNS_AT_ONCE = 24


@dataclass(frozen=True)
class Curve:
    label: int
    average_precision: float
    base_rate: float
    precisions: np.ndarray
    """The precision at the first threshold that reaches each of `RECALLS`."""
    positives: np.ndarray
    negatives: np.ndarray
    """This and `positives` count examples by probability, in `THRESHOLDS` bins."""


class _Tally(NamedTuple):
    """Scores in rising order."""

    scores: np.ndarray
    counts: np.ndarray | None = None
    """How many examples each score stands for. None means one each."""

    def at_least(self, thresholds: np.ndarray) -> np.ndarray:
        """Counts, for each threshold, the examples whose score reaches it."""
        below = self.scores.searchsorted(thresholds)
        if self.counts is None:
            return len(self.scores) - below
        return np.append(self.counts[::-1].cumsum()[::-1], 0)[below]


class PrecisionRecall:
    """Collects one output's scores. It is exact up to `EXACT_SCORES`, and then keeps samples.

    `logits=None` lets the first batch decide: scores outside [0, 1] are logits.
    """

    def __init__(self, task: str, logits: bool | None, ignored_class: int | None = None) -> None:
        self._task, self._logits, self._ignored = task, logits, ignored_class
        self._exact: list[tuple[np.ndarray, ...]] = []
        """The truth and scores of each batch, with examples in rows and classes in columns."""
        self._samples: list[tuple[_Sample, _Sample]] = []
        self._random = np.random.default_rng(0)
        self._scores = 0
        self._usable = True
        self._raw_logits = False
        self._target_values = np.empty(0, np.float32)
        self._examples_with_a_yes = 0
        self.examples = 0
        self.notes: list[str] = []
        """Sentences that say why the result is absent. They are complete after `curves`."""

    def add(self, targets: np.ndarray, scores: np.ndarray, keep: np.ndarray | None = None) -> None:
        """`keep` is false at masked positions; it covers the leading axes of `scores`."""
        if not self._usable:
            return
        if scores.ndim == 1 or (self._task == "binary" and targets.size == scores.size):
            scores = scores[..., None]
        leading, classes = scores.shape[:-1], scores.shape[-1]
        scores = scores.reshape(-1, classes)
        if targets.dtype.kind in "OSU" or targets.size not in (scores.size, len(scores)):
            return self._give_up("the targets are not one number for each score or each example")
        if not scores.size:
            return
        rows = np.isfinite(scores.max(axis=1))  # A class that is masked with −inf ranks last.
        if keep is not None and keep.shape == leading[: keep.ndim]:
            rows &= np.repeat(keep.ravel(), len(rows) // keep.size)
        truth = self._truth(targets.reshape(len(scores), -1)[rows], classes)
        if truth is None:
            return self._give_up(
                "the targets are neither classes nor smoothed classes. If they are quantities, "
                'pass task="regression"'
            )
        known = (truth != labels.UNKNOWN).any(axis=1)
        rows[rows] = known
        first = int(self._task == "binary" and classes == 2)
        truth, scores = truth[known, first:], self._ranked_by(scores[rows])[:, first:]
        self._exact.append((truth, scores))
        self.examples += len(truth)
        self._examples_with_a_yes += int((truth == 1).any(axis=1).sum())
        self._scores += scores.size
        if self._scores > EXACT_SCORES:
            self._summarise()

    def curves(self) -> list[Curve]:
        """Gives a curve for each class with a positive example. If none has, `notes` says why."""
        curves = [self._curve(*each) for each in self._tallies()]
        if self._usable and not curves:
            self._give_up("no example has both a positive label and finite scores")
        return curves

    def _give_up(self, reason: str) -> None:
        self._usable, self._exact, self._samples = False, [], []
        self.notes.append(f"Precision-recall is absent: {reason}.")

    def _truth(self, targets: np.ndarray, classes: int) -> np.ndarray | None:
        """Gives 1, 0 or `UNKNOWN` for each example and class; None if these are no labels."""
        if targets.shape[1] != classes:
            indices = np.where(np.isfinite(targets), targets, np.int8(labels.UNKNOWN))
            if (indices % 1).any():
                return None
        elif self._task == "multiclass" and classes > 1:
            indices = labels.row_classes(targets)[:, None]
        else:
            return self._independent_truth(targets.astype(np.float32))
        known = (indices >= 0) & (indices < classes) & (indices != self._ignored)
        return np.where(known, indices == np.arange(classes), np.int8(labels.UNKNOWN))

    def _independent_truth(self, targets: np.ndarray) -> np.ndarray | None:
        """What a target means depends on all the values so far, and not on its batch alone."""
        was_hinge = labels.is_hinge(self._target_values)
        self._target_values = np.union1d(self._target_values, targets)
        if not labels.are_yes_or_no(self._target_values):
            return None
        hinge = labels.is_hinge(self._target_values)
        if was_hinge and not hinge:  # Each earlier "no" was a -1, which turns out to be "unknown".
            self.examples = self._examples_with_a_yes
            for truth, _ in self._exact:
                truth[truth == 0] = labels.UNKNOWN
            for _, negatives in self._samples:
                negatives.clear()
        return labels.yes_or_no(targets, hinge)

    def _ranked_by(self, scores: np.ndarray) -> np.ndarray:
        if self._logits is None and scores.size:
            self._logits = bool(scores.min() < 0 or scores.max() > 1)
        # A sigmoid keeps the order, so those logits stay as they are: it would only add ties.
        independent = self._task == "multilabel" or scores.shape[1] == 1
        self._raw_logits = bool(self._logits) and independent
        if self._logits and not independent:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=np.float64)
            scores /= scores.sum(axis=1, keepdims=True)
        return scores

    def _summarise(self) -> None:
        classes = self._exact[0][1].shape[1]
        if classes > MAX_CLASSES:
            return self._give_up(
                f"beyond {EXACT_SCORES:,} scores, it can follow at most {MAX_CLASSES:,} classes"
            )
        if not self._samples:
            size = min(_SAMPLED_SCORES // (2 * classes), _LARGEST_SAMPLE)
            self._samples = [(_Sample(size, True), _Sample(size, False)) for _ in range(classes)]
        for (positives, negatives), (yes, no) in zip(self._samples, self._columns(), strict=True):
            positives.add(yes, self._random)
            negatives.add(no, self._random)
        self._exact, self._scores = [], 0

    def _columns(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each class, the scores of the positives and negatives that are held exactly."""
        if self._exact:
            self._exact = [tuple(map(np.concatenate, zip(*self._exact, strict=True)))]
            truth, scores = self._exact[0]
            # One column at a time would fetch a line of the cache for every score.
            for start in range(0, scores.shape[1], _COLUMNS_AT_ONCE):
                part = slice(start, start + _COLUMNS_AT_ONCE)
                answers, columns = (each[:, part].copy().T.copy() for each in (truth, scores))
                for column, yes, no in zip(columns, answers == 1, answers == 0, strict=True):
                    yield column[yes], column[no]

    def _tallies(self) -> Iterator[tuple[int, _Tally, _Tally]]:
        """Each class that has a positive example, with its positives and its negatives."""
        if self._samples and self._exact:
            self._summarise()
        for label, (positives, negatives) in enumerate(self._samples):
            if len(positives.scores):
                yield label, positives.tally(), negatives.tally()
        for label, (yes, no) in enumerate(self._columns()):
            if len(yes):
                yield label, _Tally(np.sort(yes)), _Tally(np.sort(no))

    def _curve(self, label: int, yes: _Tally, no: _Tally) -> Curve:
        """Average precision is Σ (R_n − R_n−1) P_n over the distinct scores, as in scikit-learn.

        Tied positives share one precision, so that is the mean of each positive's precision.
        """
        true = yes.at_least(yes.scores)
        precision, total = true / (true + no.at_least(yes.scores)), true.item(0)
        positives = threshold_counts(self._probabilities(yes.scores), yes.counts)
        negatives = threshold_counts(self._probabilities(no.scores), no.counts)
        summed = precision if yes.counts is None else precision * yes.counts
        return Curve(
            label,
            average_precision=float(summed.sum() / total),
            base_rate=float(total / (total + negatives.sum())),
            precisions=precision[::-1][(true[::-1] / total).searchsorted(RECALLS)],
            positives=positives,
            negatives=negatives,
        )

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(scores / 2) if self._raw_logits else scores


class _Sample:
    """Stands for any number of scores with at most `size` of them.

    The scores are sorted and cut into runs, and one drawn at random stands for each run. Only
    ranks are used, so scale, offset and ties do not matter. As the draws are unbiased, their
    errors do not pile up when samples are merged.
    """

    def __init__(self, size: int, positives: bool) -> None:
        self._size, self._positives = size, positives
        self.clear()

    def clear(self) -> None:
        self._total, self.scores = 0, np.empty(0)

    @property
    def counts(self) -> np.ndarray:
        """How many scores each of `scores` stands for."""
        return self._runs(self._total)

    def tally(self) -> _Tally:
        return _Tally(self.scores[::-1], self.counts[::-1])

    def add(self, scores: np.ndarray, random: np.random.Generator) -> None:
        runs = self._runs(len(scores))
        drawn = np.sort(scores)[::-1][_one_rank_in_each(runs, random)]
        merged, counts = np.append(self.scores, drawn), np.append(self.counts, runs)
        order = np.argsort(-merged, kind="stable")
        self._total += len(scores)
        ranks = _one_rank_in_each(self.counts, random)
        self.scores = merged[order[np.searchsorted(counts[order].cumsum(), ranks, side="right")]]

    def _runs(self, total: int) -> np.ndarray:
        """Runs are shortest among the highest scores, where one example moves precision most."""
        if total <= self._size:
            return np.ones(total, np.int64)
        shares, extra = np.arange(self._size + 1) / self._size, total - self._size
        # Every positive adds alike to the average. A negative counts in proportion to its rank.
        ends = extra * shares**2 if self._positives else (extra + 1) ** shares - 1
        return 1 + np.diff(np.rint(ends).astype(np.int64))


def _one_rank_in_each(runs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """All runs share one random offset, or some scores would be drawn twice and seem tied."""
    return runs.cumsum() - 1 - (random.random() * runs).astype(np.int64)


def macro_average(curves: list[Curve]) -> float:
    return float(np.mean([curve.average_precision for curve in curves]))


def threshold_counts(probabilities: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    bins = np.multiply(probabilities, THRESHOLDS - 1, dtype=np.float64)
    np.minimum(np.maximum(bins, 0, out=bins), THRESHOLDS - 1, out=bins)
    return np.bincount(bins.astype(np.intp), weights, THRESHOLDS)


def dashboard_curve(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """The rows that TensorBoard's PR dashboard reads: TP, FP, TN, FN, precision and recall."""
    true, false = positives[::-1].cumsum()[::-1], negatives[::-1].cumsum()[::-1]
    precision, recall = true / np.maximum(true + false, 1), true / max(true[0], 1)
    return np.array([true, false, false[0] - false, true[0] - true, precision, recall], np.float32)


def pooled(curves: list[Curve]) -> np.ndarray:
    """The dashboard's rows for these classes' examples taken together."""
    positives = np.sum([curve.positives for curve in curves], axis=0)
    return dashboard_curve(positives, np.sum([curve.negatives for curve in curves], axis=0))
