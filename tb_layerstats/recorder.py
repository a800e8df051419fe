"""`Recorder`: the callback's records, for a hand-written loop."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tb_layerstats.arguments import directory, whole_number
from tb_layerstats.assemble.measurer import Measurer
from tb_layerstats.capture.tap import Tap
from tb_layerstats.capture.variables import is_variable, on_tensorflow
from tb_layerstats.capture.walk import Subject
from tb_layerstats.faults import Faults
from tb_layerstats.findings import print_findings
from tb_layerstats.observer import Observer
from tb_layerstats.options import Estimator, Options, Patterns, ScheduleLike, Statistics
from tb_layerstats.record.logdir import load_folder
from tb_layerstats.summary.writer import RunWriter
from tb_layerstats.timing.resume import Start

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
        probe_size: int = 1024,
        schedule: ScheduleLike = None,
        gradient_window: int | str = 32,
        include: Patterns = None,
        exclude: Patterns = None,
        estimator: Estimator | None = None,
        statistics: Statistics | None = None,
        task: str | None = None,
        check_numerics: bool = False,
        snapshots: bool = False,
        batch_size: int | None = None,
        initial_step: int = 0,
    ) -> None:
        options = Options.from_arguments(locals())
        batch_size = 0 if batch_size is None else whole_number("batch_size", batch_size)
        step = whole_number("initial_step", _plain(initial_step), 0)
        self._directory = directory("log_dir", log_dir)
        if not on_tensorflow():
            raise RuntimeError(
                "Recorder needs Keras's TensorFlow back end. Set KERAS_BACKEND=tensorflow, or use "
                "the LayerStats callback, which records weights on any back end."
            )
        self._faults = Faults()
        subject = Subject(models, options.include, options.exclude)
        measurer = Measurer(subject, options, self._faults)
        if data is not None:
            measurer.read_data(data)
        recorded = load_folder(self._directory).records if step else []
        epoch = max((r.moment.epoch for r in recorded if r.moment.step <= step), default=0)

        self._tap = Tap(subject, options.check_numerics, self._faults)
        self._tap.uneven = True  # until a window shows otherwise
        self._writer = RunWriter(self._directory, self._faults)
        self._observer = observer = Observer(measurer, self._tap, self._writer, Start(step, epoch))
        observer.batch_size = batch_size
        observer.begin_epoch()
        observer.keep_snapshots(self._directory)
        if subject.is_built():
            measurer.prepare_probes()
        if observer.is_chief:
            self._writer.open_or_explain()
        observer.hold_initial(recorded)
        if subject.is_built():
            observer.record_initial()
        self._contexts = contextlib.ExitStack()
        self._contexts.enter_context(self._tap.watching(all_threads=True))
        self._closed = self._observed = False
        observer.prepare()

    @tf.autograph.experimental.do_not_convert
    def observe(self, gradients: Any, variables: Any, optimizer: Any = None) -> None:
        """Call it before each `optimizer.apply`, with the same arguments; eagerly or in a trace.

        `optimizer` gives the loss scale and the learning rate.
        """
        gradients, variables = tf.nest.flatten(gradients), tf.nest.flatten(variables)
        if len(gradients) != len(variables) or not all(map(is_variable, variables)):
            raise ValueError(
                "observe(gradients, variables) takes one gradient, or None, for each variable. "
                f"Received {len(gradients)} gradients and {len(variables)} values, of which "
                f"{sum(map(is_variable, variables))} are variables."
            )
        if variables and not self._tap.knows_any(variables):
            self._faults.warn(
                "observe() was given only variables that belong to none of the Recorder's models, "
                "and ignores them. Pass their model to Recorder too."
            )
        self._observed = True
        self._tap.observe(gradients, variables, optimizer)

    def step(self) -> None:
        """Counts one training step, and measures if the schedule says so. Call it from Python."""
        self._check_usable("step")
        if not self._observed and self._observer.timeline.window_steps >= _PATIENCE:
            self._faults.warn(
                "observe() has not been called, so gradient statistics are absent. Call "
                "recorder.observe(gradients, variables) in the training step; if that is a "
                "tf.function that ran before this Recorder was made, wrap it anew."
            )
        self._observer.advance(1)
        self._observer.record_initial()
        self._observer.prepare()

    def end_epoch(self, logs: Mapping[str, Any] | None = None) -> None:
        """Ends an epoch. Numbers in `logs` go into the record and to the scalars dashboard."""
        self._check_usable("end_epoch")
        if not isinstance(logs, Mapping | None):
            raise TypeError(f'logs must be a dict, such as {{"loss": 0.3}}. Received: {logs!r}')
        self._observer.write_scalars(logs)
        self._observer.end_epoch(logs)
        self._observer.begin_epoch()
        self._observer.prepare()

    def record(self) -> None:
        """Measures now. Gradient statistics are there only if a window happens to be open."""
        self._check_usable("record")
        self._observer.record()
        self._observer.prepare()

    def close(self) -> None:
        """Measures the last step, closes the file and prints any findings."""
        self._close(interrupted=False)

    def __enter__(self) -> "Recorder":
        self._check_usable("__enter__")
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._close(interrupted=kind is not None)

    def _close(self, interrupted: bool) -> None:
        if self._closed:
            return
        self._closed = True
        with self._contexts, contextlib.closing(self._writer):
            self._observer.finish(interrupted)
        if self._observer.is_chief and not interrupted:
            print_findings(self._directory, self._directory, self._faults, set())

    def _check_usable(self, method: str) -> None:
        if self._closed:
            raise RuntimeError(f"{method}() was called on a closed Recorder. Make a new one.")
        if tf.inside_function():
            raise RuntimeError(
                f"{method}() cannot run inside tf.function, where it would run only once. "
                "Call it from the Python loop; only observe() belongs in the traced step."
            )


def _plain(value: Any) -> Any:
    """So that `initial_step=optimizer.iterations` works."""
    return value.numpy()[()] if hasattr(value, "numpy") else value
