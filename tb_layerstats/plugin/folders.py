"""Looks at the event files themselves, as TensorBoard's loaders stop at damage without a word.

The files are read in the background, and each byte of an intact run only once. Where there is
damage, the run is taken from its files, so that the tab finds what `tb-layerstats check` finds.
"""

import functools
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from tensorboard.data.provider import TensorDatum

from tb_layerstats.storage import files
from tb_layerstats.storage.damage import Damage, Flaw
from tb_layerstats.storage.event_file import EventFile
from tb_layerstats.storage.file_chain import OWN_NAME, damage_to, newest_writer
from tb_layerstats.storage.logdir import event_files, folders_in
from tb_layerstats.storage.metadata import LOGS_TAG, RECORD_TAG, TRACE_TAG

MOST_SALVAGED_BYTES = 240 << 20
"""Of a larger run that is damaged, the tab shows only what TensorBoard has read."""
_LOCAL_PATIENCE, _REMOTE_PATIENCE = 2.0, 0.3
"""The seconds for which a request waits for a look at the files. It then takes the one before."""
_LEAST_REST, _REST_PER_SECOND, _MOST_REST = 0.5, 10, 30.0
"""After a look, the next waits ten times as long as it took, within these limits in seconds."""
_LIVE_SECONDS = 300
"""A run whose last event is younger than this may be in the middle of writing the next."""
_LOOKS_AT_ONCE = threading.Semaphore(4)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Condition:
    """What a look at a run's files has shown."""

    damage: tuple[Damage, ...] = ()
    doubt: str = ""
    """A sentence on why it is not known whether there is damage."""
    salvaged: Mapping[str, list[TensorDatum]] = field(default_factory=dict)
    """By tag, all that is intact in files that TensorBoard has read only in part."""

    @property
    def has_lost(self) -> bool:
        """A record that a live run may still be writing does not count."""
        return any(each.notice for each in self.damage)

    @property
    def revision(self) -> str:
        text = repr((self.damage, self.doubt)).encode()
        return f"{zlib.crc32(text):08x};" if self.damage or self.doubt else ""


_PENDING = Condition(doubt="The event files are still being checked for damage. Reload to see.")


def roots_in(logdir_spec: str) -> dict[str, str | None]:
    """Each directory of TensorBoard's `--logdir_spec`, with the name before its colon, if any."""
    parts = (re.fullmatch(r"(?:([^/:][^:]*):(?!//))?(.+)", each) for each in logdir_spec.split(","))
    return {part[2]: part[1] for part in parts if part}


class Folders:
    """The folders of the runs that TensorBoard serves."""

    def __init__(self, roots: Mapping[str, str | None]) -> None:
        """`roots` has each log directory, with the name that `--logdir_spec` gives it."""
        self._roots = {
            path if files.is_remote(path) else os.path.expanduser(path): name
            for path, name in roots.items()
        }
        is_remote = any(map(files.is_remote, roots))
        self._patience = _REMOTE_PATIENCE if is_remote else _LOCAL_PATIENCE
        self._runs: dict[str, _Refreshed[Condition]] = {}
        self._listed: Collection[str] = ()
        self._hidden = _Refreshed[list[str]](self._find_hidden, [])

    def condition(self, run: str) -> Condition:
        """Ask only about a run that TensorBoard, or `hidden`, has named."""
        look = self._look_at(run)
        return look.get(self._patience) if look else Condition()

    def hidden(self, listed: Collection[str]) -> list[str]:
        """The runs that are not `listed`, as they are damaged or cut before their first record."""
        self._listed = listed
        return [run for run in self._hidden.get(self._patience) if run not in listed]

    def knows(self, run: str) -> bool:
        return run in self._runs

    def _look_at(self, run: str) -> "_Refreshed[Condition] | None":
        places = [
            files.join(root, run.removeprefix(f"{name}/") if name else run).removesuffix("/.")
            for root, name in self._roots.items()
            if not name or run.startswith(f"{name}/")
        ]
        if places and run not in self._runs:
            self._runs.setdefault(run, _Refreshed(_Run(places).look, _PENDING))
        return self._runs.get(run)

    def _find_hidden(self) -> list[str]:
        looks = ((run, self._look_at(run)) for run in self._unlisted())
        return [run for run, look in looks if look and look.get().has_lost]

    def _unlisted(self) -> Iterator[str]:
        for root, name in self._roots.items():
            try:
                found = folders_in(root)
            except Exception:  # The condition of each listed run tells of the same error.
                continue
            for folder, (_, names) in found.items():
                run = f"{name}/{folder}" if name else folder
                if run not in self._listed and any(OWN_NAME in each for each in names):
                    yield run


