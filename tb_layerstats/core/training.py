"""One stretch of training: a back end tells it what happens, and it measures and writes.

The events come in this order. Only `on_train_begin` raises, and only for wrong arguments.

    on_train_begin
        on_epoch_begin
            on_first_batch                     before the first update
            on_steps_begin, on_steps_end       for each step, or each group that runs as one
            on_data_end                        if the data runs out
            on_validation_begin, on_validation_end, on_logs      after any step
        on_epoch_end
    on_train_end
    report

A directory that is in use is left as it is until the first step ends, or until `take_directory`.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tb_layerstats.core import schedules
from tb_layerstats.core.cost import CostMeter
from tb_layerstats.core.initial import InitialWeights
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.journal import READING, Journal
from tb_layerstats.core.logs import LogBuffer
from tb_layerstats.core.measurement import Logs, Measurement, numbers_in
from tb_layerstats.core.model import Key
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.reporter import Reporter, Told
from tb_layerstats.core.resume import TrainingState, find_start, is_new_run
from tb_layerstats.core.tap import Mode, Tap
from tb_layerstats.core.timeline import Progress, Timeline
from tb_layerstats.core.tracing import Tracer
from tb_layerstats.core.windows import PART, GradientWindows
from tb_layerstats.storage.earlier import has_snapshots
from tb_layerstats.storage.history import History
from tb_layerstats.storage.read_back import read_back
from tb_layerstats.storage.record import RUN, Moment, Record, Tensor
from tb_layerstats.storage.trace import Block
from tb_layerstats.task import study as task_study

_LEAP_MEASUREMENTS = 8
"""The most measurements that leaps of the trace add to the default schedule."""
_MOST_SKIPPED = 32
"""After this many steps a loss scaler has let an update through, even if none was seen."""


@dataclass(frozen=True)
class LoopTraits:
    """What the core has to know about the loop that sends the events."""

    tells_of_beginnings: bool = False
    """The back end calls `on_epoch_begin` and `on_steps_begin`. Where it cannot, each step and
    each epoch begins as the one before it ends."""
    has_callbacks: bool = False
    """Other code may swap the weights or change the rate between an epoch's last step and
    `on_epoch_end`, so an epoch's end is measured straight after that step."""
    is_collective: bool = False
    """Every process takes part in a measurement, so none may come about on one process alone."""
    synchronise: Callable[[Logs], Logs] = lambda logs: logs
    """Called before a measurement between two steps. It makes the model's variables hold the
    latest step's result, and returns that step's logs in a form that stays readable."""


@dataclass
class _StepResults:
    """What is known of the latest step. The next step replaces it."""

    logs: Logs = None
    ends_epoch: bool = True
    validation: tuple[CurveCollector, Writer] | None = None
    """The validation pass after this step, and where its summaries go."""
    measurement: Measurement | None = None
    """A measurement of an epoch's last step, which waits for the epoch's logs."""


