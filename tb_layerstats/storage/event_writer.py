"""Writes a run's event files, on a disk or an object store, with no framework."""

import contextlib
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterable, Iterator, Sequence

from tensorboard.compat.proto.event_pb2 import Event

from tb_layerstats.faults import Faults
from tb_layerstats.storage import earlier, files, trackers
from tb_layerstats.storage.event_file import Link, frame
from tb_layerstats.storage.file_chain import OWN_NAME, OWNER_FILE, key_of
from tb_layerstats.storage.logdir import event_files
from tb_layerstats.storage.summaries import Value

MOST_RESENT_BYTES = 128 << 10
"""An object store is sent the whole file with every write. After this much, a new file begins."""


class EventWriter:
    """It holds no file open, so nothing is lost if it is never closed."""

    def __init__(self, directory: str, faults: Faults) -> None:
        self.directory = directory
        self._faults = faults
        self._identity = secrets.token_hex(4)
        self._written: list[str] = []
        self._held: list[bytes] | None = None
        self._is_store = False
        self._announced = ""
        self._closed_file: tuple[list[str], str, bytes, int] | None = None
        self._end_file()

    def open_or_explain(self) -> None:
        """Call it before training, so that a directory that cannot be written raises at once."""
        try:
            if self._held is not None:
                files.check_writable(self.directory)
            elif not (self._written or self._faults.is_inherited):
                self._append(b"")
        except Exception as error:
            raise unwritable(self.directory, error) from error

    def hold_if_used(self) -> bool:
        """If the directory has others' event files, keeps all in memory until `release`."""
        with contextlib.suppress(Exception):  # `open_or_explain` tells if it cannot be written.
            names = files.names_in(self.directory) if self._held is None else ()
            if any("tfevents" in name and name not in self._written for name in names):
                self._held = []
        return self._held is not None

    def set_aside(self, log_dir: str) -> str:
        """Moves the run that is there to a folder in `log_dir`, and returns that folder."""
        folders = [self.directory, files.join(log_dir, "validation")]
        self._written = []
        self._end_file()
        try:
            for folder in filter(files.kind, folders):  # A writer that still lives will follow.
                files.write(files.join(folder, OWNER_FILE), self._identity.encode())
            return earlier.set_aside(log_dir, folders)
        except Exception:  # To write here would hide what could not be moved.
            self.directory = files.join(self.directory, f"writer-{self._identity}")
            raise

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self.write_frames(b"".join(held))

    def write(self, step: int, values: Sequence[Value]) -> None:
        """When it returns, the values are in the file, and survive if the process is killed."""
        if values:
            self.write_frames(_framed(step=step, summary={"value": values}))

    def write_steps(self, events: Iterable[tuple[int, Sequence[Value]]]) -> None:
        """Writes the values of many steps at once."""
        if frames := [_framed(step=step, summary={"value": x}) for step, x in events if x]:
            self.write_frames(b"".join(frames))

    def write_frames(self, frames: bytes) -> None:
        if self._faults.is_inherited:
            return None
        if self._held is not None:
            return self._held.append(frames)
        # TensorBoard stops at a torn frame, so after a failure a new file gets a second try.
        for _ in range(2 if self._size else 1):
            with self.guard():
                return self._append(frames)
            if self._size:
                self._end_file()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each driver of remote files has errors of its own.
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._faults.report("writing the logs", error, "What cannot be written is skipped")

    def close(self) -> None:
        """What is still held is dropped. Afterwards `directory` is where the run now is."""
        with contextlib.suppress(Exception):
            self.directory = self._moved_to() or self.directory
        if self._size:
            self._closed_file = self._written, self._name, self._uploaded, self._size
        self._written, self._held = [], self._held and []
        self._end_file()

    def write_after_closing(self, step: int, values: Sequence[Value]) -> None:
        """Adds to the file that was closed, unless a newer writer has the directory by now."""
        if self._closed_file and not self._is_superseded():
            self._written, self._name, self._uploaded, self._size = self._closed_file
            EventWriter.write(self, step, values)
            self.close()

    def _end_file(self) -> None:
        self._name, self._uploaded = "", b""
        self._size = self._resent = 0

    def _append(self, frames: bytes) -> None:
        is_first = not self._written and not self._claim()
        # Readers sort files by name. A name made before the check sorts before a newer writer's.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        # Trackers follow only the files that have this host's name after the time.
        name = f"events.out.tfevents.{seconds}.{socket.gethostname()}"
        name += f"{OWN_NAME}{nanoseconds:09}.{self._identity}"
        if self._is_superseded():
            self._move_aside()
        if self._is_store and self._resent + self._size > MOST_RESENT_BYTES:
            self._end_file()
        # A file that never took a write is used again, or a full disk would collect empty ones.
        self._name = self._name or name
        path = files.join(self.directory, self._name)
        if not self._size:
            files.make_folder(self.directory)
            self._is_store = self._is_store or files.is_object_store(self.directory)
            link = self._link()
            source = {"writer": str(link)} if link else None
            frames = _framed(file_version="brain.Event:2", source_metadata=source) + frames
        if files.is_remote(path):  # Few stores can append.
            files.write(path, self._uploaded + frames)
            self._uploaded += frames
        else:
            # The size of a file on a mounted store lags behind. This also raises if it is gone.
            if self._size and os.path.getsize(path) < self._size:
                self._is_store = True
            with open(path, "ab" if self._size else "wb") as file:
                file.write(frames)
        if not self._size:
            self._written.append(self._name)
            self._announce()
        self._resent += self._size
        self._size += len(frames)
        if is_first and self._claim():  # Another writer has started at the same moment.
            self._end_file()

    def _link(self) -> Link | None:
        """Names the file before the new one, so that a reader knows if it is lost."""
        with contextlib.suppress(Exception):  # A store that cannot be read may still take writes.
            names = self._written or event_files(
                name for name in files.names_in(self.directory) if OWN_NAME in name
            )
            # A run that was set aside has left empty files.
            if names and (size := files.size(files.join(self.directory, names[-1]))):
                return Link(key_of(names[-1]), size) if names[-1] != self._name else None
        return None

    def _announce(self) -> None:
        if self._announced != self.directory:
            self._announced = self.directory
            with self._faults.guard("telling your experiment tracker of the logs"):
                trackers.announce(self.directory)

    def _claim(self) -> bool:
        """Writes `OWNER_FILE` if another writer has used the directory, and says whether so."""
        try:
            names = files.names_in(self.directory)
        except OSError:  # A store that cannot be read may still take writes.
            return False
        shared = any(".layerstats" in name and self._identity not in name for name in names)
        if shared:
            files.write(files.join(self.directory, OWNER_FILE), self._identity.encode())
        return shared

    def _moved_to(self) -> str | None:
        """Where a newer run has put this one. It leaves an empty file in place of each."""
        if self._written and not files.size(files.join(self.directory, self._written[-1])):
            return earlier.moved_to(self.directory, self._written[-1])
        return None

    def _is_superseded(self) -> bool:
        try:
            owner = files.read(files.join(self.directory, OWNER_FILE))
        except OSError:
            return False
        return bool(owner) and owner != self._identity.encode()

    def _move_aside(self) -> None:
        """Moves to a subfolder, as readers would take a newer writer for a restart of this run.

        The older writer moves, because the newer cannot know whether the older is still alive.
        Its files are copied, not moved, since the newer may have resumed from them.
        """
        shared = self.directory
        moved = earlier.moved_to(shared, self._written[-1]) if self._written else None
        own = moved or files.join(shared, f"writer-{self._identity}")
        files.make_folder(own)
        for name in () if moved else self._written:
            with (
                contextlib.suppress(FileNotFoundError),
                files.open_binary(files.join(shared, name)) as source,
                files.open_binary(files.join(own, name), "wb") as target,
            ):
                shutil.copyfileobj(source, target)
        self.directory = own
        self._end_file()
        self._faults.warn(
            f"another writer has started in {shared}, and a directory can hold only one run. This "
            f"run goes on in {own}, with all its records. Give each callback, recorder and "
            "process a log_dir of its own."
        )


def unwritable(directory: str, error: Exception) -> OSError:
    return OSError(f"Cannot write to {directory}: {error}. Choose another log_dir.")


def _framed(**fields: object) -> bytes:
    return frame(Event(wall_time=time.time(), **fields).SerializeToString())
