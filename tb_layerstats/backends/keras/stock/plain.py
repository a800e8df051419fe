"""Stands in for `tensorflow.py` where TensorFlow is not installed.

The stock callback's hooks still decide what is written. Older Keras releases hand their scalars to
`tf.summary`, and newer ones to a tensorboardX writer, so there is a little of both here.
"""

import contextlib
import contextvars
import types
from collections.abc import Iterator

from tb_layerstats.backends.keras.primitives import Tensor
from tb_layerstats.storage import summaries
from tb_layerstats.storage.event_writer import EventWriter

ERRORS = ()
_default: contextvars.ContextVar["RunWriter | None"] = contextvars.ContextVar("run", default=None)


class RunWriter(EventWriter):
    def open(self) -> "RunWriter":
        self.open_or_explain()
        return self

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self.write(step, [summaries.scalar(tag, value)])

    def as_default(self) -> contextlib.AbstractContextManager[None]:
        return default_writer(self)

    def flush(self) -> None:
        """Nothing is ever held back."""


@contextlib.contextmanager
def default_writer(writer: RunWriter | None) -> Iterator[None]:
    before = _default.get()
    _default.set(writer)
    try:
        yield
    finally:
        _default.set(before)


class BatchSummaries:
    def __init__(self, writer: RunWriter, every: int, uses_xla: bool) -> None:
        self._writer, self._every = writer, every

    def between_steps(self, step: int) -> contextlib.AbstractContextManager[None]:
        return default_writer(None if step % self._every else self._writer)

    def during_step(self, step: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _scalar(name: str, data: Tensor, step: Tensor) -> None:
    if writer := _default.get():
        writer.add_scalar(name, float(data), int(getattr(step, "value", step)))


def _no_graph(**_: object) -> None:
    """The profiler's graph is that of TensorFlow's functions, of which there are none."""


summary = types.SimpleNamespace(scalar=_scalar, trace_on=_no_graph, trace_export=_no_graph)