class TrainingRun:
    def __init__(
        self,
        instrument: Instrument,
        tap: Tap,
        study: task_study.TaskStudy,
        writer: Writer,
        log_dir: str,
        traits: LoopTraits | None = None,
        told: Told | None = None,
    ) -> None:
        self.faults = instrument.faults
        self.batch_size = 0
        """The examples in one step, over all processes. The back end sets it once it is known."""
        self._instrument, self._tap, self._study = instrument, tap, study
        self._log_dir, self._traits = log_dir, traits or LoopTraits()
        self._is_first_process = instrument.network.is_chief()
        self.is_waiting = False
        """The directory is in use, and nothing has been trained that could go into it."""
        options, streams = instrument.options, instrument.network.own_random_streams
        reporter = Reporter(
            options.on_finding, self.faults, streams, writer.directory, told or Told()
        )
        self._journal = Journal(writer, self.faults, reporter)
        self._logged = LogBuffer(writer, self.faults)
        self._cost = CostMeter(self.faults)
        self._latest = _StepResults()
        self._spare_measurements = 0 if options.schedule else _LEAP_MEASUREMENTS
        self._initial: InitialWeights | None = None
        self._rewinds_to: Record | None = None
        self._blamed: tuple[Key, int] | None = None
        self._is_observed = True
        self._uneventful_until = 0
        """Where the back end tells of no beginnings, nothing is due up to this step."""

    @property
    def progress(self) -> Progress:
        return Progress(self._timeline.clock)

    @property
    def window_steps(self) -> int:
        """The steps that the open gradient window has covered."""
        return self._timeline.window_steps

    @property
    def logs(self) -> Mapping[str, object]:
        """What has been logged for the latest step."""
        return self._latest.logs or {}

    def on_train_begin(self, state: TrainingState) -> None:
        """Finds the step to start from, and copies the weights of the start.

        If a checkpoint is loaded before the first step ends, the back end may call it again.
        """
        if self._journal.last:
            return
        network, options = self._instrument.network, self._instrument.options
        history = self._read_history()
        start = find_start(state, history.moments, network)
        self._start, is_new = start.step, self._is_new_run(start.step, history)
        history = History("", []) if is_new else history
        timeline = self._timeline = Timeline(self._schedule(), options.gradient_window, *start)
        self._epoch_length = length = state.epoch_length
        timeline.begin_epoch(length, state.step % length if state.step and length else 0)
        timeline.expect_end(state.last_step)
        if state.epochs_left:
            timeline.final_epoch = start.epoch + state.epochs_left - 1
        self._windows = GradientWindows(self._tap, timeline, self.faults)
        self._tracer = Tracer(
            self._tap.steps if self._is_chief else None,
            network,
            self._journal.writer,
            self.faults,
            history,
            self._on_leap,
            self._on_block,
            warns_of_gap=state.earlier is None,  # This process knows what it has not observed.
        )
        self._logged.begin(start.step, history.logs)
        self._journal.snapshots = None
        if not is_new:
            self._open_snapshots()
        if network.is_built():
            self._instrument.probes.prepare()
        if self._is_chief:
            is_used = self._journal.writer.hold_if_used()
            self.is_waiting = is_used or is_new or bool(history.records)
            self._journal.writer.open_or_explain()
            self._continue(history)
        else:
            self._journal.writer.release()
        self._tap.begin(self.faults, self._on_sight)
        self._go_on()

    def take_directory(self) -> None:
        """From here on the run is written. An earlier one that it does not resume is set aside."""
        if self.is_waiting and self._is_chief:
            self.is_waiting = False
            # Another run may have come or gone since training began.
            writes = bool(self._journal.writer.directory)
            if writes and self._is_new_run(self._start, self._read_history()):
                self._journal.set_aside(self._log_dir)
                self._journal.snapshots = None
            self._journal.writer.release()
            if self._rewinds_to:
                self._journal.rewind_to(self._rewinds_to)
            with self.faults.guard("saving a snapshot"):
                self._open_snapshots()

    def on_epoch_begin(self) -> None:
        """The first epoch begins with `on_train_begin`."""
        self._timeline.begin_epoch(self._epoch_length)

    def on_steps_begin(self, is_observed: bool = True) -> int:
        """Readies the tap for the next steps, and returns how many of them may run as one.

        Steps that are not observed, as under a profiler, open no window and are not measured.
        """
        self._is_observed = is_observed
        most = 1 if self._checks_numerics else schedules.NEVER
        if not is_observed:
            self._windows.close()
            return most
        if self._timeline.step_is_due:
            self._synchronise()
            self._record()
        return min(self._windows.prepare(), most) if self._is_chief else schedules.NEVER

    def on_first_batch(self, untouched: bool = False) -> None:
        """The probe has been offered the first batch, and no weight has been updated yet.

        Unless the weights of the start have been copied, they are measured now. It may come again.
        If the model is `untouched` even by a forward pass, it is measured just as it is.
        """
        if (initial := self._initial) and self.awaits_first_batch:
            with self._instrument.probes.as_they_are():
                initial.measurement = self._measure_initial(initial, untouched)

    @property
    def awaits_first_batch(self) -> bool:
        """The weights of the start are neither copied nor measured, and must not change yet."""
        if (initial := self._initial) is None:
            return False
        return not (initial.is_copied or initial.measurement) and self._is_at(initial)

    def forget_the_start(self) -> None:
        """Its weights have changed before they could be measured."""
        self._initial = None

    def uneventful_steps(self) -> int:
        """How many steps from here need no `on_steps_begin`, as no window or measurement is due."""
        if self._checks_numerics or self._tap.mode != Mode.CLOSED:
            return 0
        return min(self._timeline.closed_steps(), self._tracer.steps_to_fetch(self._step) - 1)

    def on_steps_end(self, count: int = 1, logs: Logs = None, loss: object = None) -> None:
        """Counts the steps, and measures if that is due. `loss` is for a tap that cannot see it."""
        if self.is_waiting:
            self.take_directory()
        timeline = self._timeline
        timeline.advance(count)
        if not (memory := self._instrument.network.reducer.memory).has_updated:
            is_late = timeline.clock.step - self._start >= _MOST_SKIPPED
            memory.has_updated = is_late or bool(self._tap.optimizer_names())
        if self._is_chief:
            self._tracer.advance(timeline.clock, count, loss)
        self._latest = _StepResults(logs, ends_epoch=False)
        self._windows.forget_earlier()
        if timeline.clock.step <= self._uneventful_until and not self._initial:
            return
        if self._checks_numerics:
            self._check_numerics()
        if not self._is_observed:
            return
        initial = self._initial
        if initial and (not initial.is_copied or self._instrument.probes.has_all_examples):
            self._synchronise()
            self._record_initial()
        if self._traits.has_callbacks and timeline.at_expected_epoch_end:
            self.on_data_end()
        elif timeline.step_is_due:
            self._synchronise()
            self._record()
        self._go_on()

    def on_checkpoint(self) -> None:
        """Training may resume from here, so the trace is written as far as the device has come."""
        if self._is_chief:
            self._tracer.write_now()

    def on_data_end(self) -> None:
        """The latest step seems to be the epoch's last, so it is measured before callbacks act."""
        if self._is_chief:
            self._tracer.end_epoch(self._step)
        is_new = self._timeline.clock.measured != self._step and not self._latest.measurement
        if self._timeline.epoch_is_due and is_new and self._is_chief:
            self._synchronise()
            self._study.training.close(is_whole=True)
            self._record_initial()
            with self.faults.guard("measuring"):
                out = self._latest.measurement = self._measure()
                self._journal.save_snapshot(out, self._instrument.probes.examples)

    def on_validation_begin(self) -> bool:
        """Returns whether the latest step gets a record, to which the pass could add curves."""
        timeline, traits = self._timeline, self._traits
        is_free = not (self._instrument.options.schedule or traits.is_collective)
        # A loop that never ends an epoch would otherwise have few of its passes recorded.
        if is_free and not traits.tells_of_beginnings and not timeline.clock.epoch:
            if timeline.is_far_from_measurement:
                self._record()
            timeline.expect_validation()
            self._go_on()
        return timeline.epoch_is_due or timeline.clock.measured == self._step

    def on_validation_end(self, curves: CurveCollector, writer: Writer) -> None:
        """The curves go to the validation run's `writer` with the latest step's next logs."""
        self._latest.validation = curves, writer

    def on_logs(self, logs: Mapping[str, object], only_if_measured: bool = False) -> None:
        """Adds what became known after the latest step, to its record too if it has one.

        The values are read later, so they may be on a device and must not change. They are stored
        and go to the scalars dashboard at any step, unless they count `only_if_measured`.
        """
        if self._is_chief and not only_if_measured:
            self._logged.add(self._step, self._timeline.clock.epoch, logs)
        self._latest.logs = {**self.logs, **logs}
        if (out := self._journal.last) and out.moment.step == self._step:
            with self.faults.guard("measuring"):
                self._write(out)

    def on_epoch_end(
        self, logs: Logs, is_last: bool = False, is_whole: bool = True, scalars: bool = False
    ) -> None:
        """Ends an epoch.

        Args:
            logs: The epoch's own, which are added to those of its last step.
            is_last: Training stops here, so this epoch is measured whatever the schedule says.
            is_whole: False for an epoch that was cut short, and so says nothing of their length.
            scalars: Also write the logs for the scalars dashboard, as Keras's stock callback does.
        """
        timeline = self._timeline
        if scalars and self._is_chief:
            self._journal.write_scalars(timeline.clock.epoch, logs)
        self._latest.logs, self._latest.ends_epoch = {**self.logs, **(logs or {})}, True
        is_due = is_last or timeline.epoch_is_due or self._is_first_bad_loss()
        timeline.end_epoch(is_whole)
        self._study.training.close(is_whole)
        if timeline.clock.measured == self._step:
            self._record_initial()
            if (out := self._journal.last) and out.moment.step == self._step:
                with self.faults.guard("measuring"):
                    self._write(self._dated(out))
        elif is_due:
            self._record()
        if self._is_chief:
            self._tracer.end_epoch(self._step)
        self._instrument.probes.close()  # The next epoch would only repeat its examples.
        if not self._traits.tells_of_beginnings:
            self.on_epoch_begin()
        self._go_on()

    def measure_now(self) -> None:
        """Measures the latest step, unless that has been done."""
        self.take_directory()
        self._record()
        self._go_on()

    def on_train_end(self, interrupted: bool = False) -> None:
        """After an interruption nobody knows whether the last step ran, so it is not measured."""
        try:
            self._record_initial()
            if not interrupted or self._latest.measurement:
                self._record()
        finally:
            self.detach()

    def detach(self) -> None:
        """Ends the run without another measurement, and frees what the tap holds."""
        self._initial = None
        if self._is_chief:
            self._tracer.flush(is_last=True)
            self._logged.flush()
        self._windows.close()
        with self.faults.guard(PART):
            self._tap.end()

    def report(self) -> None:
        """Tells of the whole run's findings. Call it once the writer is closed."""
        if self._is_chief and self._journal.writer.directory and not self.is_waiting:
            self._journal.conclude()

    @property
    def _step(self) -> int:
        return self._timeline.clock.step

    @property
    def _is_chief(self) -> bool:
        return self._is_first_process and not self.faults.is_inherited

    @property
    def _checks_numerics(self) -> bool:
        is_wanted = self._instrument.options.check_numerics and self._blamed is None
        return is_wanted and not self.faults.is_inherited

    def _is_new_run(self, step: int, history: History) -> bool:
        with self.faults.guard(READING, "Earlier records are set aside"):
            if not step and not history.records and self._instrument.options.snapshots:
                return self._is_chief and has_snapshots(self._log_dir)
            return is_new_run(step, history, self._instrument.network)
        return True

    def _open_snapshots(self) -> None:
        if self._instrument.options.snapshots and self._is_chief and not self._journal.snapshots:
            network, expected = self._instrument.network, self._timeline.expected_measurements()
            self._journal.snapshots = network.snapshots(self._log_dir, self.faults, expected)

    def _read_history(self) -> History:
        if self._is_chief:
            with self.faults.guard(READING, "Earlier records are ignored"):
                return read_back(self._journal.writer.directory or self._log_dir)
        return History("", [])

    def _continue(self, history: History) -> None:
        """Arranges for the first record, unless the directory has one of this step already."""
        # Every process has to send its part of the first record, or none.
        records = history.records if self._step and not self._traits.is_collective else []
        known = next((each for each in records if each.moment.step == self._step), None)
        self._initial = None
        self._rewinds_to = None if not records or known is records[-1] else known
        if known is None:
            # Processes that measure together must do so at the same time, whatever their budgets.
            copies = self._instrument.options.snapshots or (
                False if self._traits.is_collective else None
            )
            self._initial = InitialWeights(self._instrument.network, self._moment(0), copies)
            self._on_sight(untouched=True)

    def _go_on(self) -> None:
        if not self._traits.tells_of_beginnings:
            self.on_steps_begin()
            is_sure = not self._timeline.may_open_unforeseen
            self._uneventful_until = self._step + is_sure * self.uneventful_steps()

    def _synchronise(self) -> None:
        self._latest.logs = self._traits.synchronise(self._latest.logs)

    def _check_numerics(self) -> None:
        with self.faults.guard("check_numerics"):
            if key := self._tap.first_nonfinite():
                self._blamed = key, self._step
                self._journal.blame(key, self._step)
                self._synchronise()
                self._record()

    def _on_block(self, block: Block, has_leapt: bool) -> None:
        self._logged.flush()
        self._journal.reporter.add_block(block, has_leapt)

    def _on_leap(self) -> None:
        if self._spare_measurements and self._timeline.measure_soon():
            self._spare_measurements -= 1
            self._uneventful_until = 0

    def _on_sight(self, untouched: bool) -> None:
        if self._journal.snapshots and self._journal.last is None:
            self._journal.snapshots.check()  # A model that was built late can be compared only now.
        if self._initial and self._is_at(self._initial):
            with self.faults.guard("copying the initial weights"):
                self._initial.copy_new(untouched)

    def _record_initial(self) -> None:
        """Measures the weights of the start, on the examples that the probe has by now."""
        if self.is_waiting or not self._is_chief:
            return
        initial, self._initial = self._initial, None
        if initial is None:
            return
        out, probes = initial.measurement, self._instrument.probes
        if out is None and (initial.is_copied or self._is_at(initial)):
            probes.close()
            out = self._measure_initial(initial)
        if out:
            with self.faults.guard("measuring"):
                self._journal.write(
                    out, probes.examples, initial.values() if initial.is_copied else None
                )

    def _measure_initial(
        self, initial: InitialWeights, untouched: bool = False
    ) -> Measurement | None:
        with self.faults.guard("measuring"), self._cost.measuring():
            values = None if untouched else initial.values()
            if values or untouched:
                out = self._instrument.measure(initial.moment, values=values)
                self._instrument.study_task(out, self._study)
                return out
        return None

    def _is_at(self, initial: InitialWeights) -> bool:
        return initial.moment.step == self._step

    def _record(self) -> None:
        self._record_initial()
        if self._timeline.clock.measured != self._step:
            if self._is_chief:
                with self.faults.guard("measuring"):
                    self._write(self._dated(self._latest.measurement or self._measure()))
            self._timeline.mark_measured()
            self._windows.close()

    def _measure(self) -> Measurement:
        self._tracer.flush()
        self._logged.flush()
        if math.isnan(loss := self._tracer.recent_loss):
            loss = numbers_in(self.logs).get("loss", math.nan)
        with self._cost.measuring():
            self._instrument.probes.close()
            gradients = self._windows.collect()
            out = self._instrument.measure(self._moment(gradients.steps), gradients)
            self._instrument.study_task(out, self._study, loss)
        if self._blamed:
            (layer, name), step = self._blamed
            role = "activation" if name.partition("_")[0] == "output" else "weight"
            out.add(Tensor(layer, name, role) if layer else RUN, {"first_nonfinite_step": step})
        return out

    def _dated(self, out: Measurement) -> Measurement:
        """The epoch may have ended since `out` was measured."""
        now = self._timeline.moment(self._latest.ends_epoch, out.window_steps)
        out.moment = dataclasses.replace(
            out.moment,
            epoch=now.epoch,
            epoch_step=now.epoch_step,
            epoch_length=now.epoch_length,
            population=now.population,
        )
        return out

    def _write(self, out: Measurement) -> None:
        """Writes the latest step's measurement with all that is known of that step."""
        with self.faults.guard("reading the logs"):
            out.add_logs(self.logs)
        if out.task:
            with self.faults.guard(task_study.PART), np.errstate(all="ignore"):
                out.task = self._study.with_validation(out.task)
        if self._latest.validation:
            (curves, writer), self._latest.validation = self._latest.validation, None
            with self.faults.guard("precision-recall"):
                writer.write(self._step, curves.finish(out, "val_average_precision", "Validation"))
        self._journal.write(out, self._instrument.probes.examples)

    def _moment(self, window_steps: int) -> Moment:
        moment = self._timeline.moment(self._latest.ends_epoch, window_steps)
        moment = dataclasses.replace(moment, batch_size=self.batch_size)
        with self.faults.guard("reading the optimizer's step"):
            names = " + ".join(sorted(self._tap.optimizer_names()))
            steps = self._tap.optimizer_steps()
            moment = dataclasses.replace(moment, optimizer_steps=steps, optimizer=names)
        return moment

    def _is_first_bad_loss(self) -> bool:
        with self.faults.guard("reading the logs"):
            is_bad = not math.isfinite(numbers_in(self.logs).get("loss", 0))
            return is_bad and not self._journal.nonfinite_said
        return False

    def _schedule(self) -> schedules.Schedule:
        function = self._instrument.options.schedule
        if function is None or isinstance(function, schedules.Schedule):
            return function or schedules.Default()

        def ask(epoch: int) -> bool | None:
            guard = self.faults.guard("the schedule", "The default one stands in")
            with guard, self._instrument.network.own_random_streams():
                return bool(function(epoch))
            return None

        return schedules.Asked(ask)
