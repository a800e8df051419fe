"""The parts of TensorFlow's summary machinery that it does not make public."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import summary_ops_v2

__all__ = ["default_writer", "summary_ops_v2", "untracked_writer"]


def untracked_writer(folder: str, max_queue: int, flush_millis: int) -> tf.summary.SummaryWriter:
    """Is `tf.summary.create_file_writer`, without the function that experiment trackers wrap."""

    def start(resource: tf.Tensor) -> object:
        return tf.raw_ops.CreateSummaryFileWriter(
            writer=resource,
            logdir=folder,
            max_queue=max_queue,
            flush_millis=flush_millis,
            filename_suffix=".v2",
        )

    with tf.init_scope(), tf.device("cpu:0"):
        return summary_ops_v2._ResourceSummaryWriter(
            lambda: tf.raw_ops.SummaryWriter(shared_name=context.anonymous_name()), start
        )


@contextlib.contextmanager
def default_writer(
    writer: tf.summary.SummaryWriter | None,
    step: int | tf.Variable | None = None,
    record: bool | Callable[[], tf.Tensor] = True,
) -> Iterator[None]:
    """Is `writer.as_default(step)` and `record_if(record)`, without a flush that could fail."""
    state = summary_ops_v2._summary_state
    before = state.writer, state.step, state.is_recording
    state.writer, state.step, state.is_recording = writer, step, record
    try:
        yield
    finally:
        state.writer, state.step, state.is_recording = before