class _Run:
    """Reads what has been added to a run's files since the last look."""

    def __init__(self, places: list[str]) -> None:
        """The run is in the first of these folders that has any files."""
        self._places = places
        self._files: dict[str, EventFile] = {}
        self._kept: dict[str, dict[str, list[TensorDatum]]] | None = None
        """Once there is damage, each file's contents by tag."""
        self._kept_bytes = 0
        self._has_grown = False

    def look(self) -> Condition:
        try:
            with _LOOKS_AT_ONCE:
                return self._look()
        except Exception as error:  # Each driver of remote files has errors of its own.
            return Condition(doubt=f"The event files could not be checked for damage: {error}")

    def _look(self) -> Condition:
        listings = ((place, files.sizes_in(place)) for place in self._places)
        folder, sizes = next((each for each in listings if each[1]), ("", {}))
        self._read(folder, sizes)
        is_broken = any(file.skipped_bytes for file in self._files.values())
        if is_broken and self._kept is None and not self._kept_bytes:
            self._files, self._kept = {}, {}
            self._read(folder, sizes)
        found = list(self._files.values())
        damage = damage_to(found, newest_writer(folder, sizes))
        if any(time.time() - file.wall_time < _LIVE_SECONDS for file in found):
            torn = [each for each in damage if each.flaw is Flaw.UNFINISHED]
            damage = [each for each in damage if each not in torn]
            damage += [] if self._has_grown else [Damage(each.flaw, "") for each in torn]
        salvaged: dict[str, list[TensorDatum]] = {}
        for name in self._files if self._kept else ():
            for tag, points in (self._kept or {}).get(name, {}).items():
                salvaged.setdefault(tag, []).extend(points)
        return Condition(tuple(damage), "", salvaged)

    def _read(self, folder: str, sizes: Mapping[str, int]) -> None:
        found = {}
        for name in event_files(sizes):
            file = self._files.get(name)
            if file is None or sizes[name] < file.size:
                file = EventFile(files.join(folder, name))
                (self._kept or {}).pop(name, None)
            found[name] = file
        self._files = found
        for name, file in found.items():
            if sizes[name] > file.size or not file.is_read:
                self._has_grown |= file.size > 0
                keep = functools.partial(self._keep, name)
                for blob in file:
                    keep(RECORD_TAG, blob)
                for tag, blobs in (TRACE_TAG, file.blocks), (LOGS_TAG, file.log_blocks):
                    for blob in blobs:
                        keep(tag, blob)
                    blobs.clear()

    def _keep(self, name: str, tag: str, blob: bytes) -> None:
        if self._kept is not None:
            self._kept_bytes += len(blob)
            point = TensorDatum(self._kept_bytes, wall_time=0.0, numpy=np.array(blob, object))
            self._kept.setdefault(name, {}).setdefault(tag, []).append(point)
            if self._kept_bytes > MOST_SALVAGED_BYTES:
                self._kept = None


class _Refreshed(Generic[_T]):
    """A value that a thread works out anew when it is asked for, though not too often."""

    def __init__(self, work: Callable[[], _T], first: _T) -> None:
        self._work, self._value = work, first
        self._thread, self._lock = threading.Thread(), threading.Lock()
        self._began = self._due = 0.0

    def get(self, patience: float | None = None) -> _T:
        """Gives the earlier value once the work has taken `patience` seconds."""
        with self._lock:
            if not self._thread.is_alive() and time.monotonic() >= self._due:
                self._thread = threading.Thread(target=self._refresh, daemon=True)
                self._began = time.monotonic()
                self._thread.start()
        self._thread.join(patience and max(self._began + patience - time.monotonic(), 0))
        return self._value

    def _refresh(self) -> None:
        self._value = self._work()
        rest = _REST_PER_SECOND * (time.monotonic() - self._began)
        self._due = time.monotonic() + min(max(rest, _LEAST_REST), _MOST_REST)
