"""One `fit()` under observation."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tb_layerstats.backends.keras.fit.data import PART, FitData
from tb_layerstats.backends.keras.fit.driver import TrainDriver
from tb_layerstats.backends.keras.fit.earlier import earlier_fits
from tb_layerstats.backends.keras.fit.validation import ScoreWatcher
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.primitives import Nest
from tb_layerstats.backends.keras.private import fit_arguments
from tb_layerstats.backends.keras.probe import heads
from tb_layerstats.backends.keras.probe.examples import TensorExamples, as_batch, is_stream
from tb_layerstats.backends.keras.task import SAMPLING, count
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.limit import StepLimit
from tb_layerstats.core.measurement import Logs
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.reporter import Told
from tb_layerstats.core.training import LoopTraits, TrainingRun
from tb_layerstats.faults import Faults
from tb_layerstats.task.study import TaskStudy


class FitAdapter:
    """Make it as the first epoch begins: by then other callbacks have restored any checkpoint.

    Each engine has a subclass, which finds a way into the train and test steps.
    """

    _driver: type[TrainDriver]

    def __init__(
        self,
        instrument: Instrument[KerasNetwork],
        writer: Writer,
        params: dict,
        epoch: int,
        batch_summaries: bool,
        log_dir: str,
        handled: set,
        limit: StepLimit | None = None,
    ) -> None:
        self._network = network = instrument.network
        self.model = model = network.models[""]
        self._instrument, self._batch_summaries = instrument, batch_summaries
        self._faults: Faults = instrument.faults
        self._length = params.get("steps") or 0
        self._optimizer = getattr(model, "optimizer", None)
        self.earlier = earlier_fits(model)
        if params and self.earlier.fit_params is params:
            raise ValueError(
                "fit() was given two LayerStats callbacks; keep one. To measure a run in a second "
                "way, train with snapshots=True and use Replay.measure."
            )
        self.earlier.fit_params = params
        if unfinished := self.earlier.training():
            unfinished.on_checkpoint()
        self._state = self.earlier.state(self._optimizer, epoch, params)
        self._study = TaskStudy(task := network.task())
        task.targets.sample = self._study.training
        traits = LoopTraits(
            tells_of_beginnings=True,
            has_callbacks=True,
            synchronise=lambda logs: self.driver.synchronise(logs),
        )
        told = Told(self.earlier.printed[writer.directory], handled)
        tap = self._tap_of_fit = self._install_tap()
        tap.optimizer = self._optimizer
        network.lines.note_fit(tap.optimizers)
        self.training = TrainingRun(
            instrument, tap, self._study, writer, log_dir, traits, told, limit
        )
        tap.on_start = self.training.on_first_batch
        self._data = FitData(model, self.training)
        self.driver = self._driver(
            instrument, self.training, tap, self._study.training, self._data, self._length
        )
        self.driver.on_sampled = task.targets.add
        self._has_validated = False
        self._scores: ScoreWatcher | None = None
        self._uncounted: int | None = None

    def start(self, data: object) -> None:
        """Raises for wrong arguments, while nothing has been trained."""
        probes, options = self._instrument.probes, self._instrument.options
        if obstacle := self._network.obstacle_to_probing():
            self._faults.warn(f"gradients and activations are left out: {obstacle}.")
        elif not probes.examples:
            if data is None or self._is_needed_by_fit(data):
                memory = None if options.sizes_the_probe else self._network.reducer.memory
                examples = TensorExamples(options.most_examples, memory)
                self.driver.copying = probes.examples[""] = examples
            else:
                probes.read(data)
        self.training.on_train_begin(self._state)
        if obstacle:  # No batch will be looked at.
            self.driver.offer_start()
        else:
            with self._faults.guard(PART):
                self._data.begin(fit_arguments(self.model))
                self._study.audit_data = self._data.describe
                if self._tap_of_fit.sums_inputs is None:
                    self._tap_of_fit.sums_inputs = self._data.is_stream
        self.earlier.training = weakref.ref(self.training)
        self.earlier.note(self.training.progress, self._optimizer)

    def begin_epoch(self) -> None:
        self.driver.uneventful = 0
        self.training.on_epoch_begin()

    def begin_batch(self, batch: int, synchronise: Callable[[], object]) -> None:
        """Counts the batch before, if it did not pass through `train`, as in a loop that calls
        the hooks by hand."""
        if self._uncounted is not None:
            synchronise()
            self._count_batch()
        self._uncounted = batch

    def train(self, function: Callable, *arguments: Nest) -> Nest:
        self._uncounted = None
        if self._data.wants_trained_weights:
            with self._faults.guard(PART):
                self._data.add_trained_weights(self._weights_in(*arguments))
        return self.driver.run(function, *arguments)

    def begin_validation(self) -> None:
        with self._faults.guard(PART):
            self._data.begin_validation()
        if self._study.validation.wants_inputs and not self._network.obstacle_to_probing():
            with self._faults.guard(SAMPLING):
                self._count_arrays(fit_arguments(self.model).get("validation_data"))
        classifies = heads.may_classify(self.model, self._instrument.options.task)
        if not self._has_validated and (classifies or self._batch_summaries):
            self._has_validated, self._scores = True, self._watch_validation()
        if self._scores:
            self._scores.faults = self._faults
            due = self.training.on_validation_begin()
            memory = self._network.reducer.memory
            self._scores.curves = CurveCollector(memory) if due and classifies else None

    def run_validation(self, function: Callable, *arguments: Nest) -> Nest:
        if self._data.wants_scored_weights:
            with self._faults.guard(PART):
                self._data.add_scored_weights(self._weights_in(*arguments))
        if self._study.validation.wants_inputs and self.model.steps_per_execution == 1:
            arguments = self._sampling_batches(function, *arguments)
        return self.validate(function, *arguments)

    def validate(self, function: Callable, *arguments: Nest) -> Nest:
        raise NotImplementedError

    def end_validation(self, writer: Callable[[], Writer]) -> None:
        self._study.validation.close(is_whole=True)
        if self._scores and self._scores.curves:
            self.training.on_validation_end(self._scores.curves, writer())
            self._scores.curves = None

    def end_epoch(self, logs: Logs) -> None:
        self._count_batch()
        self._data.end_epoch()
        stopping = bool(getattr(self.model, "stop_training", False))
        whole = not stopping or self.training.progress.epoch_step == self._length
        self.training.on_epoch_end(logs, is_last=stopping, is_whole=whole)
        self.earlier.note(self.training.progress, self._optimizer)

    def finish(self, interrupted: bool = False) -> None:
        if self._scores:
            self._scores.curves = None
        self.earlier.training = lambda: None
        self.training.on_train_end(interrupted)
        self._data.close()
        # A step that fails on JAX takes the optimizer's variables with it.
        with contextlib.suppress(RuntimeError):
            self.earlier.note(self.training.progress, self._optimizer)

    def _count_arrays(self, data: object) -> None:
        """A sample of arrays stands for all of them, however they are sorted."""
        if isinstance(data, tuple | list) and not any(map(is_stream, data)):
            [batch] = TensorExamples.read(tuple(data), 256).batches
            for start in range(0, batch.size, 32):
                count(self._study.validation, batch.take(start, start + 32))
            self._study.validation.close(is_whole=True)
            self._study.validation.is_whole = True

    def _count_validation(self, batch: Nest) -> Nest:
        with self._faults.guard(SAMPLING):
            count(self._study.validation, on_host := as_batch(batch))
            self._data.add_validation_batch(on_host)
        return batch

    def _weights_in(self, *arguments: Nest) -> list[Nest]:
        """The trainable weights that a call of the train or the test function would use."""
        return list(self.model.trainable_variables)

    def _sampling_batches(self, function: Callable, *arguments: Nest) -> tuple:
        """Returns the test function's arguments, with the batch led through `_count_validation`."""
        raise NotImplementedError

    def _count_batch(self) -> None:
        batch, self._uncounted = self._uncounted, None
        if batch is not None:
            steps = self.model.steps_per_execution
            self.training.on_steps_end(min(steps, self._length - batch) if self._length else steps)

    def _install_tap(self) -> Any:
        raise NotImplementedError

    def _watch_validation(self) -> ScoreWatcher | None:
        raise NotImplementedError

    def _is_needed_by_fit(self, data: object) -> bool:
        """Whether reading `data=` could take batches from `fit()`, or change their order."""
        arguments = fit_arguments(self.model)
        if isinstance(data, Iterator) and data is arguments.get("validation_data"):
            self._faults.warn(
                "data= is the generator that validation reads, so the probe uses the first "
                "training batches instead. Pass a second generator, or arrays."
            )
            return True
        return is_stream(data) and data is arguments.get("x")
