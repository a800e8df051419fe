"""One `fit()` under observation."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras

from tb_layerstats.assemble.curves import Curves
from tb_layerstats.assemble.measurer import Measurer
from tb_layerstats.capture import heads, traces
from tb_layerstats.capture.examples import Examples, is_stream
from tb_layerstats.capture.randomness import own_random_streams
from tb_layerstats.capture.step_function import NotReplaceable, StepFunction
from tb_layerstats.capture.tap import Tap
from tb_layerstats.capture.variables import on_tensorflow
from tb_layerstats.faults import Faults
from tb_layerstats.findings import print_findings
from tb_layerstats.fit.driver import TestDriver, TrainDriver
from tb_layerstats.fit.hooks import TestHook, TrainHook
from tb_layerstats.fit.progress import progress_of
from tb_layerstats.observer import Logs, Observer
from tb_layerstats.summary.writer import RunWriter


class WatchedFit:
    """Make it as the first epoch begins: by then other callbacks have restored any checkpoint."""

    def __init__(
        self, measurer: Measurer, writer: RunWriter, params: dict, epoch: int, batch_summaries: bool
    ) -> None:
        self.model = model = measurer.subject.models[""]
        self._measurer, self._batch_summaries = measurer, batch_summaries
        self._faults: Faults = measurer.faults
        self._length = params.get("steps") or 0
        self._epochs = params.get("epochs")
        self._optimizer = getattr(model, "optimizer", None)
        self.progress = progress_of(model)
        if params and self.progress.fit_params is params:
            raise ValueError(
                "fit() was given two LayerStats callbacks; keep one. To measure a run in a second "
                "way, train with snapshots=True and use Replay.measure."
            )
        self.progress.fit_params = params
        start, self._recorded = self.progress.find_start(
            measurer.subject, self._optimizer, writer.directory, epoch, self._length
        )
        self.observer = Observer(measurer, self._install_tap(), writer, start, self._optimizer)
        if self._epochs:
            self.observer.timeline.final_epoch = start.epoch + self._epochs - epoch - 1
        self.driver = TrainDriver(model, self.observer, self._length)
        self._test: TestDriver | None = None
        self._test_hook: TestHook | None = None
        self._uncounted: int | None = None

    def start(self, log_dir: str, data: Any) -> None:
        """Raises for wrong arguments, while nothing has been trained."""
        observer, measurer = self.observer, self._measurer
        observer.begin_epoch(self._length)
        observer.keep_snapshots(log_dir)
        if on_tensorflow() and not measurer.examples:
            if data is None or self._is_needed_by_fit(data):
                self.driver.copying = measurer.examples[""] = Examples(measurer.options.probe_size)
            else:
                measurer.read_data(data)
        if measurer.subject.is_built():
            measurer.prepare_probes()
        self.progress.clock = observer.timeline.clock
        self.progress.anchor(self._optimizer)
        observer.hold_initial(self._recorded)
        self._recorded = []
        if not on_tensorflow():
            observer.record_initial()

    def begin_epoch(self) -> None:
        self.driver.coasting = 0
        self.observer.begin_epoch(self._length)

    def begin_batch(self, batch: int, synchronise: Callable[[], Any]) -> None:
        """Counts the batch before, if it did not pass through `train`: on other back ends, or
        in a loop that calls the hooks by hand."""
        if self._count_batch() and self.observer.timeline.step_is_due:
            synchronise()
            self.observer.record()
        self._uncounted = batch

    def train(self, function: Any, iterator: Any) -> Any:
        self._uncounted = None
        return self.driver.run(function, iterator)

    def begin_validation(self) -> None:
        options = self._measurer.options
        classifies = heads.may_classify(self.model, options.task)
        if self._test is None and on_tensorflow() and (classifies or self._batch_summaries):
            self._test = TestDriver(self.model)
            signature = (self._signature("test"), options.task)
            hook = TestHook(self._measurer.subject, options.task, self._faults, signature)
            self._test_hook = self._install("test", hook, "validation's precision-recall")
        if self._test_hook:
            self._test_hook.faults = self._faults
            timeline = self.observer.timeline
            due = timeline.epoch_is_due or timeline.clock.measured == self.observer.step
            self._test_hook.curves = Curves() if due and classifies else None

    def validate(self, function: Any, iterator: Any) -> Any:
        hook, driver = self._test_hook, self._test
        if hook and hook.curves and driver:
            if driver.can_see_all(function, iterator):
                return driver.run(function, iterator)
            hook.curves = None
        return function(iterator)

    def end_validation(self, writer: Callable[[], RunWriter]) -> None:
        if self._test_hook and self._test_hook.curves:
            self.observer.validation = self._test_hook.curves, writer()
            self._test_hook.curves = None

    def end_epoch(self, logs: Logs) -> None:
        self._count_batch()
        stopping = bool(getattr(self.model, "stop_training", False))
        clock = self.observer.timeline.clock
        whole = not stopping or clock.step - clock.epoch_start == self._length
        self.observer.end_epoch(logs, is_last=stopping, complete=whole)
        self.progress.anchor(self._optimizer)

    def finish(self, interrupted: bool = False) -> None:
        if self._test_hook:
            self._test_hook.curves = None
        self.observer.finish(interrupted)
        self.progress.anchor(self._optimizer)

    def report(self, run: str) -> None:
        if self.observer.is_chief:
            directory = self.observer.writer.directory
            print_findings(directory, run, self._faults, self.progress.findings)

    def _count_batch(self) -> bool:
        batch, self._uncounted = self._uncounted, None
        if batch is not None:
            steps = self.model.steps_per_execution
            self.observer.advance(min(steps, self._length - batch) if self._length else steps)
        return batch is not None

    def _install_tap(self) -> Tap:
        options = self._measurer.options
        tap = Tap(self._measurer.subject, options.check_numerics, self._faults)
        if not on_tensorflow():
            self._faults.warn(
                f"on Keras's {keras.backend.backend()} back end, only the stock output and weight "
                "statistics are recorded. Gradients, activations, information and "
                "precision-recall need KERAS_BACKEND=tensorflow."
            )
            return tap
        hook = TrainHook(tap, (self._signature("train"), options.check_numerics))
        installed = self._install("train", hook, "gradient statistics")
        return installed.tap if installed else tap

    def _install(self, kind: str, hook: Any, what: str) -> Any:
        """The hook that the model's function has afterwards, if any."""
        present = getattr(self.model, f"{kind}_function", None)
        if present is None:  # the hooks are being called by hand
            return None
        with self._faults.guard(f"preparing {what}", "They are left out"):
            try:
                with own_random_streams():
                    return StepFunction.install(self.model, kind, hook).hook
            except NotReplaceable as reason:
                earlier = present.hook if isinstance(present, StepFunction) else None
                loss = (
                    f"{what} keep the earlier fit's settings" if earlier else f"{what} are left out"
                )
                self._faults.warn(
                    f"{loss}, as observing this model could change its training: {reason}. "
                    "Call model.compile() again before fit() to have them."
                )
                return earlier
        return None

    def _signature(self, kind: str) -> Hashable:
        options = self._measurer.options
        summaries: Hashable = self._batch_summaries
        present = StepFunction.unwrap(getattr(self.model, f"{kind}_function", None))
        if summaries and traces.writes_summaries(present):
            summaries = object()  # that trace writes to a closed file
        return options.include, options.exclude, summaries

    def _is_needed_by_fit(self, data: Any) -> bool:
        """Whether reading `data=` could take batches from `fit()`, or change their order."""
        arguments = _fit_arguments(self.model)
        if isinstance(data, Iterator) and data is arguments.get("validation_data"):
            self._faults.warn(
                "data= is the generator that validation reads, so the probe uses the first "
                "training batches instead. Pass a second generator, or arrays."
            )
            return True
        return is_stream(data) and data is arguments.get("x")


def _fit_arguments(model: Any) -> dict[str, Any]:
    """Keras does not tell callbacks what it trains on; the call stack does."""
    frame = inspect.currentframe()
    while frame is not None:
        with contextlib.suppress(KeyError):
            if frame.f_code.co_name == "fit" and frame.f_locals["self"] is model:
                return {name: frame.f_locals[name] for name in ("x", "validation_data")}
        frame = frame.f_back
    return {}
