"""One run as a row of the table of runs, in the dashboard and in the report."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tb_layerstats.comparison.goals import goal_of
from tb_layerstats.stats.catalog import LOGS
from tb_layerstats.storage.history import History

RECENT_LOSS = "recent loss"
SETTINGS = {
    "learning_rate": "Peak rate",
    "batch_size": "Batch size",
    "optimizer": "Optimizer",
    "parameters": "Parameters",
}
_POINTS, _RECENT_STEPS = 60, 100
_LEAST_DIGITS, _MOST_DIGITS = 4, 17


class Metric(NamedTuple):
    final: float
    """It may be NaN or infinite."""
    best: float
    """NaN where the name does not say which way is better."""
    goal: str
    """"min", "max" or empty."""


def settings_of(history: History) -> dict[str, float | str]:
    """Returns the values of those `SETTINGS` that the run has recorded."""
    rates = np.r_[history.trace.rows["learning_rate"], history.built_in("learning_rate").ravel()]
    rates = rates[np.isfinite(rates)]
    # A variable may have been added or replaced since an earlier record.
    tensors = history.records[-1].layout.tensors if history.records else ()
    found: dict[str, float | str] = {
        "learning_rate": float(f"{rates.max():.6g}") if len(rates) else "",
        "batch_size": next((m.batch_size for m in history.moments if m.batch_size), ""),
        "optimizer": next((m.optimizer for m in history.moments[::-1] if m.optimizer), ""),
        "parameters": sum(math.prod(t.shape) for t in tensors if t.role == "weight") or "",
    }
    return {name: value for name, value in found.items() if value != ""}


def setting_texts(values: Iterable[float | str]) -> list[str]:
    """Writes one setting's values with as many digits as it takes to tell them apart."""
    column = list(values)
    for digits in range(_LEAST_DIGITS, _MOST_DIGITS + 1):
        texts = [_setting_text(value, digits) for value in column]
        numbers = {v: text for v, text in zip(column, texts, strict=True) if not isinstance(v, str)}
        if len(set(numbers.values())) == len(numbers):
            break
    return texts


def _setting_text(value: float | str, digits: int) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if float(value).is_integer() else f"{value:.{digits}g}"


def metrics_of(history: History) -> dict[str, Metric]:
    """What training logged, and the trace's mean loss over recent steps."""
    metrics = {}
    losses = history.trace.rows["loss"][history.trace.has("loss")].astype(np.float64)
    if len(losses):
        width = min(_RECENT_STEPS, max(len(losses) // 10, 1))
        with np.errstate(all="ignore"):
            means = losses[len(losses) % width :].reshape(-1, width).mean(axis=1)
        metrics[RECENT_LOSS] = _metric(means, "min")
    for statistic in dict.fromkeys([*history.statistics, *history.logs]):
        name = statistic.removeprefix(LOGS)
        if name != statistic and name not in ("learning_rate", "lr"):
            _, values = history.logged(statistic)
            if len(values):
                metrics[name] = _metric(values, goal_of(name))
    return metrics


def _metric(values: np.ndarray, goal: str) -> Metric:
    known = values[np.isfinite(values)]
    best = (known.min() if goal == "min" else known.max()) if goal and len(known) else math.nan
    return Metric(float(values[-1]), float(best), goal)


def loss_outline(history: History) -> tuple[np.ndarray, np.ndarray]:
    """A few steps, each with the mean loss since the one before, or NaN if that is not finite."""
    steps, losses = history.losses()
    if not len(steps):
        return steps, losses
    edges = np.unique(np.linspace(0, len(steps), _POINTS + 1).round().astype(np.intp))
    with np.errstate(all="ignore"):
        means = np.add.reduceat(losses, edges[:-1]) / np.diff(edges)
    return steps[edges[1:] - 1], np.where(np.isfinite(means), means, np.nan)
