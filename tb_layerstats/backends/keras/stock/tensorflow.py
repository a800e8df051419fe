"""Writes the stock output where TensorFlow is installed. `plain.py` has the same names."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tb_layerstats.backends.keras.tf_interop.private import local_variable
from tb_layerstats.summary.private import default_writer
from tb_layerstats.summary.writer import RunWriter

__all__ = ["ERRORS", "BatchSummaries", "RunWriter", "default_writer", "summary"]

ERRORS = (tf.errors.OpError,)
summary = tf.summary


class BatchSummaries:
    """The default writer that a numeric `update_freq` gives to the user's own summaries.

    The step and the decision to write are variables, so that a trace does not freeze them.
    """

    def __init__(self, writer: RunWriter, every: int, uses_xla: bool) -> None:
        self._writer, self._every, self._uses_xla = writer, every, uses_xla
        self._traced_writer = writer.open()
        self._step = local_variable(np.int64(0), "CPU:0")
        self._on = local_variable(False, "CPU:0")

    def between_steps(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Sets the default writer for other callbacks."""
        return default_writer(self._writer.open(), step, step % self._every == 0)

    @contextlib.contextmanager
    def during_step(self, step: int) -> Iterator[None]:
        """Turns on the layers' summaries. They stay off outside, as a trace outlives its writer."""
        due = step % self._every == 0 and self._writer.is_open(self._traced_writer)
        # XLA cannot compile summary ops, so there they are left out.
        writer = None if self._uses_xla else self._traced_writer
        if due:
            self._step.assign(step)
            self._on.assign(True)
        try:
            with default_writer(writer, self._step, self._on.value):
                yield
        finally:
            if due:
                self._on.assign(False)
                self._writer.flush()
