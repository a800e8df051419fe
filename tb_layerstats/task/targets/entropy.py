"""The baseline of a cross-entropy from the labels alone, and whether a loss is a cross-entropy.

The baseline is used only if training's first losses are the model's own cross-entropy, as a mean or
a sum, to within 5% and the error of sampling. On English text with 50,000 tokens, 16,000 labels
give it within about 1%.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tb_layerstats.task.losses import Loss

FEWEST_LABELS = 256
_RESIDUAL = 0.03
"""A gradient in bfloat16 is that of a cross-entropy to within this share."""
_MOST_COLUMNS = 512


class Rows(NamedTuple):
    """A few positions that the loss counts, with the classes on the last axis."""

    scores: np.ndarray
    labels: np.ndarray
    gradient: np.ndarray | None = None
    """That of the loss at the scores."""


def entropy(counts: np.ndarray) -> float:
    """The estimator of Chao, Wang and Jost (2013), which allows for classes that were not seen.

    The entropy of the seen shares themselves is a tenth too low for a language model's first
    batches.
    """
    counts, total = counts[counts > 0], int(counts.sum())
    harmonic = np.concatenate([[0, 0], np.cumsum(1 / np.arange(1, total))])
    seen = float(counts @ (harmonic[total] - harmonic[counts])) / total
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    if once < 2 and not (once and twice):
        return seen
    share = twice / (total - 1) / once if twice else 1 / (total - 1) / (once - 1)
    rate = (total - 0.5) * math.log1p(2 * share)
    # Their series is e^x E₁(x), the integral of exp(-xu) / (1 + u), taken here over ln u.
    u = np.exp(np.arange(-25, 25, 0.25))
    return seen + once / total * float((np.exp(-rate * u) * u / (1 + u)).sum()) / 4


def constant_loss(labels: np.ndarray, classes: int, smoothing: float) -> tuple[float, float]:
    """The least cross-entropy of one answer for all, and how far off that may be.

    The error is two standard errors, and twice what the estimate gains from half of the labels to
    all. That grows where too few classes were seen, and where the data is not shuffled.
    """
    counts, most = np.bincount(labels, minlength=classes), math.log(classes)
    value = min(entropy(counts), most)
    halves = [min(entropy(np.bincount(half)), most) for half in np.array_split(labels, 2)]
    shares = counts / len(labels)
    error = 2 * np.log(shares[labels]).std() / math.sqrt(len(labels))
    error = math.hypot(error, 2 * (value - np.mean(halves)))
    if smoothing:
        mixed, seen = (1 - smoothing) * shares + smoothing / classes, shares[counts > 0]
        gain = (1 - smoothing) * (seen @ np.log(seen)) - mixed @ np.log(mixed) - smoothing * most
        # Mixing gains less than it seems to, as far as classes have not been seen.
        unseen = (counts == 1).sum() / len(labels)
        value = min((1 - smoothing) * value + smoothing * most + gain * (1 - unseen / 2), most)
        error = math.hypot(error, gain * unseen / 2)
    return float(value), float(error)


def cross_entropies(rows: Rows, smoothing: float) -> np.ndarray:
    logs = _log_shares(rows.scores)
    own = -logs[np.arange(len(logs)), rows.labels]
    return np.asarray((1 - smoothing) * own - smoothing * logs.mean(axis=1) if smoothing else own)


def smoothing_of(samples: Sequence[Rows]) -> float:
    """The label smoothing of the loss; NaN unless it is a cross-entropy with equal weights.

    At the logits, such a loss has the gradient w (p - smoothing / classes) for each wrong class.
    """
    found = []
    for scores, labels, gradient in samples:
        if not np.isfinite(scores).all() or scores.min() <= -1e4:  # A mask helps any answer.
            return math.nan
        if gradient is None:
            continue
        shares, classes = np.exp(_log_shares(scores)), scores.shape[1]
        slopes = gradient * (scores if _are_shares(scores) else 1)
        slopes = slopes - shares * slopes.sum(axis=1, keepdims=True)
        wrong = labels[:, None] != np.arange(classes)
        shares, slopes, wrong = (each[:, :_MOST_COLUMNS] for each in (shares, slopes, wrong))
        kept, errors = wrong, slopes
        for _ in range(3):  # Mixup gives an example a second class, which lies off the line.
            second = np.where(wrong, errors, np.inf).argmin(axis=1)
            kept = wrong & ((second[:, None] != np.arange(wrong.shape[1])) | (classes < 4))
            weight, offset = _line(shares[kept], slopes[kept])
            errors = slopes - weight * shares - np.nan_to_num(offset)
        if not (weight > 0 and _size(errors[kept]) <= _RESIDUAL * weight * _size(shares[kept])):
            return math.nan
        found += [] if math.isnan(offset) else [-offset * classes / weight]
    smoothing = float(np.median(found or [0]))
    return math.nan if not -0.05 < smoothing < 0.5 else smoothing * (smoothing > 0.005)


def labels_left_out(
    loss: Loss, outputs: np.ndarray, targets: np.ndarray, commonest: int
) -> tuple[int, ...] | None:
    """Tries a loss on made-up values. None unless it is a plain cross-entropy of such outputs.

    A loss of the user's own may leave out the commonest label, which is then padding.
    """
    classes, random = outputs.shape[-1], np.random.default_rng(0)
    scores = random.random((outputs.size // classes, classes), np.float32)
    labels = (commonest + np.arange(len(scores)) % 2) % classes
    # An easy position tells a focal loss from a plain one.
    scores[np.arange(len(scores)), labels] += math.log(classes) - 3 * (labels == commonest)
    own = cross_entropies(Rows(scores, labels), 0)
    if _are_shares(outputs.reshape(scores.shape)):
        scores = np.exp(_log_shares(scores))
    is_dense = targets.size == outputs.size
    wanted = labels[:, None] == np.arange(classes) if is_dense else labels
    value = loss(
        *(a.reshape(b.shape).astype(b.dtype) for a, b in ((scores, outputs), (wanted, targets)))
    )
    others = own[labels != commonest]
    if math.isclose(value, own.mean(), rel_tol=0.01):
        return ()
    means = others.sum() / max(len(others), 1), others.sum() / len(own)
    return (commonest,) if any(math.isclose(value, m, rel_tol=0.01) for m in means) else None


def _line(shares: np.ndarray, slopes: np.ndarray) -> tuple[float, float]:
    """The weight and the offset that fit best. Even shares fit any offset, so then it is NaN."""
    x, y = shares.astype(np.float64), slopes.astype(np.float64)
    if len(x) < 3 or x.std() <= 0.02 * x.mean():
        return float(y.mean() / x.mean()), math.nan
    weight = float((x - x.mean()) @ y / len(x) / x.var())
    return weight, float(y.mean() - weight * x.mean())


def _log_shares(scores: np.ndarray) -> np.ndarray:
    """Of logits, of probabilities, or of their logarithms."""
    if _are_shares(scores):
        return np.asarray(np.log(np.maximum(scores, 1e-30)))
    lowered = scores - scores.max(axis=1, keepdims=True)
    return np.asarray(lowered - np.log(np.exp(lowered).sum(axis=1, keepdims=True)))


def _are_shares(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02))


def _size(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))
