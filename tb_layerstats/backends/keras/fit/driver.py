"""Stands in for the model's train and test functions, one call at a time.

Keras's batch hooks do not show the data or how many batches a call ran, and overriding the one at
the batch's end would make the host wait for the accelerator at every step.

It copies the probe's batches as they pass, and splits a call of `steps_per_execution` batches where
a window starts or ends inside it.
"""

import contextlib
from collections.abc import Callable, Iterable

import keras

from tb_layerstats.backends.keras import task
from tb_layerstats.backends.keras.fit.data import PART, FitData
from tb_layerstats.backends.keras.model.step_inputs import StepInputs
from tb_layerstats.backends.keras.network import KerasNetwork
from tb_layerstats.backends.keras.primitives import Nest, primitives
from tb_layerstats.backends.keras.probe.examples import (
    Batch,
    TensorExamples,
    as_batch,
    batch_size_of,
)
from tb_layerstats.collector import young_collections_only
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.measurement import Logs
from tb_layerstats.core.tap import Tap
from tb_layerstats.core.training import TrainingRun
from tb_layerstats.task.data import DataSample


def intercept_next_call(
    model: keras.Model, name: str, run: Callable[..., Nest], on_error: Callable[[], None]
) -> None:
    """The next call of `model.<name>` becomes `run(function, *arguments)`.

    No hook runs after Ctrl-C or an error. So it undoes itself first, and then calls `on_error`.
    """
    attributes = vars(model)
    function = getattr(attributes[name], "replaces", attributes[name])

    def once(*arguments: Nest) -> Nest:
        if attributes[name] is once:
            attributes[name] = function
        try:
            return run(function, *arguments)
        except primitives().end_of_data:
            raise
        except BaseException:
            on_error()
            raise

    once.replaces = function  # type: ignore[attr-defined]
    attributes[name] = once


def undo_interception(model: keras.Model) -> None:
    """Undoes `intercept_next_call` where another callback raised before the call came."""
    for name in ("train_function", "test_function"):
        if hasattr(function := getattr(model, name, None), "replaces"):
            vars(model)[name] = function.replaces  # type: ignore[union-attr]


class TrainDriver:
    """Each engine has a subclass, which knows the arguments of its train function."""

    def __init__(
        self,
        instrument: Instrument[KerasNetwork],
        training: TrainingRun,
        tap: Tap,
        sample: DataSample,
        data: FitData,
        epoch_length: int,
    ) -> None:
        """`sample` takes training's first batches, for the study of the task."""
        self._instrument, self._model = instrument, instrument.network.models[""]
        self._training, self._tap, self._sample = training, tap, sample
        self._data, self._epoch_length = data, epoch_length
        self.copying: TensorExamples | None = None
        """The probe's examples, while training's batches are copied into them."""
        self.on_sampled: Callable[[Batch], None] = lambda batch: None
        """It gets each batch that the sample gets."""
        self.may_refuse = True
        """Whether examples that do not suit the model are an error, or only a warning."""
        self.uneventful = 0
        """How many of the next calls need only be counted, which `run_uneventful` does."""
        self.paused = False
        """While the profiler runs, steps open no window and bring no measurement."""

    def run_uneventful(self, function: Callable, *arguments: Nest) -> Nest:
        result = function(*arguments)
        self.uneventful -= 1
        self._training.on_steps_end(1, result)
        return result

    def run(self, function: Callable, *arguments: Nest) -> Nest:
        self.uneventful = 0
        # The first call traces the step, which makes objects by the hundred thousand.
        is_first = not self._training.batch_size
        try:
            with young_collections_only() if is_first else contextlib.nullcontext():
                return self._run(function, *arguments)
        except primitives().end_of_data:
            self._training.on_data_end()
            raise

    def _run(self, function: Callable, *arguments: Nest) -> Nest:
        raise NotImplementedError

    def synchronise(self, logs: Logs) -> Logs:
        """See `LoopTraits.synchronise`."""
        return logs

    def offer_start(self) -> None:
        """Has step 0 measured, if that cannot wait. What the first trace has yet to show of a
        model, the tap waits for."""
        network = self._instrument.network
        if network.is_built() and network.step_inputs.are_custom is not None:
            self._training.on_first_batch(untouched=True)

    def _prepare(self) -> int:
        """Returns how many steps may run as one."""
        return self._training.on_steps_begin(is_observed=not self.paused)

    def _wants_batches(self) -> bool:
        is_copying = self.copying is not None and not self.copying.is_full
        is_wanted = self._sample.wants_inputs or self._data.wants_batches
        is_counting = is_wanted and not primitives().obstacle()
        return is_copying or is_counting or not self._training.batch_size

    def _on_first_batch(self, batch: Nest) -> None:
        """Raises, before the first step, if `data=` suits neither `train_step` nor a `call`."""
        network, probes = self._instrument.network, self._instrument.probes
        self._training.batch_size = batch_size_of(batch)
        for examples in probes.examples.values():
            if examples is not self.copying:
                examples.batch_size = self._training.batch_size
        given = probes.examples.get("")
        is_open = network.step_inputs.are_custom is not False and not probes.ready
        if is_open and isinstance(given, TensorExamples) and not given.resembles(batch):
            network.step_inputs = StepInputs()
            if self.may_refuse:
                probes.prepare()
            else:
                probes.try_to_prepare(self._training.faults)

    def _sample_batches(self, batches: Iterable[Nest]) -> None:
        training, copying = self._training, self.copying
        for batch in batches:
            if is_first := not training.batch_size:
                self._on_first_batch(batch)
            if self._sample.wants_inputs or self._data.wants_batches:
                with training.faults.guard(PART):
                    self._data.add_batch(batch)
            if self._sample.wants_inputs:
                with training.faults.guard(task.SAMPLING):
                    task.count(self._sample, on_host := as_batch(batch))
                    self.on_sampled(on_host)
            if copying and not copying.is_full:
                try:
                    copying.add(batch)
                except Exception as error:
                    training.faults.report("copying the probe's examples", error, "Pass data=")
                    copying.close()
            if is_first:
                self.offer_start()
