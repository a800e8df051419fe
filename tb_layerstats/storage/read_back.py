"""Reads a run back for the process that writes it, and decodes only the files that have changed.

Every `fit()` looks at its run as it starts and ends. Without this, each would take longer than the
one before.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple

from tb_layerstats.storage import codec, files, logged, trace_codec
from tb_layerstats.storage.event_file import EventFile
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logdir import event_files
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.trace import Block, Trace

MOST_RUNS = 4
MOST_BYTES = 32 << 20
"""The cache holds at most this much of encoded records and trace rows, for all runs together."""


@dataclass(eq=False)
class _File:
    size: int
    records: list[Record]
    blocks: list[Block]
    log_blocks: list[logged.LogBlock]
    held: int
    """The bytes that count towards `MOST_BYTES`."""


class _Run(NamedTuple):
    files: dict[str, _File]
    """They are in the order written."""
    history: History
    held: int


_recent: dict[str, _Run] = {}


def read_back(folder: str) -> History:
    """The records, trace and logs that `load_folder` gives, without its notices."""
    key = folder if files.is_remote(folder) else os.path.abspath(folder)
    # While it is out of the dict, another thread cannot change it.
    run = _updated(_recent.pop(key, _Run({}, History(".", []), 0)), folder)
    _recent[key], held = run, 0
    for count, (name, each) in enumerate(reversed(list(_recent.items())), 1):
        held += each.held
        if count > MOST_RUNS or held > MOST_BYTES:
            _recent.pop(name, None)
    return run.history


def _updated(run: _Run, folder: str) -> _Run:
    """Event files have unique names and only grow, so their sizes tell which have changed."""
    sizes = files.sizes_in(folder)
    names = [name for name in run.files if name in sizes]
    new = event_files(sizes.keys() - run.files.keys())
    seam = names[-1:] + new[:1]  # If these two are in order, all the names are.
    found = {}
    for name in names + new if event_files(seam) == seam else event_files(sizes):
        file = run.files.get(name)
        if file is None or file.size != sizes[name]:
            file = _read(files.join(folder, name), sizes[name])
        found[name] = file
    if [f for f in found.values() if f.held] == [f for f in run.files.values() if f.held]:
        return run._replace(files=found)
    records = [record for file in found.values() for record in file.records]
    trace = Trace(block for file in found.values() for block in file.blocks)
    logs = logged.joined(block for file in found.values() for block in file.log_blocks)
    history = History(".", records, trace=trace, logs=logs)
    history.inherit(run.history)
    return _Run(found, history, sum(file.held for file in found.values()))


def _read(path: str, size: int) -> _File:
    file, records, held = EventFile(path), [], 0
    try:
        for blob in file:
            records += codec.decode_all(codec.decode, [blob], "record")[0]
            held += len(blob)
    except OSError:
        size = -1  # The next call reads the file again.
    blocks, _ = codec.decode_all(trace_codec.decode, file.blocks, "trace block")
    logs, _ = codec.decode_all(logged.decode, file.log_blocks, "log block")
    held += sum(block.rows.nbytes for block in blocks)
    held += sum(1 + sum(points.nbytes for points in block.logged.values()) for block in logs)
    return _File(size, records, blocks, logs, held)
