"""Turns a model's targets into classes."""

import numpy as np

TASKS = ("binary", "multiclass", "multilabel", "regression")
QUANTILES = 10
UNKNOWN = -1


def single_labels(targets: np.ndarray, task: str | None) -> np.ndarray | None:
    """Gives a class index for each example, or None if the examples have no single label.

    Where `task` is a classification, an example whose label is not known gets `UNKNOWN`.
    """
    if sum(size > 1 for size in targets.shape[1:]) > 1 or not targets.size:
        return None
    columns = targets.reshape(len(targets), -1)
    numeric = targets.dtype.kind not in "OSU"
    if numeric and not np.isfinite(columns).all():
        return None
    missing = np.zeros(columns.shape, bool)
    if numeric and task not in (None, "regression"):
        if task != "multiclass" and is_hinge(columns):
            columns = columns > 0
        missing = columns < 0 if task == "multiclass" else columns == UNKNOWN
    if columns.shape[1] > 1:
        labels = _one_class_each(columns, missing, task) if numeric else None
    else:
        labels = np.full(len(columns), UNKNOWN)
        labels[~missing[:, 0]] = _value_classes(columns[~missing], task)
    return labels if labels is not None and (labels != UNKNOWN).any() else None


def guess_task(targets: np.ndarray, scores: np.ndarray, activation: str) -> str:
    """Guesses the task from the data, for an output whose loss does not show it."""
    if targets.dtype.kind in "OSU":
        return "regression"
    if targets.size != scores.size:
        classes = scores.shape[-1]
        fits = targets.size * classes == scores.size and (targets == np.round(targets)).all()
        return "multiclass" if fits and targets.max() < classes else "regression"
    single = scores.ndim == 1 or scores.shape[-1] == 1
    sums = targets.reshape(scores.shape).clip(0).sum(axis=-1)
    # Targets such as -1 or 0.9 are labels only for an output that gives probabilities.
    if activation == "softmax" and not single and _are_about_one(sums[sums > 0]):
        return "multiclass"
    plain = np.isin(targets, (0, 1)).all()
    if not (plain or (activation == "sigmoid" and are_yes_or_no(targets))):
        return "regression"
    if single:
        return "binary"
    return "multiclass" if (sums == 1).all() and activation != "sigmoid" else "multilabel"


def are_yes_or_no(targets: np.ndarray) -> bool:
    """Whether, besides -1 and NaN, there is at most one value below a half and one above it.

    That holds for 0 and 1 and for their smoothed forms, but not for pixel intensities.
    """
    values = np.unique(targets[np.isfinite(targets) & (targets != UNKNOWN)])
    no, yes = ((values >= 0) & (values < 0.5)).sum(), ((values > 0.5) & (values <= 1)).sum()
    return bool(no <= 1 and yes <= 1 and no + yes == len(values))


def is_hinge(targets: np.ndarray) -> bool:
    """Whether all targets are -1 or +1, so that -1 means "no" and not "unknown"."""
    return bool(((np.abs(targets) == 1) | np.isnan(targets)).all())


def yes_or_no(targets: np.ndarray, hinge: bool) -> np.ndarray:
    """Gives 1, 0 or `UNKNOWN` for each of the targets, which must pass `are_yes_or_no`."""
    known = np.isfinite(targets) & (hinge | (targets != UNKNOWN))
    return np.where(known, targets > 0.5, np.int8(UNKNOWN))


def row_classes(rows: np.ndarray) -> np.ndarray:
    """Gives the class with the largest share in each row, or `UNKNOWN` for a tie."""
    largest = rows.max(axis=1, keepdims=True)
    clear = (largest[:, 0] > 0) & ((rows == largest).sum(axis=1) == 1)
    return np.where(clear, rows.argmax(axis=1), UNKNOWN)


def _value_classes(values: np.ndarray, task: str | None) -> np.ndarray:
    """Numbers that take many values are cut into `QUANTILES` classes of equal size."""
    distinct, classes = np.unique(values, return_inverse=True)
    counted = task == "multiclass" or (task is None and values.dtype.kind != "f")
    if len(distinct) <= QUANTILES or counted or values.dtype.kind in "OSU":
        return classes
    edges = np.quantile(values.astype(np.float64), np.arange(1, QUANTILES) / QUANTILES)
    return np.searchsorted(edges, values, side="right")


def _one_class_each(rows: np.ndarray, missing: np.ndarray, task: str | None) -> np.ndarray | None:
    """Reads one-hot rows, or soft ones where the task says that they are classes."""
    rows, partial = np.where(missing, 0, rows), missing.any(axis=1)
    sums = rows.sum(axis=1)
    distributions = (rows >= 0).all() and _are_about_one(sums[~partial | (sums > 0)])
    if task == "multiclass":
        return row_classes(rows) if distributions else None
    one_hot = distributions and np.isin(rows, (0, 1)).all()
    return np.where(partial, UNKNOWN, rows.argmax(axis=1)) if one_hot else None


def _are_about_one(sums: np.ndarray) -> bool:
    return np.allclose(sums, 1, atol=1e-2)
