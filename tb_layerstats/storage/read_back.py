"""Reads a run back for the process that writes it, and decodes only the files that have changed.

Every `fit()` looks at its run as it starts and ends. Without this, each would take longer than the
one before.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple

from tb_layerstats.storage import codec, files, logged, trace_codec
from tb_layerstats.storage.damage import Damage
from tb_layerstats.storage.event_file import EventFile
from tb_layerstats.storage.file_chain import damage_to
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
    source: EventFile
    damage: list[Damage]
    """What its intact frames hold, and could not be decoded."""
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
    """The records, trace, logs and damage that `load_folder` gives."""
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
    damage = damage_to([file.source for file in found.values()])
    damage += [each for file in found.values() for each in file.damage]
    now, before = ([file for file in each.values() if file.held] for each in (found, run.files))
    if now == before and damage == run.history.damage:
        return run._replace(files=found)
    records = [record for file in found.values() for record in file.records]
    trace = Trace(block for file in found.values() for block in file.blocks)
    logs = logged.joined(block for file in found.values() for block in file.log_blocks)
    history = History(".", records, trace=trace, logs=logs, damage=damage)
    history.inherit(run.history)
    return _Run(found, history, sum(file.held for file in found.values()))


def _read(path: str, size: int) -> _File:
    file, records, damage, held = EventFile(path), [], [], 0
    try:
        for blob in file:
            decoded, lost = codec.decode_all(codec.decode, [blob], "record")
            records += decoded
            damage += lost
            held += len(blob)
    except OSError:
        size = -1  # The next call reads the file again.
    blocks, of_blocks = codec.decode_all(trace_codec.decode, file.blocks, "trace block")
    logs, of_logs = codec.decode_all(logged.decode, file.log_blocks, "log block")
    file.blocks, file.log_blocks = [], []
    held += sum(block.rows.nbytes for block in blocks)
    held += sum(1 + sum(points.nbytes for points in block.logged.values()) for block in logs)
    return _File(size, file, [*damage, *of_blocks, *of_logs], records, blocks, logs, held)
