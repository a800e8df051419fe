"""Makes a run's records: it measures a step, adds what else is known of it, and writes it."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tb_layerstats.core.cost import CostMeter
from tb_layerstats.core.initial import InitialWeights
from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.journal import Journal
from tb_layerstats.core.measurement import Logs, Measurement, numbers_in
from tb_layerstats.core.model import Key
from tb_layerstats.core.precision_recall import CurveCollector
from tb_layerstats.core.protocols import Writer
from tb_layerstats.core.resume_audit import ResumeAudit
from tb_layerstats.core.timeline import Timeline
from tb_layerstats.core.windows import GradientWindows
from tb_layerstats.storage.record import RUN, STOPPED, Moment, Tensor
from tb_layerstats.task import study as task_study
from tb_layerstats.task.summary import Loop, Stream
from tb_layerstats.task.targets.audit import PART as AUDITING_TARGETS

_PART = "measuring"
_FEWEST_TO_PREVIEW = 8
"""The trials of the loss take so many examples."""
_STEPS_TO_PREVIEW = 3
"""The experiments tell a set from a batch by sizes that vary, which takes so many batches."""


@dataclass
class StepResults:
    """What is known of the latest step. The next step replaces it."""

    logs: Logs = None
    ends_epoch: bool = True
    validation: tuple[CurveCollector, Writer] | None = None
    """The validation pass after this step, and where its summaries go."""
    measurement: Measurement | None = None
    """A measurement of an epoch's last step, which waits for the epoch's logs."""


class Records:
    """The run says when a record is due. No method raises."""

    def __init__(
        self, instrument: Instrument, study: task_study.TaskStudy, journal: Journal
    ) -> None:
        self.latest = StepResults()
        self.batch_size = 0
        """The examples in one step, over all processes. It is 0 until it is known."""
        self.initial: InitialWeights | None = None
        """The weights of the start, until their record is written."""
        self.blamed: tuple[Key, int] | None = None
        """Where and at which step `check_numerics` has found the first NaN or Inf."""
        self.stop = math.inf
        """The step at which training is stopped, if there is one."""
        self._outline: Measurement | None = None
        self._has_previewed = False
        self._instrument, self._study, self._journal = instrument, study, journal
        self._faults, self._cost = instrument.faults, CostMeter(instrument.faults)

    def begin(self, timeline: Timeline, windows: GradientWindows, resume: ResumeAudit) -> None:
        self._timeline, self._windows, self.initial = timeline, windows, None
        self._resume = resume

    @property
    def logs(self) -> Mapping[str, object]:
        return self.latest.logs or {}

    @property
    def awaits_first_batch(self) -> bool:
        if (initial := self.initial) is None:
            return False
        return not (initial.is_copied or initial.measurement) and self._is_at(initial)

    def expect_initial(self, copies: bool | None) -> None:
        self.initial = InitialWeights(self._instrument.network, self._moment(0), copies)

    def copy_initial(self, untouched: bool) -> None:
        if self.initial and self._is_at(self.initial):
            with self._faults.guard("copying the initial weights"):
                self.initial.copy_new(untouched)

    def measure_initial_now(self, untouched: bool) -> None:
        if (initial := self.initial) and self.awaits_first_batch:
            with self._instrument.probes.as_they_are():
                initial.measurement = self._measure_initial(initial, untouched)

    def preview(self, synchronise: Callable[[], None]) -> None:
        """While the record of step 0 waits for the probe's examples, the task is judged without it.

        The first round of experiments runs now, and not again. No activation is reduced.
        """
        initial, probes = self.initial, self._instrument.probes
        if self._has_previewed or not initial or self._timeline.clock.step < _STEPS_TO_PREVIEW:
            return
        if probes.gathered < _FEWEST_TO_PREVIEW:
            return
        self._has_previewed = True
        if initial.moment.step or not (values := initial.values()):
            return
        with self._faults.guard(_PART), self._cost.measuring(), probes.as_they_are():
            synchronise()  # On JAX, the step has used up the arrays that the variables held.
            out = self._instrument.measure(initial.moment, None, values, False, is_outline=True)
            self._instrument.study_task(out, self._study)
            self._outline = self._as_preview(out)
        if self._outline:
            self._announce(self._outline)

    def preview_loop(self, loop: Loop, audits_targets: bool) -> None:
        """Judges what the first steps have shown since the latest measurement or outline."""
        if not ((out := self._journal.last or self._outline) and (task := out.task)):
            return
        step = self._timeline.clock.step
        with self._faults.guard(AUDITING_TARGETS), np.errstate(all="ignore"):
            task = self._study.with_targets(task, None, [], step) if audits_targets else task
        out = copy.copy(out)
        out.task = dataclasses.replace(task, loop=loop)
        self._announce(out)

    def write_initial(self) -> None:
        """Measures the weights of the start, on the examples that the probe has by now."""
        initial, self.initial, self._outline = self.initial, None, None
        if initial is None:
            return
        out, probes = initial.measurement, self._instrument.probes
        if out is None and (initial.is_copied or self._is_at(initial)):
            probes.close()
            out = self._measure_initial(initial)
        if out:
            with self._faults.guard(_PART):
                self._journal.write(
                    out, probes.examples, initial.values() if initial.is_copied else None
                )

    def measure_ahead(self, recent_loss: float) -> None:
        """Measures the latest step now, for `write_latest`."""
        with self._faults.guard(_PART):
            out = self.latest.measurement = self._measure(recent_loss)
            self._journal.save_snapshot(out, self._instrument.probes.examples)

    def write_latest(self, recent_loss: float) -> None:
        with self._faults.guard(_PART):
            self._write(self._dated(self.latest.measurement or self._measure(recent_loss)))

    def write_again(self, has_ended_epoch: bool = False) -> None:
        """If the latest step has a record, it gets what has become known since."""
        if (out := self._journal.last) and out.moment.step == self._timeline.clock.step:
            with self._faults.guard(_PART):
                self._write(self._dated(out) if has_ended_epoch else out)

    def is_first_bad_loss(self) -> bool:
        with self._faults.guard("reading the logs"):
            is_bad = not math.isfinite(numbers_in(self.logs).get("loss", 0))
            return is_bad and not self._journal.nonfinite_said
        return False

    def _as_preview(self, out: Measurement) -> Measurement:
        if out.task:  # So few of training's examples are no yardstick for validation's.
            recipe = self._windows.tap.recipe()
            out.task = dataclasses.replace(out.task, validation=Stream(), recipe=recipe)
        return out

    def _announce(self, preview: Measurement) -> None:
        """Whoever hears of a finding may look at the log, or kill the program. So step 0 is first
        measured on the examples so far. Its proper record will replace that one."""
        with self._faults.guard(_PART):
            reporter = self._journal.reporter
            if not (certain := reporter.untold_in(preview.record())):
                return
            if self.initial:
                with self._instrument.probes.as_they_are():
                    out = self._measure_initial(self.initial)
                if out:
                    self._journal.write_record(self._as_preview(out).record())
            reporter.announce(certain, self._timeline.clock.step)

    def _is_at(self, initial: InitialWeights) -> bool:
        return initial.moment.step == self._timeline.clock.step

    def _measure_initial(
        self, initial: InitialWeights, untouched: bool = False
    ) -> Measurement | None:
        with self._faults.guard(_PART), self._cost.measuring():
            values = None if untouched else initial.values()
            if values or untouched:
                out = self._instrument.measure(initial.moment, values=values)
                self._instrument.study_task(out, self._study)
                return out
        return None

    def _measure(self, loss: float) -> Measurement:
        if math.isnan(loss):
            loss = numbers_in(self.logs).get("loss", math.nan)
        with self._cost.measuring():
            self._instrument.probes.close()
            gradients = self._windows.collect()
            out = self._instrument.measure(self._moment(gradients.steps), gradients)
            self._instrument.study_task(out, self._study, loss)
        if self.blamed:
            (layer, name), step = self.blamed
            role = "activation" if name.partition("_")[0] == "output" else "weight"
            out.add(Tensor(layer, name, role) if layer else RUN, {"first_nonfinite_step": step})
        return out

    def _dated(self, out: Measurement) -> Measurement:
        """The epoch may have ended since `out` was measured."""
        now = self._timeline.moment(self.latest.ends_epoch, out.window_steps)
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
        with self._faults.guard("reading the logs"):
            out.add_logs(self.logs)
        if out.task:
            with self._faults.guard(task_study.PART), np.errstate(all="ignore"):
                out.task = self._study.with_validation(out.task)
                out.task = dataclasses.replace(out.task, recipe=self._windows.tap.recipe())
        if out.moment.step >= self.stop:
            out.note(STOPPED)
        self._resume.describe(out)
        if self.latest.validation:
            (curves, writer), self.latest.validation = self.latest.validation, None
            with self._faults.guard("precision-recall"):
                values = curves.finish(out, "val_average_precision", "Validation")
                writer.write(out.moment.step, values)
        self._journal.write(out, self._instrument.probes.examples)

    def _moment(self, window_steps: int) -> Moment:
        moment = self._timeline.moment(self.latest.ends_epoch, window_steps)
        moment = dataclasses.replace(moment, batch_size=self.batch_size)
        with self._faults.guard("reading the optimizer's step"):
            tap = self._windows.tap
            names, steps = " + ".join(sorted(tap.optimizer_names())), tap.optimizer_steps()
            moment = dataclasses.replace(moment, optimizer_steps=steps, optimizer=names)
        return moment
