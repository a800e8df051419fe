"""One stretch of training: a back end tells it what happens, and it measures and writes.

The events come in this order. Only `on_train_begin` raises, and only for wrong arguments.

    on_train_begin
        on_epoch_begin
            on_first_batch                     before the first update
            on_steps_begin, on_steps_end       for each step, or each group that runs as one
            on_data_end                        if the data runs out
            on_validation_begin, on_validation_end, on_logs, on_early_signs      after any step
        on_epoch_end
    on_train_end
    report

A directory that is in use is left as it is until the first step ends, or until `take_directory`.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tb_layerstats.core import schedules
from tb_layerstats.core.directory import RunDirectory
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.journal import Journal
from tb_layerstats.core.last_line import Ending
from tb_layerstats.core.limit import StepLimit
from tb_layerstats.core.logs import LogBuffer
from tb_layerstats.core.measurement import Logs
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.records import Records, StepResults
from tb_layerstats.core.reporter import Reporter, Told, Voice
from tb_layerstats.core.resume import TrainingState
from tb_layerstats.core.resume_audit import ResumeAudit
from tb_layerstats.core.tap import Mode, Tap
from tb_layerstats.core.timeline import Progress, Timeline
from tb_layerstats.core.tracing import Tracer
from tb_layerstats.core.windows import PART, GradientWindows
from tb_layerstats.storage.trace import Block
from tb_layerstats.task import study as task_study
from tb_layerstats.task.summary import Loop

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
        limit: StepLimit | None = None,
    ) -> None:
        self._limit, self._stop = limit, schedules.NEVER
        self.faults = instrument.faults
        self._instrument, self._tap, self._study = instrument, tap, study
        self._traits = traits or LoopTraits()
        options, streams = instrument.options, instrument.network.own_random_streams
        # After a limit's last step, the command prints the findings itself.
        voice = Voice(tells_findings=limit is None, tells_last_line=not options.quiet)
        reporter = Reporter(options.on_finding, self.faults, streams, writer, told or Told(), voice)
        self._journal = Journal(writer, self.faults, reporter)
        self._log_dir, self._home, self._is_interrupted = log_dir, writer.directory, False
        self._logged = LogBuffer(writer, self.faults)
        self._directory = RunDirectory(log_dir, instrument, self._journal)
        self._records = Records(instrument, study, self._journal)
        self._spare_measurements = 0 if options.schedule else _LEAP_MEASUREMENTS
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
        return self._records.logs

    @property
    def is_waiting(self) -> bool:
        """The directory is in use, and nothing has been trained that could go into it."""
        return self._directory.is_waiting

    @property
    def is_at_limit(self) -> bool:
        """The back end now has to end the run, and then to call the limit's `on_reached`."""
        return self._step >= self._stop

    @property
    def batch_size(self) -> int:
        """The examples in one step, over all processes. The back end sets it once it is known."""
        return self._records.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._records.batch_size = size

    def on_train_begin(self, state: TrainingState) -> None:
        """Finds the step to start from, and copies the weights of the start.

        If a checkpoint is loaded before the first step ends, the back end may call it again.
        """
        if self._journal.last:
            return
        network, options = self._instrument.network, self._instrument.options
        start, history = self._directory.find_start(state)
        schedule = schedules.chosen(options.schedule, self.faults, network.own_random_streams)
        if self._limit:
            self._records.stop = self._stop = start.step + self._limit.left
            self._instrument.probes.expect_stop(self._stop)
            if not options.schedule:
                schedule = schedules.until(self._stop - self._limit.steps, self._stop)
        timeline = self._timeline = Timeline(schedule, options.gradient_window, *start)
        timeline.expect_stop(self._stop)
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
        self._tracer.awaits_leaps = self._spare_measurements > 0
        self._logged.begin(start.step, history.logs)
        self._resume = ResumeAudit(self._instrument, self._directory.earlier, start.step, state)
        if self._is_chief and not self._traits.is_collective:
            self._resume.compare_weights()
        self._records.begin(timeline, self._windows, self._resume)
        self._directory.check_snapshots(timeline)
        if network.is_built():
            self._instrument.probes.prepare()
        self._directory.open(history)
        # Processes that measure together all send their part of the first record, and at the same
        # time, whatever their budgets.
        is_alone = not self._traits.is_collective
        if self._is_chief and not (is_alone and self._directory.resume_from_record(history)):
            self._records.expect_initial(options.snapshots or (None if is_alone else False))
            self._on_sight(untouched=True)
        self._tap.begin(self.faults, self._on_sight)
        self._go_on()

    def take_directory(self) -> None:
        """From here on the run is written. An earlier one that it does not resume is set aside."""
        self._directory.take()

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
        self._records.measure_initial_now(untouched)

    @property
    def awaits_first_batch(self) -> bool:
        """The weights of the start are neither copied nor measured, and must not change yet."""
        return self._records.awaits_first_batch

    def forget_the_start(self) -> None:
        """Its weights have changed before they could be measured."""
        self._records.initial = None

    def forget_the_latest_step(self) -> None:
        """The same for the latest step."""
        self._timeline.mark_measured()

    def uneventful_steps(self) -> int:
        """How many steps from here need no `on_steps_begin`, as no window or measurement is due."""
        if self._checks_numerics or self._tap.mode != Mode.CLOSED:
            return 0
        closed = self._timeline.steps_in(Mode.CLOSED)
        return min(closed, self._tracer.steps_to_fetch(self._step) - 1)

    def on_steps_end(self, count: int = 1, logs: Logs = None, loss: object = None) -> None:
        """Counts the steps, and measures if that is due. `loss` is for a tap that cannot see it."""
        if self._directory.is_waiting:
            self.take_directory()
        timeline = self._timeline
        timeline.advance(count)
        if not (memory := self._instrument.network.reducer.memory).has_updated:
            is_late = timeline.clock.step - self._directory.start >= _MOST_SKIPPED
            memory.has_updated = is_late or bool(self._tap.optimizer_names())
        if self._is_chief:
            self._tracer.advance(timeline.clock, count, loss)
        self._records.latest = StepResults(logs, ends_epoch=False)
        self._windows.forget_earlier()
        if timeline.clock.step <= self._uneventful_until and not self._records.initial:
            return
        if self._checks_numerics:
            self._check_numerics()
        if not self._is_observed:
            return
        initial = self._records.initial
        if initial and (not initial.is_copied or self._instrument.probes.has_all_examples):
            self._synchronise()
            self._record_initial()
        elif initial and not (timeline.step_is_due or timeline.at_expected_epoch_end):
            self._records.preview(self._synchronise)
        if self._traits.has_callbacks and timeline.at_expected_epoch_end:
            self.on_data_end()
        elif timeline.step_is_due:
            self._synchronise()
            self._record()
        self._go_on()

    def on_early_signs(self, loop: Loop, audits_targets: bool) -> None:
        """The first steps may prove a fault in the `loop`, or in the targets, before a measurement.

        The audit reads the first batches, so it may be asked for only if they are on the host.
        """
        if self._is_chief:
            self._records.preview_loop(loop, audits_targets)

    def on_checkpoint(self) -> None:
        """Training may resume from here, so the trace is written as far as the device has come."""
        if self._is_chief:
            self._tracer.write_now()

    def on_data_end(self) -> None:
        """The latest step seems to be the epoch's last, so it is measured before callbacks act."""
        if self._is_chief:
            self._tracer.end_epoch(self._step)
        is_new = not (
            self._timeline.clock.measured == self._step or self._records.latest.measurement
        )
        if self._timeline.epoch_is_due and is_new and self._is_chief:
            self._synchronise()
            self._study.training.close(is_whole=True)
            self._record_initial()
            self._records.measure_ahead(self._flush())

    def on_validation_begin(self) -> bool:
        """Returns whether the latest step gets a record, to which the pass could add curves."""
        timeline, traits = self._timeline, self._traits
        # Validation may need the window's memory. Once the record is written, it is the next one.
        if self._records.latest.measurement and timeline.clock.measured != self._step:
            self._windows.close()
            self._uneventful_until = 0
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
        self._records.latest.validation = curves, writer

    def on_logs(self, logs: Mapping[str, object], only_if_measured: bool = False) -> None:
        """Adds what became known after the latest step, to its record too if it has one.

        The values are read later, so they may be on a device and must not change. They are stored
        and go to the scalars dashboard at any step, unless they count `only_if_measured`.
        """
        if self._is_chief and not only_if_measured:
            self._logged.add(self._step, self._timeline.clock.epoch, logs)
        self._records.latest.logs = {**self.logs, **logs}
        self._records.write_again()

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
        latest = self._records.latest
        latest.logs, latest.ends_epoch = {**self.logs, **(logs or {})}, True
        is_due = is_last or timeline.epoch_is_due or self._records.is_first_bad_loss()
        timeline.end_epoch(is_whole)
        self._study.training.close(is_whole)
        if timeline.clock.measured == self._step:
            self._record_initial()
            self._records.write_again(has_ended_epoch=True)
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
        self._is_interrupted = interrupted
        try:
            self._record_initial()
            if not interrupted or self._records.latest.measurement:
                self._record()
        finally:
            self.detach()

    def detach(self) -> None:
        """Ends the run without another measurement, and frees what the tap holds."""
        self._records.initial = None
        if self._limit:
            self._limit.left = max(self._stop - self._step, 0)
        if self._is_chief:
            self._tracer.flush(is_last=True)
            self._logged.flush()
        self._windows.close()
        with self.faults.guard(PART):
            self._tap.end()

    def report(self) -> None:
        """Tells of the whole run's findings and its end. Call it once the writer is closed."""
        if self._has_report:
            self._journal.conclude(self._ending(is_postponed=False))

    def postponed_report(self) -> Callable[[], None] | None:
        """Gives `report` as a function that holds neither the model nor a measurement."""
        journal = copy.copy(self._journal)
        journal.last = journal.snapshots = None
        ending = self._ending(is_postponed=True)
        return functools.partial(journal.conclude, ending) if self._has_report else None

    def _ending(self, is_postponed: bool) -> Ending:
        folder = self._journal.writer.directory
        return Ending(
            self._log_dir if folder == self._home else folder,
            self._step - self._directory.start,
            self._step,
            self._is_interrupted,
            not self.is_waiting,
            is_postponed,
            tuple(self.faults.failures),
        )

    @property
    def _has_report(self) -> bool:
        return bool(self._is_chief and self._journal.writer.directory)

    @property
    def _step(self) -> int:
        return self._timeline.clock.step

    @property
    def _is_chief(self) -> bool:
        return self._directory.is_chief

    @property
    def _checks_numerics(self) -> bool:
        is_wanted = self._instrument.options.check_numerics and self._records.blamed is None
        return is_wanted and not self.faults.is_inherited

    def _go_on(self) -> None:
        if not self._traits.tells_of_beginnings:
            self.on_steps_begin()
            is_sure = not (self._timeline.may_open_unforeseen or self._checks_numerics)
            self._uneventful_until = self._step + is_sure * self._timeline.steps_in(self._tap.mode)

    def _synchronise(self) -> None:
        self._records.latest.logs = self._traits.synchronise(self._records.latest.logs)

    def _check_numerics(self) -> None:
        with self.faults.guard("check_numerics"):
            if key := self._tap.first_nonfinite():
                self._records.blamed = key, self._step
                layer = self._instrument.layers().get(key[0])
                self._journal.blame(key, layer.kind if layer else "", self._step)
                self._synchronise()
                self._record()

    def _on_block(self, block: Block, has_leapt: bool) -> None:
        self._logged.flush()
        self._resume.add_block(block)
        self._journal.reporter.add_block(block, has_leapt)

    def _on_leap(self) -> None:
        if self._spare_measurements and self._timeline.measure_soon():
            self._spare_measurements -= 1
            self._tracer.awaits_leaps = self._spare_measurements > 0
            self._uneventful_until = 0

    def _on_sight(self, untouched: bool) -> None:
        if self._journal.snapshots and self._journal.last is None:
            self._journal.snapshots.check()  # A model that was built late can be compared only now.
        self._records.copy_initial(untouched)

    def _record_initial(self) -> None:
        if self._is_chief and not self.is_waiting:
            self._records.write_initial()

    def _record(self) -> None:
        self._record_initial()
        if self._timeline.clock.measured != self._step:
            if self._is_chief:
                self._records.write_latest(self._flush())
            self._timeline.mark_measured()
            self._windows.close()

    def _flush(self) -> float:
        """Writes the trace and the logs, as a measurement waits anyway. Returns the recent loss."""
        self._tracer.flush()
        self._logged.flush()
        return self._tracer.recent_loss
