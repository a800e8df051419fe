"""The parts of TensorFlow's summary machinery that it does not make public."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

__all__ = ["default_writer", "summary_ops_v2"]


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
