"""Writes the recorded numbers as CSV, JSON or HDF5, holding one run at a time."""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from tb_layerstats.cli.terminal import Advance
from tb_layerstats.storage.history import History
from tb_layerstats.storage.table import COLUMNS, nullable, parts_of, table_of, trace_table

_ROWS_AT_ONCE = 1 << 16
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_HDF5_NAMES = {
    "weights_norm": "weight_norm",
    "gradmean": "grad_mean_norm",
    "gradstd": "grad_std_norm",
}
_Pieces = Iterator[dict[str, np.ndarray]]
_Splitter = Callable[[Iterable[History], Advance], _Pieces]
"""Cuts the runs' table into pieces, and tells what share of the present run is done."""
Writer = Callable[[Iterable[History], Path, Advance], None]


def write_csv(pieces: _Splitter, runs: Iterable[History], path: Path, advance: Advance) -> None:
    """Writes the table of `read`. Text that a spreadsheet would run gets a leading '."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(",".join(COLUMNS) + "\r\n")
        for table in pieces(runs, advance):
            *labels, values = (column.tolist() for column in table.values())
            # Labels repeat. Formatting each only once halves the time that the csv module takes.
            cells = [map({x: _cell(x) for x in set(each)}.__getitem__, each) for each in labels]
            file.write(
                "\r\n".join([*map(",".join, zip(*cells, map(repr, values), strict=True)), ""])
            )


def write_json(pieces: _Splitter, runs: Iterable[History], path: Path, advance: Advance) -> None:
    """Writes the table of `read` as an object of columns, with null for NaN and Inf.

    The columns grow in files beside the output, as the system's temporary folder may be in memory.
    """
    with contextlib.ExitStack() as stack, path.open("wb") as file:
        parts = {c: stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for c in COLUMNS}
        for table in pieces(runs, advance):
            for name, part in parts.items():
                if column := nullable(table[name]) if name == "value" else table[name].tolist():
                    text = json.dumps(column, separators=(",", ":"))[1:-1]
                    part.write(f"{',' if part.tell() else ''}{text}".encode())
        for index, (name, part) in enumerate(parts.items()):
            file.write(f'{"," if index else "{"}\n"{name}": ['.encode())
            with part:
                part.seek(0)
                shutil.copyfileobj(part, file)
            file.write(b"]")
        file.write(b"\n}\n")


def write_hdf5(runs: Iterable[History], path: Path, advance: Advance) -> None:
    """Writes what deep-bottleneck's scripts read: a group for each epoch, counted from 0.

    They take every key of the root for an epoch, so all else goes into attributes. They count the
    layers in the group "0", so that one is written even if the first epoch was not measured.
    """
    import h5py

    history = _only(runs)
    rows = [i for i, tensor in enumerate(history.tensors) if tensor.is_main]
    ends = [i for i, moment in enumerate(history.moments) if moment.epoch and not moment.epoch_step]
    if not rows or not ends:
        lack = "no measurement at the end of an epoch" if rows else "no layer with a kernel"
        raise ValueError(f"The run has {lack}, which .h5 needs. Export to .csv or .json instead.")
    tables = {name: history.values(statistic)[rows] for name, statistic in _HDF5_NAMES.items()}
    by_epoch = {0: None} | {history.moments[i].epoch - 1: i for i in ends}
    with h5py.File(path, "w", track_order=True) as file:
        names = [history.tensors[row].layer.replace("\0", "\\x00") for row in rows]
        file.attrs.create("layers", names, dtype=h5py.string_dtype())
        for done, (epoch, record) in enumerate(by_epoch.items(), 1):
            group = file.create_group(str(epoch))
            group.attrs["step"] = -1 if record is None else history.steps[record]
            for name, table in tables.items():
                group[name] = np.full(len(rows), np.nan) if record is None else table[:, record]
            advance(done / len(by_epoch))


def writers(trace: bool) -> dict[str, Writer]:
    """Maps each suffix to its writer. With `trace`, they write the trace and no measurements."""
    pieces = _traces if trace else _measurements
    return {
        ".csv": functools.partial(write_csv, pieces),
        ".json": functools.partial(write_json, pieces),
        **({} if trace else {".h5": write_hdf5}),
    }


def _cell(label: str | int) -> str:
    if not isinstance(label, str):
        return str(label)
    text = f"'{label}" if label.startswith(_FORMULA_STARTS) else label
    return '"' + text.replace('"', '""') + '"' if set(text) & set(',"\r\n') else text


def _only(runs: Iterable[History]) -> History:
    recorded = (history for history in runs if history.records)
    first = next(recorded)
    if second := next(recorded, None):
        raise ValueError(
            "An .h5 file holds one run, and there are several. Pass the directory of one, "
            f"such as LOGDIR/{second.run}, or export to .csv or .json."
        )
    return first


def _measurements(runs: Iterable[History], advance: Advance) -> _Pieces:
    for history in runs:
        sizes = (sum(len(c.rows) for c in record.columns.values()) for record in history.records)
        count = max(_ROWS_AT_ONCE // max([1, *sizes]), 1)
        parts = list(parts_of(history))
        for start in range(0, len(parts), count):
            yield table_of(parts[start : start + count])
            advance(min((start + count) / len(parts), 1))


def _traces(runs: Iterable[History], advance: Advance) -> _Pieces:
    has_trace = False
    for history in runs:
        has_trace = has_trace or len(history.trace) > 0
        table = trace_table([history])
        count = len(table["step"])
        for start in range(0, count, _ROWS_AT_ONCE):
            yield {name: column[start : start + _ROWS_AT_ONCE] for name, column in table.items()}
            advance(min((start + _ROWS_AT_ONCE) / count, 1))
    if not has_trace:
        raise ValueError("These logs hold no trace. Record the run again, without trace=False.")
