"""The run's directory: what it holds as training begins, and when the run takes it over."""

from tb_layerstats.core.instrument import Instrument
from tb_layerstats.core.journal import READING, Journal
from tb_layerstats.core.resume import Position, TrainingState, find_start, is_new_run
from tb_layerstats.core.timeline import Timeline
from tb_layerstats.storage.earlier import has_snapshots
from tb_layerstats.storage.history import History
from tb_layerstats.storage.read_back import read_back
from tb_layerstats.storage.record import Record


class RunDirectory:
    """One that is in use is left as it is until `take`."""

    def __init__(self, path: str, instrument: Instrument, journal: Journal) -> None:
        self.is_waiting = False
        """It is in use, and nothing has been trained that could go into it."""
        self.start = 0
        """The step from which training starts."""
        self.earlier = History("", [])
        """Until `take`, the run that training resumes, or that a start from step 0 sets aside."""
        self._path, self._journal, self._faults = path, journal, instrument.faults
        self._network, self._keeps_snapshots = instrument.network, instrument.options.snapshots
        self._is_first_process = instrument.network.is_chief()
        self._is_new = False
        self._rewinds_to: Record | None = None

    @property
    def is_chief(self) -> bool:
        """Whether this is the process that writes."""
        return self._is_first_process and not self._faults.is_inherited

    def find_start(self, state: TrainingState) -> tuple[Position, History]:
        """Also gives the history that training resumes, which is empty for a new run."""
        history = self._read()
        start = find_start(state, history.moments, self._network)
        self.start = start.step
        self._is_new = self._is_new_run(history)
        self.earlier = History("", []) if self._is_new and self.start else history
        return start, History("", []) if self._is_new else history

    def check_snapshots(self, timeline: Timeline) -> None:
        """Raises if those of the run that is resumed cannot be continued."""
        self._timeline, self._journal.snapshots = timeline, None
        if not self._is_new:
            self._open_snapshots()

    def open(self, history: History) -> None:
        """Raises if it cannot be written to."""
        writer, self._rewinds_to = self._journal.writer, None
        if self.is_chief:
            self.is_waiting = writer.hold_if_used() or self._is_new or bool(history.records)
            writer.open_or_explain()
        else:
            writer.release()

    def resume_from_record(self, history: History) -> bool:
        """Returns whether the start has a record already. Any later ones will be replaced."""
        records = history.records if self.start else []
        known = next((each for each in records if each.moment.step == self.start), None)
        self._rewinds_to = None if not records or known is records[-1] else known
        return known is not None

    def take(self) -> None:
        """From here on the run is written. An earlier one that it does not resume is set aside."""
        earlier, self.earlier = self.earlier, History("", [])
        if not (self.is_waiting and self.is_chief):
            return
        self.is_waiting, journal = False, self._journal
        # Another run may have come or gone since training began.
        if journal.writer.directory and self._is_new_run(self._read()):
            journal.set_aside(self._path)
            journal.snapshots = None
        elif earlier.records and earlier.steps[-1] > self.start:
            journal.void_findings_after(self.start)
        journal.writer.release()
        if self._rewinds_to:
            journal.write_record(self._rewinds_to)
        with self._faults.guard("saving a snapshot"):
            self._open_snapshots()

    def _is_new_run(self, history: History) -> bool:
        with self._faults.guard(READING, "Earlier records are set aside"):
            if not self.start and not history.records and self._keeps_snapshots:
                return self.is_chief and has_snapshots(self._path)
            return is_new_run(self.start, history, self._network)
        return True

    def _open_snapshots(self) -> None:
        if self._keeps_snapshots and self.is_chief and not self._journal.snapshots:
            expected = self._timeline.expected_measurements()
            self._journal.snapshots = self._network.snapshots(self._path, self._faults, expected)

    def _read(self) -> History:
        if self.is_chief:
            with self._faults.guard(READING, "Earlier records are ignored"):
                return read_back(self._journal.writer.directory or self._path)
        return History("", [])
