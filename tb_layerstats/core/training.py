"""Follows one stretch of training, and measures and writes when the schedule says so.

`LayerStats` and `Recorder` both drive it. After `start`, no method raises for a fault of ours.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tb_layerstats.core import schedules
from tb_layerstats.core.calls import Key
from tb_layerstats.core.cost import CostMeter
from tb_layerstats.core.initial import InitialWeights
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.journal import Journal
from tb_layerstats.core.measurement import Logs, Measurement, numbers_in
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Tap, Writer
from tb_layerstats.core.reporter import Reporter
from tb_layerstats.core.resume import Start
from tb_layerstats.core.timeline import Mode, Timeline
from tb_layerstats.core.tracing import Tracer
from tb_layerstats.core.windows import PART, GradientWindows
from tb_layerstats.storage.record import RUN, Moment, Record, Tensor
from tb_layerstats.task.summary import decoded

_LEAP_MEASUREMENTS = 8
"""The most measurements that leaps of the trace add to the default schedule."""


@dataclass
class StepResults:
    """What is known of the latest step. The next step replaces it."""

    logs: Logs = None
    ends_epoch: bool = True
    validation: tuple[CurveCollector, Writer] | None = None
    """The validation pass after this step, and where its summaries go."""
    measurement: Measurement | None = None
    """Taken ahead of time, it waits for the epoch's logs."""


