"""`Recorder`: the callback's records, for a hand-written loop."""

import contextlib
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tb_layerstats.arguments import directory, whole_number
from tb_layerstats.backends import is_torch, network_of
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.journal import READING
from tb_layerstats.core.measurement import Mean
from tb_layerstats.core.options import Estimator, Options, Patterns, ScheduleLike, Statistics
from tb_layerstats.core.protocols import Network
from tb_layerstats.core.resume import Start
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.diagnosis import Finding
from tb_layerstats.faults import Faults
from tb_layerstats.storage.read_back import read_back
from tb_layerstats.storage.record import Record
from tb_layerstats.task.study import TaskStudy

_PATIENCE = 16
"""Steps of a gradient window without any gradient, after which something must be amiss."""


class Recorder:
    """Records what `LayerStats` does, for a loop of your own.

    ```python
    with Recorder("runs/gan", {"generator": g, "critic": d}, data={"critic": x}) as recorder:
        for batch in batches:
            train_step(batch)  # calls recorder.observe(...) before each optimizer.apply(...)
            recorder.step()
    ```

    Args:
        log_dir: The run's directory.
        models: A Keras model, a `tf.Module` or a list of variables; or a dict that names several.
        data: Examples for activations, information and precision-recall, which are absent
            without it. For several models, a dict with their keys gives each its own.
        batch_size: The global batch size, which `noise_scale` needs.
        initial_step: The steps already trained, when resuming.

    The other keywords are those of `LayerStats`.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        models: Any,
        *,
        data: Any = None,
        probe_size: int | None = None,
        schedule: ScheduleLike = None,
        gradient_window: int | str = 32,
        include: Patterns = None,
        exclude: Patterns = None,
        estimator: Estimator | None = None,
        statistics: Statistics | None = None,
        task: str | None = None,
        check_numerics: bool = False,
        snapshots: bool = False,
        trace: bool = True,
        on_finding: Callable[[Finding], object] | None = None,
        batch_size: int | None = None,
        initial_step: int = 0,
    ) -> None:
        options = Options(
            probe_size, schedule, gradient_window, include, exclude,
            estimator, statistics, task, check_numerics, snapshots, trace, on_finding,
        )  # fmt: skip
        self._batch_size = 0 if batch_size is None else whole_number("batch_size", batch_size)
        step = whole_number("initial_step", _plain(initial_step), 0)
        self._path = directory("log_dir", log_dir)
        self._instrument = self._instrument_for(models, options)
        network = self._instrument.network
        self._tap = network.tap(options.check_numerics, options.trace)
        self._instrument.study = TaskStudy(network.task())
        if data is not None:
            self._instrument.probes.read(data)
            for examples in self._instrument.probes.examples.values():
                examples.batch_size = self._batch_size or examples.batch_size
        self._writer = network.writer(self._path, self._instrument.faults)
        self._losses: list[object] = []
        self._closed = False
        self._begin(step)

    def observe(self, gradients: Any, variables: Any, optimizer: Any = None) -> None:
        """Call it before each `optimizer.apply`, eagerly or in a trace.

        Args:
            gradients: One for each variable, or None, as the optimizer is given them.
            variables: The variables that they belong to.
            optimizer: It gives the loss scale and the learning rate.
        """
        self._tap.observe(gradients, variables, optimizer)

    def log(self, *, loss: object) -> None:
        """Notes the loss of the step under way. It is read later, so the step does not wait for it.

        Args:
            loss: A number or a tensor. The values given during one step are averaged.
        """
        self._open("log")
        if not isinstance(loss, numbers.Real) and not hasattr(loss, "__array__"):
            raise TypeError(f"loss must be a number or a tensor. Received: loss={loss!r:.100}")
        self._losses.append(loss)

    def step(self) -> None:
        """Counts one training step, and measures if the schedule says so. Call it from Python."""
        training = self._open("step")
        if not self._tap.observed and training.timeline.window_steps >= _PATIENCE:
            training.faults.warn(
                "observe() has not been called, so gradient statistics are absent. Call "
                "recorder.observe(gradients, variables) in the training step; if that is a "
                "tf.function that ran before this Recorder was made, wrap it anew."
            )
        logs = self._take_logs()
        training.advance(1, logs, logs.get("loss"))
        training.record_initial()
        training.prepare()

    def end_epoch(self, logs: Mapping[str, Any] | None = None) -> None:
        """Ends an epoch.

        Args:
            logs: Numbers such as `{"loss": 0.3}`, for the record and the scalars dashboard.
        """
        training = self._open("end_epoch")
        if not isinstance(logs, Mapping | None):
            raise TypeError(f'logs must be a dict, such as {{"loss": 0.3}}. Received: {logs!r}')
        if training.is_chief:
            training.journal.write_scalars(training.timeline.clock.epoch, logs)
        training.end_epoch({**(training.latest.logs or {}), **(logs or {})})
        training.timeline.begin_epoch()
        training.prepare()

    def record(self) -> None:
        """Measures now. Gradient statistics are there only if a window happens to be open."""
        self._open("record").record()
        self._training.prepare()

    def close(self) -> None:
        """Measures the last step, closes the file and prints any findings."""
        self._close(interrupted=False)

    def __enter__(self) -> "Recorder":
        self._open("__enter__")
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(interrupted=kind is not None)

    def _instrument_for(self, models: object, options: Options) -> Instrument[Network]:
        if is_torch(models):
            raise TypeError("For a PyTorch model, call tb_layerstats.watch(model, log_dir).")
        return Instrument(network_of(models, options.selection), options, Faults())

    def _begin(self, step: int) -> None:
        recorded = self._earlier_records() if step else []
        epoch = max((r.moment.epoch for r in recorded if r.moment.step <= step), default=0)
        self._start(Start(step, epoch), recorded)
        if self._instrument.network.is_built():
            self._training.record_initial()
        self._training.prepare()

    def _earlier_records(self) -> Sequence[Record]:
        with self._instrument.faults.guard(READING, "Epochs count from 0"):
            return read_back(self._path).records
        return []

    def _start(self, start: Start, recorded: Sequence[Record], epoch_length: int = 0) -> None:
        self._training = TrainingRun(self._instrument, self._tap, self._writer, start)
        self._training.timeline.batch_size = self._batch_size
        self._training.start(self._path, recorded, epoch_length)

    def _take_logs(self) -> dict[str, object]:
        losses, self._losses = self._losses, []
        return {"loss": Mean(losses)} if losses else {}

    def _close(self, interrupted: bool) -> None:
        if self._closed:
            return
        self._closed, journal = True, self._training.journal
        with contextlib.closing(journal.writer):
            self._training.finish(interrupted)
        if self._training.is_chief and journal.writer.directory and not interrupted:
            journal.conclude()

    def _open(self, method: str) -> TrainingRun:
        if self._closed:
            raise RuntimeError(f"{method}() was called on a closed Recorder. Make a new one.")
        self._tap.refuse_tracing(method)
        return self._training


def _plain(value: Any) -> Any:
    """Lets `initial_step=optimizer.iterations` work."""
    return value.numpy()[()] if hasattr(value, "numpy") else value
