"""The one writer of a run directory, for TensorFlow."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence

import tensorflow as tf
from tensorboard.compat.proto import summary_pb2

from tb_layerstats.faults import Faults
from tb_layerstats.storage.event_file import is_whole
from tb_layerstats.storage.event_writer import EventWriter
from tb_layerstats.storage.summaries import Value
from tb_layerstats.summary.private import default_writer, summary_ops_v2, untracked_writer


class RunWriter(EventWriter):
    """TensorFlow writes to a temporary file, and each flush passes the new events on to the run.

    A TensorFlow writer is bound to one file, and a traced function to one writer. This way the run
    can go on in a new file, as an object store or a full disk requires, without tracing again.
    """

    def __init__(self, directory: str, faults: Faults) -> None:
        super().__init__(directory, faults)
        self._writer: tf.summary.SummaryWriter = None
        self._lock = threading.RLock()  # Keras calls some hooks from other threads.

    def open(self) -> tf.summary.SummaryWriter:
        """The TensorFlow summary writer. After a failure it is a new one."""
        if self._writer is None:
            self.open_or_explain()
            folder = tempfile.mkdtemp(prefix="tb_layerstats-")
            try:
                # Only our own flush may touch the disk: an error in a traced op would end the run.
                writer = untracked_writer(folder, max_queue=100_000, flush_millis=2**31 - 1)
                self._spool = open(os.path.join(folder, *os.listdir(folder)), "r+b", 0)  # noqa: SIM115
            finally:
                shutil.rmtree(folder, ignore_errors=True)  # The open file needs no name.
            weakref.finalize(writer, self._spool.close)  # An exception can skip `close`.
            self._spool.seek(0, os.SEEK_END)
            # Keras, and the end of any `as_default()` block, flush the writer itself.
            self._flush_to_spool, writer.flush = writer.flush, self.flush
            self._writer = writer
        return self._writer

    def is_open(self, writer: tf.summary.SummaryWriter | None) -> bool:
        return writer is not None and writer is self._writer

    def write(self, step: int, values: Sequence[Value]) -> None:
        if not values or self._faults.is_inherited:
            return
        data = summary_pb2.Summary(value=values).SerializeToString()
        with self._lock:
            with self.guard(), default_writer(self.open()):
                summary_ops_v2.write_raw_pb(data, step=step)
                return self._pass_on(at_least=len(data))
            super().write(step, values)  # Perhaps only the temporary folder is full.

    def write_frames(self, frames: bytes) -> None:
        with self._lock:
            super().write_frames(frames)

    def flush(self) -> None:
        if self._faults.is_inherited:  # The temporary file is the parent's too.
            return
        with self._lock, self.guard():
            if self._writer is not None:
                self._pass_on()

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if isinstance(error, tf.errors.OpError):
            self._close_writer()  # After such an error, TensorFlow's writer stays broken.

    def release(self) -> None:
        with self._lock:
            super().release()

    def close(self) -> None:
        self.flush()
        self._close_writer()
        super().close()

    def _pass_on(self, at_least: int = 0) -> None:
        self._flush_to_spool()
        frames = self._spool.read()
        if os.name == "posix":  # TensorFlow goes on at its offset, and the gap takes no disk space.
            self._spool.truncate(0)
        if len(frames) < at_least or not is_whole(frames):  # TensorFlow ignores a full disk.
            self._close_writer()
            raise OSError(f"a file in {tempfile.gettempdir()} stopped growing. Is the disk full?")
        if frames:
            self.write_frames(frames)

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with self._spool, self.guard():
                writer.close()
