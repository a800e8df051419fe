"""Every recorded number, as one long table."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tb_layerstats.selection import Patterns
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logged import POINT
from tb_layerstats.storage.record import Layout, Record
from tb_layerstats.storage.subset import Subset
from tb_layerstats.storage.trace import ABSENT, STATISTICS

COLUMNS: dict[str, type] = {
    "run": object,
    "step": np.int64,
    "epoch": np.int64,
    "layer": object,
    "tensor": object,
    "statistic": object,
    "value": np.float64,
}


def read(
    logdir: str | os.PathLike[str],
    *,
    runs: Patterns = None,
    layers: Patterns = None,
    statistics: Patterns = None,
    trace: bool = False,
) -> dict[str, np.ndarray]:
    """Reads the statistics under `logdir`. Damaged data is skipped with a warning.

    A row takes 56 bytes, and what is not asked for takes no memory.

    Args:
        logdir: The `log_dir` of one run, or a folder above several.
        runs: Glob patterns on the runs' names, or on folders above them. By default, all runs,
            also those that a newer one has displaced, such as "earlier-1".
        layers: Patterns on "layer" or "layer/tensor", as for `include=`. "" is the whole model.
        statistics: Patterns on their names, such as `["grad_snr", "logs/*"]`.
        trace: Gives the trace in place of the measurements: every step's `loss`,
            `grad_global_norm` and `learning_rate`, and each layer's `grad_norm` around a leap.

    Returns:
        Columns of equal length, which `pandas.DataFrame` accepts: `run`, `step`, `epoch`, `layer`,
        `tensor`, `statistic` and `value`. Rows are ordered by run, step and forward order.
    """
    damaged = []

    def histories() -> Iterator[History]:
        for history in Subset(runs, layers, statistics, trace, earlier=True).load(logdir):
            damaged.append(History(history.run, [], history.notices))
            yield history

    rows = (part for history in histories() for part in parts_of(history))
    table = trace_table(histories()) if trace else table_of(rows)
    for history in damaged:
        history.warn_of_notices(stacklevel=2)
    return table


def nullable(values: np.ndarray) -> list[float | None]:
    """Prepares numbers for JSON, which lacks NaN and infinity, by putting None in their place."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


class Unmeasured(NamedTuple):
    """Logged numbers that are in no record, by rising step."""

    points: np.ndarray
    statistics: np.ndarray


def parts_of(history: History) -> Iterator[tuple[str, Record | Unmeasured]]:
    """The run's name with each record, and with what was logged before and after it."""
    logs = [history.logs_between_records(name) for name in history.logs]
    points = np.concatenate([np.empty(0, POINT), *logs])
    names = np.array(list(history.logs), object).repeat([len(each) for each in logs])
    order = np.argsort(points["step"], kind="stable")
    spans = np.split(order, np.searchsorted(points["step"][order], history.steps, "right"))
    for span, record in zip(spans, [*history.records, None], strict=True):
        if len(span):
            yield history.run, Unmeasured(points[span], names[span])
        if record:
            yield history.run, record


def table_of(records: Iterable[tuple[str, Record | Unmeasured]]) -> dict[str, np.ndarray]:
    """Takes each part with the name of its run."""
    packed = list(_packed(records))
    total = sum(len(each.values) for each in packed)
    # Text columns hold references, because fixed-width strings would take ten times the memory.
    table: dict[str, np.ndarray] = {name: np.empty(total, kind) for name, kind in COLUMNS.items()}
    names: dict[Layout, np.ndarray] = {}
    start = 0
    for run, step, epoch, layout, rows_of, values in packed:
        span = slice(start, start + len(values))
        start = span.stop
        table["run"][span].fill(run)
        table["step"][span], table["epoch"][span] = step, epoch
        if isinstance(rows_of, np.ndarray):
            table["layer"][span] = table["tensor"][span] = ""
            table["statistic"][span], table["value"][span] = rows_of, values
            continue
        if layout not in names:
            names[layout] = np.array([x.key for x in layout.tensors], object).reshape(-1, 2)
        rows = np.concatenate(list(rows_of.values()))
        order = np.argsort(rows, kind="stable")
        statistics = np.array(list(rows_of), object).repeat([len(x) for x in rows_of.values()])
        table["layer"][span], table["tensor"][span] = names[layout][rows[order]].T
        table["statistic"][span], table["value"][span] = statistics[order], values[order]
    return table


class _Packed(NamedTuple):
    """A record's values in one array. Many small arrays could take more memory than the table."""

    run: str
    step: int | np.ndarray
    epoch: int | np.ndarray
    layout: Layout
    rows_of: dict[str, np.ndarray] | np.ndarray
    """Each statistic's rows of the layout. For `Unmeasured` values, the statistic of each."""
    values: np.ndarray


def _packed(records: Iterable[tuple[str, Record | Unmeasured]]) -> Iterator[_Packed]:
    shared: dict[tuple, dict[str, np.ndarray]] = {}
    for run, record in records:
        if isinstance(record, Unmeasured):
            step, epoch, values = (record.points[field] for field in ("step", "epoch", "value"))
            yield _Packed(run, step, epoch, Layout((), ()), record.statistics, values)
        elif rows_of := {name: column.rows for name, column in record.columns.items()}:
            rows_of = shared.setdefault((*rows_of, *map(id, rows_of.values())), rows_of)
            values = np.concatenate([column.values for column in record.columns.values()])
            moment = record.moment
            yield _Packed(run, moment.step, moment.epoch, record.layout, rows_of, values)


def trace_table(histories: Iterable[History]) -> dict[str, np.ndarray]:
    tables = [table_of([])]
    for history in histories:
        trace = history.trace
        steps, layers, norms = trace.layer_norms()
        at, statistic = np.nonzero(np.stack([trace.has(name) for name in STATISTICS], axis=1))
        values = np.stack([trace.rows[name] for name in STATISTICS], axis=1)[at, statistic]
        # The block with a step's own row may have been lost.
        step, layer = np.nonzero((norms != ABSENT) & np.isin(steps, trace.steps)[:, None])
        rows = np.r_[at, np.searchsorted(trace.steps, steps[step])]
        order = np.argsort(rows, kind="stable")
        kinds = np.r_[statistic, len(STATISTICS) + layer][order]
        table = {
            "run": np.array([history.run], object).repeat(len(rows)),
            "step": trace.steps[rows[order]],
            "epoch": trace.rows["epoch"][rows[order]],
            "layer": np.array([""] * len(STATISTICS) + [*layers], object)[kinds],
            "tensor": np.array([""], object).repeat(len(rows)),
            "statistic": np.array([*STATISTICS] + ["grad_norm"] * len(layers), object)[kinds],
            "value": np.r_[values, norms[step, layer]][order],
        }
        tables.append(table)
    return {name: np.concatenate([table[name] for table in tables]) for name in COLUMNS}