class TrainingRun:
    def __init__(self, instrument: Instrument, tap: Tap, writer: Writer, start: Start) -> None:
        self.instrument, self.faults = instrument, instrument.faults
        self.is_chief = instrument.network.is_chief()
        self.timeline = Timeline(self._schedule(), instrument.options.gradient_window, *start)
        reporter = Reporter(
            instrument.options.on_finding, self.faults, instrument.network.own_random_streams
        )
        reporter.run = writer.directory
        self.journal = Journal(writer, self.faults, reporter)
        self.latest = StepResults()
        self._windows = GradientWindows(tap, self.timeline, self.faults)
        self._cost = CostMeter(self.faults)
        source = tap.steps if self.is_chief else None
        self._tracer = Tracer(
            source, instrument.network, writer, self.faults, self._on_leap, reporter.add_block
        )
        self._spare_measurements = 0 if instrument.options.schedule else _LEAP_MEASUREMENTS
        self._initial: InitialWeights | None = None
        self._blamed: tuple[Key, int] | None = None

    @property
    def step(self) -> int:
        return self.timeline.clock.step

    @property
    def awaits_initial(self) -> bool:
        """Whether `record_initial` has anything left to do."""
        return self._initial is not None

    def start(self, log_dir: str, recorded: Sequence[Record], epoch_length: int = 0) -> None:
        """Raises for wrong arguments, while nothing has been trained yet.

        `recorded` holds the records that this run continues.
        """
        network = self.instrument.network
        self.timeline.begin_epoch(epoch_length)
        if self.instrument.options.snapshots and self.is_chief:
            expected = self.timeline.expected_measurements()
            self.journal.snapshots = network.snapshots(log_dir, self.faults, expected)
        if network.is_built():
            self.instrument.probes.prepare()
        if self.is_chief:
            self.journal.writer.open_or_explain()
            known = next((each for each in recorded if each.moment.step == self.step), None)
            if known is None:
                self._initial = InitialWeights(network, self._moment(0))
                self._on_sight(untouched=True)
            elif known is not recorded[-1]:
                self.journal.rewind_to(known)
        self._windows.tap.begin(self.faults, self._on_sight)

    def record_initial(self) -> None:
        """Measures the weights of the start. Call it once the probe has its examples."""
        initial, self._initial = self._initial, None
        if initial and initial.values:
            probes = self.instrument.probes
            probes.close()
            with self.faults.guard("measuring"), self._cost.measuring():
                out = self.instrument.measure(initial.moment, values=initial.values)
                self.journal.write(out, probes.examples, initial.values)

    def forget_initial(self) -> None:
        """For when the weights of the start can no longer be measured."""
        self._initial = None

    def prepare(self) -> int:
        """Readies the tap for the next steps, and returns how many may run as one."""
        if self.timeline.step_is_due:
            self.record()
        if not self.is_chief:
            return schedules.NEVER
        return min(self._windows.prepare(), self._most_steps)

    def pause(self) -> int:
        """Stands in for `prepare` before steps that must run as they would unobserved."""
        self._windows.close()
        return self._most_steps

    def uneventful_steps(self) -> int:
        """How many steps from here need no `prepare` before them and no measurement after."""
        if self._checks_numerics or self._windows.tap.mode != Mode.CLOSED:
            return 0
        return min(self.timeline.closed_steps(), self._tracer.steps_to_fetch(self.step) - 1)

    def advance(self, steps: int, logs: Logs = None, loss: object = None) -> None:
        """`loss` is for a tap that cannot see it by itself."""
        self.timeline.advance(steps)
        if self.is_chief:
            self._tracer.advance(self.timeline.clock, steps, loss)
        self.latest = StepResults(logs, ends_epoch=False)
        self._windows.forget_earlier()
        if self._checks_numerics:
            with self.faults.guard("check_numerics"):
                if key := self._windows.tap.first_nonfinite():
                    self._blamed = key, self.step
                    self.journal.blame(key, self.step)
                    self.record()

    def anticipate_epoch_end(self) -> None:
        """Measures straight after what seems to be an epoch's last step.

        By the time that `end_epoch` has the logs, other code may have swapped the weights or
        changed the learning rate.
        """
        is_new = self.timeline.clock.measured != self.step and not self.latest.measurement
        if self.timeline.epoch_is_due and is_new and self.is_chief:
            if self.instrument.study:
                self.instrument.study.training.close(is_whole=True)
            self.record_initial()
            with self.faults.guard("measuring"):
                out = self.latest.measurement = self._measure()
                self.journal.save_snapshot(out, self.instrument.probes.examples)

    def end_epoch(self, logs: Logs, is_last: bool = False, complete: bool = True) -> None:
        due = is_last or self.timeline.epoch_is_due or self._is_first_bad_loss(logs)
        self.timeline.end_epoch(complete)
        if self.instrument.study:
            self.instrument.study.training.close(is_whole=complete)
        self.latest.logs, self.latest.ends_epoch = logs, True
        if self.timeline.clock.measured == self.step:
            self.record_initial()
            if self.journal.last and self.journal.last.moment.step == self.step:
                with self.faults.guard("measuring"):
                    self._write(self.journal.last)
        elif due:
            self.record()
        self.instrument.probes.close()  # The next epoch would only repeat its examples.

    def add_logs(self, logs: Mapping[str, object]) -> None:
        """Adds what became known after the present step, to its record too if it has one."""
        self.latest.logs = {**(self.latest.logs or {}), **logs}
        if self.journal.last and self.journal.last.moment.step == self.step:
            with self.faults.guard("measuring"):
                self._write_with_logs(self.journal.last)

    def record(self) -> None:
        """Measures the present step, unless that has been done."""
        self.record_initial()
        if self.timeline.clock.measured != self.step:
            if self.is_chief:
                with self.faults.guard("measuring"):
                    self._write(self.latest.measurement or self._measure())
            self.timeline.mark_measured()
            self._windows.close()

    def finish(self, interrupted: bool = False) -> None:
        """After an interruption nobody knows whether the last step ran, so it is not measured."""
        try:
            self.record_initial()
            if not interrupted or self.latest.measurement:
                self.record()
        finally:
            self._tracer.flush(is_last=True)
            self._windows.close()
            with self.faults.guard(PART):
                self._windows.tap.end()

    @property
    def _checks_numerics(self) -> bool:
        return self.instrument.options.check_numerics and self._blamed is None

    @property
    def _most_steps(self) -> int:
        return 1 if self._checks_numerics else schedules.NEVER

    def _on_leap(self) -> None:
        if self._spare_measurements and self.timeline.measure_soon():
            self._spare_measurements -= 1

    def _measure(self) -> Measurement:
        self._tracer.flush()
        if study := self.instrument.study:
            study.training_loss = self._tracer.recent_loss
            if math.isnan(study.training_loss):
                study.training_loss = numbers_in(self.latest.logs).get("loss", math.nan)
        with self._cost.measuring():
            self.instrument.probes.close()
            gradients = self._windows.collect()
            out = self.instrument.measure(self._moment(gradients.steps), gradients)
        if self._blamed:
            (layer, name), step = self._blamed
            role = "activation" if name.partition("_")[0] == "output" else "weight"
            out.add(Tensor(layer, name, role) if layer else RUN, {"first_nonfinite_step": step})
        return out

    def _write(self, out: Measurement) -> None:
        """Adds what has become known since `out` was measured."""
        now = self.timeline.moment(self.latest.ends_epoch, out.window_steps)
        out.moment = dataclasses.replace(
            out.moment,
            epoch=now.epoch,
            epoch_step=now.epoch_step,
            epoch_length=now.epoch_length,
            population=now.population,
        )
        self._write_with_logs(out)

    def _write_with_logs(self, out: Measurement) -> None:
        with self.faults.guard("reading the logs"):
            out.add_logs(self.latest.logs)
        if (study := self.instrument.study) and out.moment.task:
            with self.faults.guard("studying the task"), np.errstate(all="ignore"):
                task = dataclasses.replace(
                    decoded(out.moment.task), validation=study.validation.summary()
                )
                out.moment = dataclasses.replace(out.moment, task=task.encoded())
        if self.latest.validation:
            (curves, writer), self.latest.validation = self.latest.validation, None
            with self.faults.guard("precision-recall"):
                writer.write(self.step, curves.finish(out, "val_average_precision", "Validation"))
        self.journal.write(out, self.instrument.probes.examples)

    def _moment(self, window_steps: int) -> Moment:
        moment = self.timeline.moment(self.latest.ends_epoch, window_steps)
        with self.faults.guard("reading the optimizer's step"):
            steps = self._windows.tap.optimizer_steps()
            names = " + ".join(sorted(self._windows.tap.optimizer_names()))
            moment = dataclasses.replace(moment, optimizer_steps=steps, optimizer=names)
        return moment

    def _on_sight(self, untouched: bool) -> None:
        if self.journal.snapshots and self.journal.last is None:
            self.journal.snapshots.check()  # A model that was built late can be compared only now.
        if self._initial and self._initial.moment.step == self.step:
            with self.faults.guard("copying the initial weights"):
                self._initial.copy_new(untouched)

    def _is_first_bad_loss(self, logs: Logs) -> bool:
        with self.faults.guard("reading the logs"):
            is_bad = not math.isfinite(numbers_in(logs).get("loss", 0))
            return is_bad and not self.journal.nonfinite_said
        return False

    def _schedule(self) -> schedules.Schedule:
        function = self.instrument.options.schedule
        if function is None or isinstance(function, schedules.Schedule):
            return function or schedules.Default()

        def ask(epoch: int) -> bool | None:
            guard = self.faults.guard("the schedule", "The default one stands in")
            with guard, self.instrument.network.own_random_streams():
                return bool(function(epoch))
            return None

        return schedules.Asked(ask)
