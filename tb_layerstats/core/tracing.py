"""Keeps the trace: fetches the steps' numbers in blocks, notices leaps, and writes both.

The numbers gather on the device. They are written with every measurement, after a leap, when a
block is full, and every few seconds. No signal handler is set and no device is waited for, so steps
that a GPU has yet to finish follow with the next step.

The window of a leap's measurement opens at the second multiple of 32 after it, or the third with
several PyTorch ranks, however soon the numbers arrive. For that, the host never runs more than 64
steps ahead of the device. Ranks do not wait for each other, so one that is further behind brings no
such measurement.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from tb_layerstats.core.journal import READING
from tb_layerstats.core.protocols import Network, Writer
from tb_layerstats.core.ring import Ring
from tb_layerstats.core.schedules import NEVER, Clock
from tb_layerstats.core.tap import Steps, StepSource
from tb_layerstats.faults import Faults
from tb_layerstats.stats.leaps import LOSS, NORM, LeapDetector
from tb_layerstats.storage import summaries
from tb_layerstats.storage.history import History
from tb_layerstats.storage.trace import ABSENT, ROW, STATISTICS, Block, Flag, gap_notice
from tb_layerstats.task.data import are_nonfinite

PART = "the trace"
FETCH_STEPS = 32
"""A source is asked for its steps at least when the count passes a multiple of this."""
_BLOCK_STEPS = 1024
"""A block is full with so many steps, or with 1% of the run: a kill loses no more."""
_SECONDS = 5.0
"""After this long, a block is written although it is not full, for those who follow the run."""


class Tracer:
    def __init__(
        self,
        source: StepSource | None,
        network: Network,
        writer: Writer,
        faults: Faults,
        past: History | None,
        on_leap: Callable[[], None],
        on_block: Callable[[Block, bool], None] = lambda *_: None,
        warns_of_gap: bool = True,
    ) -> None:
        """`past` is the run that this one resumes. Without a `source`, the tracer only voids the
        part of its trace that this run replaces."""
        self.awaits_leaps = False
        """A leap would bring a measurement, so it has to be known in time."""
        self._past, self._warns_of_gap = past, warns_of_gap
        self._source, self._writer, self._faults, self._on_leap = source, writer, faults, on_leap
        self._ring, self._on_block = Ring(network), on_block
        self._losses: deque[float] = deque(maxlen=FETCH_STEPS)
        self._detectors = LeapDetector(LOSS), LeapDetector(NORM)
        self._expected: deque[tuple[int, int, int]] = deque()
        """The step, epoch and batch of each step that the source has yet to give."""
        self._unwritten: list[np.ndarray] = []
        self._trained: set[int] = set()
        self._first: int | None = None
        self._written_at = time.monotonic()
        self._was_finite = True
        self._leaps: list[int] = []
        """The steps that have leapt, and have had no turn to bring a measurement."""
        self._rounds: deque[int] = deque()
        """The steps at which the source was asked for a block that has not had that turn."""
        self._judged = 0
        """The steps before this one have had their turn."""
        self._eager_until = 0
        """After a leap, blocks are written at once until its outcome is known."""
        self._owed = 0
        """The step of a checkpoint, until the trace is written that far."""
        self._idle_in: int | None = None
        """The training thread, while it is in none of these methods."""

    @property
    def recent_loss(self) -> float:
        return float(np.median(self._losses)) if self._losses else math.nan

    def steps_to_fetch(self, step: int) -> int:
        return FETCH_STEPS - step % FETCH_STEPS if self._source else NEVER

    def advance(self, clock: Clock, steps: int, loss: object) -> None:
        """Call it after the clock has counted the steps."""
        self._idle_in = None
        try:
            if self._first is None:
                self._begin(clock.step - steps)
            if self._source:
                self._source.end_steps(steps, loss)
                for step in range(clock.step - steps + 1, clock.step + 1):
                    self._expected.append((step, clock.epoch, step - clock.epoch_start))
                self._keep_up(clock.step, steps)
        except Exception as error:
            self._fail(error)
        self._idle_in = threading.get_ident()

    def flush(self, is_last: bool = False, wait: bool = True) -> None:
        """Writes all that is known. Let it `wait` only when the host has had to wait anyway."""
        thread, self._idle_in = self._idle_in, None
        try:
            if self._source and self._first is not None:
                self._take(self._source.fetch(wait=wait, is_last=is_last))
            self._write()
        except Exception as error:
            self._fail(error)
        self._idle_in = thread

    def write_now(self) -> None:
        """Writes what has arrived, and the rest as it comes. A checkpoint may be saved by any
        thread, or by a signal's handler in the middle of anything."""
        if self._idle_in == threading.get_ident():
            self.flush(wait=False)
        self._owed = self._expected[-1][0] if self._expected else 0

    def end_epoch(self, step: int) -> None:
        """Checkpoints are usually saved here. A long run of tiny epochs passes some over."""
        if self._waiting >= min(step / 1000, FETCH_STEPS):
            self.write_now()

    @property
    def _waiting(self) -> int:
        return len(self._expected) + sum(map(len, self._unwritten))

    def _begin(self, step: int) -> None:
        """Only at the first step is it certain where the run starts."""
        self._first = step + 1
        past, self._past = self._past, None
        if past is None or (self._source and not step):
            return
        with self._faults.guard(READING, "Earlier steps are ignored"):
            earlier = past.trace.rows[past.trace.steps <= step]
            reached = max([*past.steps[:1].tolist(), *earlier["step"][-1:].tolist()], default=step)
            if reached < step:
                if self._source and self._warns_of_gap:
                    notice = gap_notice([(reached + 1, step)])
                    self._faults.warn(f"training resumes after step {step:,}. {notice}")
            else:  # Across a gap, any change would look a leap.
                since = max((last for _, last in past.trace.gaps() if last < step), default=0)
                for detector, name in zip(self._detectors, STATISTICS, strict=False):
                    detector.learn(earlier[name][earlier["step"] > since])
            if len(earlier) < len(past.trace):
                void = summaries.trace(Block(step + 1, np.empty(0, ROW)))
                self._writer.write(step + 1, [void])

    def _keep_up(self, step: int, steps: int) -> None:
        assert self._source
        is_round, is_late = step % FETCH_STEPS < steps, self._owed > 0
        if time.monotonic() - self._written_at > _SECONDS:
            # Each block has a fixed cost, which would add up over a long run of slow steps.
            is_late |= self._waiting >= min(step / 100, 100)
        if is_round or is_late:
            self._take(self._source.fetch(wait=False, is_last=False))
            if (
                is_late
                or self._waiting >= min(step / 100, _BLOCK_STEPS)
                or self._ring.has_news
                or step < self._eager_until
            ):
                self._write()
        if is_round and self._source.agree(step, self._has_leapt(step)):
            self._on_leap()

    def _has_leapt(self, step: int) -> bool:
        """Judges the blocks that were asked for at least `FETCH_STEPS` ago, and no later ones.

        So the step of a leap's measurement does not depend on how soon the numbers arrive. A
        source may hold back its latest step, which therefore goes with the next block.
        """
        assert self._source
        first = self._judged
        self._rounds.append(step)
        while self._rounds[0] <= step - FETCH_STEPS:
            self._judged = self._rounds.popleft()
        missing = self._judged - self._expected[0][0] if self._expected else 0
        if missing > 0 and self.awaits_leaps:
            self._take(self._source.fetch_overdue(missing))
        leaps, self._leaps = self._leaps, [leap for leap in self._leaps if leap >= self._judged]
        return any(first <= leap < self._judged for leap in leaps)

    def _take(self, fetched: list[Steps]) -> None:
        for steps in fetched:
            with np.errstate(all="ignore"):
                rows = self._rows(steps)
                alarms = (rows["flags"] & (Flag.LOSS_LEAP | Flag.NORM_LEAP)) != 0
                bad = ~np.isfinite(steps.losses) & steps.has_loss
                bad |= ~np.isfinite(steps.squares).all(axis=1)
                turned = bad & np.append(self._was_finite, ~bad[:-1])
            self._was_finite = not bad[-1]
            self._ring.add(rows["step"], steps.keys, steps.squares, alarms | turned)
            if alarms.any():
                self._eager_until = int(rows["step"][-1]) + 4 * FETCH_STEPS
            self._leaps += rows["step"][alarms | turned].tolist()
            self._unwritten.append(rows)

    def _rows(self, steps: Steps) -> np.ndarray:
        rows = np.zeros(len(steps.losses), ROW)
        places = np.array([self._expected.popleft() for _ in range(len(rows))])
        rows["step"], rows["epoch"], rows["batch"] = places.T
        had = steps.squares != ABSENT
        has_norm = had.any(axis=1)
        norms = np.sqrt(np.where(had, steps.squares, 0).sum(axis=1))
        rows["loss"] = np.where(steps.has_loss, steps.losses, np.nan)
        rows["grad_global_norm"] = np.where(has_norm, norms, np.nan)
        rows["learning_rate"] = steps.rates[:, 1]
        flags = {
            Flag.HAS_LOSS: steps.has_loss,
            Flag.HAS_NORM: has_norm,
            Flag.ONE_RATE: steps.rates[:, 0] == steps.rates[:, 1],
            Flag.SEVERAL_OPTIMIZERS: steps.optimizers > 1,
            Flag.BEGINS: rows["step"] == self._first,
            Flag.JOINS: self._joins(steps.keys, had),
            Flag.LOSS_LEAP: self._detectors[0].judge(rows["loss"]),
            Flag.NORM_LEAP: self._detectors[1].judge(rows["grad_global_norm"]),
        }
        if steps.input_sums is not None:
            flags[Flag.BAD_INPUTS] = are_nonfinite(steps.input_sums, np.arange(2) > 0).any(axis=1)
        rows["flags"] = np.dot([*map(int, flags)], [*flags.values()])
        return rows

    def _joins(self, keys: tuple[int, ...], had: np.ndarray) -> np.ndarray:
        joins = np.zeros(len(had), bool)
        if not self._trained.issuperset(keys):
            new = [i for i in np.flatnonzero(had.any(axis=0)) if keys[i] not in self._trained]
            firsts = np.unique(had[:, new].argmax(axis=0))
            joins[firsts if self._trained else firsts[1:]] = True
            self._trained.update(keys[i] for i in new)
        return joins

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if self._unwritten:
            rows, self._unwritten = np.concatenate(self._unwritten), []
            block = Block(int(rows["step"][0]), rows, self._ring.take_news())
            self._writer.write(block.first, [summaries.trace(block)])
            self._owed *= int(rows["step"][-1]) < self._owed
            self._losses.extend(rows["loss"][-FETCH_STEPS:].tolist())
            self._on_block(block, len(block.detail.steps) > 0)

    def _fail(self, error: Exception) -> None:
        """The source and the count of steps may now disagree, so nothing later can be trusted."""
        self._source = None
        self._faults.report(PART, error, "It ends here")
        with self._faults.guard(PART):
            self._write()
