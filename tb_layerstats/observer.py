"""Follows one stretch of training, and measures and writes when the schedule says so.

`LayerStats` and `Recorder` are two ways to drive it. No method raises for a fault in observing.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tb_layerstats.assemble.curves import Curves
from tb_layerstats.assemble.measurement import Measurement, numbers_in
from tb_layerstats.assemble.measurer import Measurer
from tb_layerstats.assemble.variables import Gradients
from tb_layerstats.capture import replicas
from tb_layerstats.capture.calls import Key
from tb_layerstats.capture.private import batch_counter
from tb_layerstats.capture.randomness import own_random_streams
from tb_layerstats.capture.stateless import WeightValues
from tb_layerstats.capture.tap import Tap, Tapped
from tb_layerstats.capture.variables import has_value, keep, read
from tb_layerstats.record.model import RUN, Moment, Record, Tensor
from tb_layerstats.summary import values
from tb_layerstats.summary.writer import RunWriter
from tb_layerstats.timing import rules
from tb_layerstats.timing.cost import CostWatch
from tb_layerstats.timing.resume import Start
from tb_layerstats.timing.timeline import Mode, Timeline

Logs = Mapping[str, Any] | None


class Observer:
    def __init__(
        self,
        measurer: Measurer,
        tap: Tap,
        writer: RunWriter,
        start: Start,
        optimizer: Any = None,
    ) -> None:
        self.measurer, self.tap, self.writer = measurer, tap, writer
        self.faults = measurer.faults
        self.timeline = Timeline(self._schedule(), measurer.options.gradient_window, *start)
        self.batch_size = 0
        self.is_chief = replicas.is_chief(measurer.subject.weights())
        self.validation: tuple[Curves, RunWriter] | None = None
        """The validation pass at the present step, and where its summaries go."""
        self._optimizer = optimizer
        self._snapshots: Any = None
        self._initial: tuple[Moment, WeightValues] | None = None
        self._set_aside: Tapped | None = None
        self._last: Measurement | None = None
        self._logs: Logs = None
        self._epoch_ended = True
        self._blamed: tuple[Key, int] | None = None
        self._nonfinite_said = False
        self._cost = CostWatch(self.faults)
        tap.faults, tap.on_sight = self.faults, self._on_sight
        tap.first_nonfinite.restart()
        tap.set_mode(Mode.CLOSED)

    @property
    def step(self) -> int:
        return self.timeline.clock.step

    @property
    def watches_each_step(self) -> bool:
        return self.tap.check_numerics and self._blamed is None

    def keep_snapshots(self, log_dir: str) -> None:
        """Acts on `snapshots=True`. Raises if the directory holds those of another model."""
        if self.measurer.options.snapshots and self.is_chief:
            from tb_layerstats.replay.writer import SnapshotWriter

            expected = self.timeline.expected_measurements()
            self._snapshots = SnapshotWriter(log_dir, self.measurer.subject, self.faults, expected)

    def hold_initial(self, recorded: Sequence[Record]) -> None:
        """Copies the weights, for a record of the start that `record_initial` completes, unless
        the run's earlier records have one."""
        if not self.is_chief:
            return
        known = next((record for record in recorded if record.moment.step == self.step), None)
        if known is None:
            self._initial = (self._moment(0), {})
            self._copy_initial_weights(all_untouched=True)
        elif known is not recorded[-1]:
            # Training went back to a checkpoint. Written again, its record replaces later ones.
            self.writer.write(self.step, [values.record(known)])

    def record_initial(self) -> None:
        initial, self._initial = self._initial, None
        if initial and initial[1]:
            for examples in self.measurer.examples.values():
                examples.close()
            moment, weights = initial
            with self.faults.guard("measuring"), self._cost.measuring():
                self._write(self.measurer.measure(moment, values=weights), weights)

    def begin_epoch(self, announced_length: int = 0) -> None:
        self.timeline.begin_epoch(announced_length)

    def prepare(self) -> int:
        """Readies the tap for the next steps, and returns how many may run as one."""
        if self.timeline.step_is_due:
            self.record()
        if not self.is_chief:
            return rules.NEVER
        plan = self.timeline.plan()
        if plan.restart or plan.mode != self.tap.mode:
            try:
                if (plan.restart or plan.mode == Mode.CLOSED) and self.timeline.window_steps:
                    self._set_aside = self._collect()  # the epoch may yet end at this step
                self.tap.set_mode(plan.mode, plan.restart)
                self.timeline.follow(plan)
            except Exception as error:
                self.faults.report("collecting gradients", error)
                self._close_window()
        return 1 if self.watches_each_step else plan.steps

    def uneventful_steps(self) -> int:
        """How many steps from here need no `prepare` before them and no measurement after."""
        if self.watches_each_step or self.tap.mode != Mode.CLOSED:
            return 0
        return self.timeline.closed_steps()

    def advance(self, steps: int, logs: Logs = None) -> None:
        self.timeline.advance(steps)
        self._logs, self._epoch_ended = logs, False
        self._set_aside = self.validation = None
        if self.watches_each_step:
            with self.faults.guard("check_numerics"):
                self._check_numerics()

    def end_epoch(self, logs: Logs, is_last: bool = False, complete: bool = True) -> None:
        due = is_last or self.timeline.epoch_is_due or self._is_first_bad_loss(logs)
        self.timeline.end_epoch(complete)
        self._logs, self._epoch_ended = logs, True
        if due or self.timeline.clock.measured == self.step:
            self.record(amend=True)
        for examples in self.measurer.examples.values():
            examples.close()  # the next epoch would repeat them

    def record(self, amend: bool = False) -> None:
        """Measures the present step, once. `amend` updates its record's epoch and logs."""
        self.record_initial()
        if self.timeline.clock.measured == self.step:
            if amend and self._last and self._last.moment.step == self.step:
                with self.faults.guard("measuring"):
                    self._amend(self._last)
            return
        if self.is_chief:
            with self.faults.guard("measuring"), self._cost.measuring():
                self._measure()
        self.timeline.mark_measured()
        self._close_window()

    def write_scalars(self, logs: Logs) -> None:
        """As the stock callback does at the end of an epoch."""
        if self.is_chief:
            with self.faults.guard("reading the logs"):
                scalars = [values.scalar(f"epoch_{k}", v) for k, v in numbers_in(logs).items()]
                self.writer.write(self.timeline.clock.epoch, scalars)

    def finish(self, interrupted: bool = False) -> None:
        """After an interruption nobody knows whether the last step ran, so it is not measured."""
        self.tap.on_sight = lambda: None
        try:
            self.record_initial() if interrupted else self.record()
        finally:
            self._close_window()

    def _measure(self) -> None:
        for examples in self.measurer.examples.values():
            examples.close()
        tapped = self._set_aside or (self._collect() if self.timeline.window_steps else None)
        self._set_aside = None
        self._close_window()
        out = self.measurer.measure(
            self._moment(tapped.steps if tapped else 0), self._gradients(tapped)
        )
        for (layer, name), (mean, buckets) in tapped.flows.items() if tapped else ():
            tag = layer if name == "output" else f"{layer}/{name}"
            out.add(Tensor(layer, name, "activation"), {"training_mean": mean})
            out.summaries += [values.histogram(f"{tag}/histogram", buckets)]
            out.summaries += [values.scalar(f"{tag}/mean", mean)]
        if self._blamed:
            (layer, name), step = self._blamed
            role = "activation" if name.partition("_")[0] == "output" else "weight"
            out.add(Tensor(layer, name, role) if layer else RUN, {"first_nonfinite_step": step})
        self._add_results(out)
        self._write(out)

    def _amend(self, out: Measurement) -> None:
        before = out.moment
        now = self._moment(0)
        out.moment = dataclasses.replace(
            before, epoch=now.epoch, epoch_step=now.epoch_step, epoch_length=now.epoch_length
        )
        self._add_results(out)
        self._write(out)

    def _add_results(self, out: Measurement) -> None:
        with self.faults.guard("reading the logs"):
            out.add_logs(self._logs)
        if self.validation:
            (curves, writer), self.validation = self.validation, None
            with self.faults.guard("precision-recall"):
                writer.write(self.step, curves.finish(out, "val_average_precision", "Validation"))

    def _write(self, out: Measurement, weights: WeightValues | None = None) -> None:
        # The record goes last: a reader that has it has the whole measurement.
        record = out.record()
        self.writer.write(out.moment.step, [*out.summaries, values.record(record)])
        out.summaries, self._last = [], out
        if self._snapshots:
            with self.faults.guard("saving a snapshot"):
                self._snapshots.save(record, self.measurer.examples, weights)
        if not self._nonfinite_said and (where := out.first_nonfinite()):
            self._nonfinite_said = True
            print(f"\ntb_layerstats: NaN or Inf in {where} at step {out.moment.step}.", flush=True)

    def _collect(self) -> Tapped:
        return self.tap.collect(self.timeline.window_steps)

    def _close_window(self) -> None:
        self.timeline.forget_window()
        with self.faults.guard("collecting gradients"):
            self.tap.set_mode(Mode.CLOSED)

    def _moment(self, window_steps: int) -> Moment:
        steps = 0
        if self._optimizer is not None:
            with self.faults.guard("reading the optimizer's step"):
                steps = int(read(batch_counter(self._optimizer)))
        moment = self.timeline.moment(self._epoch_ended, window_steps)
        return dataclasses.replace(moment, batch_size=self.batch_size, optimizer_steps=steps)

    def _gradients(self, tapped: Tapped | None) -> Gradients:
        tap = self.tap
        optimizers = tap.optimizers or ({0: self._optimizer} if not tap.offered else {})
        sums = tapped.gradients if tapped else {}
        return Gradients(sums, tap.offered - set(tap.optimizers), optimizers)

    def _on_sight(self) -> None:
        if self._snapshots and self._last is None:
            self._snapshots.check()  # a model that was built late can be compared only now
        self._copy_initial_weights()

    def _copy_initial_weights(self, all_untouched: bool = False) -> None:
        if self._initial is None or self._initial[0].step != self.step:
            return
        # An eager forward pass has already moved statistics such as batch normalisation's.
        all_untouched = all_untouched or tf.inside_function()
        with self.faults.guard("copying the initial weights"), tf.init_scope():
            for weight in self.measurer.subject.weights():
                wanted = all_untouched or weight.variable.trainable
                # One made in this very trace has no value yet; another trace follows before a step.
                if wanted and weight.key not in self._initial[1] and has_value(weight.variable):
                    self._initial[1][weight.key] = keep(weight.variable)

    def _check_numerics(self) -> None:
        if key := self.tap.first_nonfinite.poll():
            self._blamed = key, self.step
            self._nonfinite_said = True
            where = "/".join(key) if key[0] else "the input batch"
            self.faults.warn(f"step {self.step} has a non-finite gradient. It arose in {where}.")
            self.record()

    def _is_first_bad_loss(self, logs: Logs) -> bool:
        with self.faults.guard("reading the logs"):
            return not self._nonfinite_said and not math.isfinite(numbers_in(logs).get("loss", 0))
        return False

    def _schedule(self) -> rules.Schedule:
        schedule = self.measurer.options.schedule
        if schedule is None or isinstance(schedule, rules.Schedule):
            return schedule or rules.Default()
        function: Callable[[int], bool] = schedule

        def ask(epoch: int) -> bool | None:
            with (
                self.faults.guard("the schedule", "The default one stands in"),
                own_random_streams(),
            ):
                return bool(function(epoch))
            return None

        return rules.Asked(ask)
