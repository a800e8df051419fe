"""Everything that a training run puts on disk or on the terminal."""

import sys
from collections.abc import Mapping

import numpy as np

from tb_layerstats.collector import young_collections_only
from tb_layerstats.core.console import say
from tb_layerstats.core.examples import Examples
from tb_layerstats.core.last_line import Ending
from tb_layerstats.core.measurement import Logs, Measurement, numbers_in
from tb_layerstats.core.model import Key, WeightValues
from tb_layerstats.core.protocols import Snapshots, Writer
from tb_layerstats.core.reporter import Reporter
from tb_layerstats.faults import Faults
from tb_layerstats.storage import codec, summaries
from tb_layerstats.storage.history import History
from tb_layerstats.storage.logged import LogBlock
from tb_layerstats.storage.read_back import read_back
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.trace import ROW, Block
from tb_layerstats.words import labelled, printable

READING = "reading the records"


class Journal:
    def __init__(self, writer: Writer, faults: Faults, reporter: Reporter) -> None:
        self.writer, self._faults, self.reporter = writer, faults, reporter
        self.snapshots: Snapshots | None = None
        self.last: Measurement | None = None
        self.nonfinite_said = False
        self._home = writer.directory

    @young_collections_only()
    def write(
        self,
        out: Measurement,
        examples: Mapping[str, Examples],
        weights: WeightValues | None = None,
    ) -> None:
        if self._faults.is_inherited:
            return
        # The record goes last, so a reader that has it has the whole measurement.
        encoded = codec.encode(out.record())
        self.writer.write(out.moment.step, [*out.summaries, summaries.encoded_record(encoded)])
        out.summaries, self.last = [], out
        self.save_snapshot(out, examples, weights)
        if not self.nonfinite_said and (where := out.first_nonfinite()):
            self.nonfinite_said = True
            message = printable(f"NaN or Inf in {where} at step {out.moment.step}.")
            say(f"\ntb_layerstats: {message}", sys.stdout)
        if self.writer.directory:
            self.reporter.add_record(encoded)

    def save_snapshot(
        self,
        out: Measurement,
        examples: Mapping[str, Examples],
        weights: WeightValues | None = None,
    ) -> None:
        if self.snapshots and self.writer.directory != self._home:
            self._faults.warn(f"{self._home} is another run's now, so no more snapshots are kept.")
        elif self.snapshots:
            with self._faults.guard("saving a snapshot"):
                self.snapshots.save(out.record(), examples, weights)

    def set_aside(self, log_dir: str) -> None:
        """Makes room for a new run."""
        outcome = "The new one goes to a folder writer-... inside it"
        with self._faults.guard(f"moving the earlier run in {log_dir}", outcome):
            if folder := self.writer.set_aside(log_dir):
                message = printable(f"This is a new run. The earlier one is now {folder}.")
                say(f"tb_layerstats: {message}", sys.stderr)
                # A running TensorBoard still holds the earlier run's steps.
                voids = summaries.trace(Block(0, np.empty(0, ROW))), summaries.logs(LogBlock(0, {}))
                self.writer.write(0, [*voids, summaries.findings("A new run has begun.")])

    def write_record(self, record: Record) -> None:
        """It replaces all at or after its step, so writing one again returns to a checkpoint."""
        self.writer.write(record.moment.step, [summaries.record(record)])

    def void_findings_after(self, step: int) -> None:
        """TensorBoard drops the texts from this step on, which were of steps that are replaced."""
        self.writer.write(
            step + 1, [summaries.findings(f"Training has resumed from step {step:,}.")]
        )

    def write_scalars(self, epoch: int, logs: Logs) -> None:
        """Writes what the stock callback does at the end of an epoch."""
        with self._faults.guard("reading the logs"):
            numbers = numbers_in(logs).items()
            self.writer.write(epoch, [summaries.scalar(f"epoch_{k}", v) for k, v in numbers])

    def blame(self, key: Key, kind: str, step: int) -> None:
        self.nonfinite_said = True
        where = labelled("/".join(key), kind) if key[0] else "the input batch"
        self._faults.warn(f"step {step} has a non-finite gradient. It arose in {where}.")

    @young_collections_only()
    def conclude(self, ending: Ending) -> None:
        """Reads the run back, so that training need not hold all of its records."""
        with self._faults.guard(READING, "There is no diagnosis"):
            history = read_back(self.writer.directory) if ending.is_written else History("", [])
            self.reporter.conclude(history, ending)
