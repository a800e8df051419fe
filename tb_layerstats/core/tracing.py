"""Keeps the trace: fetches the steps' numbers in blocks, notices leaps, and writes both."""

import math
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
from tb_layerstats.storage.trace import ABSENT, ROW, Block, Flag, Trace

PART = "the trace"
FETCH_STEPS = 32
"""A source is asked for its steps at least when the count passes a multiple of this."""
_BLOCK_STEPS = 1024
_SECONDS = 5.0
"""After this long, a block is written although it is not full, for those who follow the run."""


class Tracer:
    def __init__(
        self,
        source: StepSource | None,
        network: Network,
        writer: Writer,
        faults: Faults,
        past: Trace | None,
        on_leap: Callable[[], None],
        on_block: Callable[[Block, bool], None] = lambda *_: None,
    ) -> None:
        """`past` is the trace that the directory holds already. Without a `source`, the tracer
        only voids the part of it that this run replaces."""
        self._past = past
        self._source, self._writer, self._faults, self._on_leap = source, writer, faults, on_leap
        self._ring, self._on_block = Ring(network), on_block
        self.recent_loss = math.nan
        self._detectors = LeapDetector(LOSS), LeapDetector(NORM)
        self._expected: deque[tuple[int, int, int]] = deque()
        """The step, epoch and batch of each step that the source has yet to give."""
        self._unwritten: list[np.ndarray] = []
        self._trained: set[int] = set()
        self._first: int | None = None
        self._written_at = time.monotonic()
        self._was_finite = True
        self._has_leapt = False
        self._eager_until = 0
        """After a leap, blocks are written at once until its outcome is known."""

    def steps_to_fetch(self, step: int) -> int:
        return FETCH_STEPS - step % FETCH_STEPS if self._source else NEVER

    def advance(self, clock: Clock, steps: int, loss: object) -> None:
        """Call it after the clock has counted the steps."""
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

    def flush(self, is_last: bool = False) -> None:
        """Writes all that is known. Call it when the host has had to wait for the device anyway."""
        try:
            if self._source and self._first is not None:
                self._take(self._source.fetch(wait=True, is_last=is_last))
            self._write()
        except Exception as error:
            self._fail(error)

    def _begin(self, step: int) -> None:
        """Only at the first step is it certain where the run starts."""
        self._first = step + 1
        past, self._past = self._past, None
        if past is None or (self._source and not step):
            return
        with self._faults.guard(READING, "Earlier steps are ignored"):
            earlier = past.rows[past.steps <= step]
            for detector, name in zip(self._detectors, ("loss", "grad_global_norm"), strict=True):
                detector.learn(earlier[name])
            if len(earlier) < len(past):
                void = summaries.trace(Block(step + 1, np.empty(0, ROW)))
                self._writer.write(step + 1, [void])

    def _keep_up(self, step: int, steps: int) -> None:
        assert self._source
        # Each block has a fixed cost, which would add up over a long run of slow steps.
        waiting = len(self._expected) + sum(map(len, self._unwritten))
        is_late = time.monotonic() - self._written_at > _SECONDS and waiting >= min(step / 100, 100)
        is_round = step % FETCH_STEPS < steps
        if is_round or is_late:
            self._take(self._source.fetch(wait=False, is_last=False))
            if (
                is_late
                or waiting >= _BLOCK_STEPS
                or self._ring.has_news
                or step < self._eager_until
            ):
                self._write()
        # What is measured must not depend on the time of day.
        if is_round:
            has_leapt, self._has_leapt = self._has_leapt, False
            if self._source.agree(step, has_leapt):
                self._on_leap()

    def _take(self, fetched: list[Steps]) -> None:
        for steps in fetched:
            with np.errstate(all="ignore"):
                rows = self._rows(steps)
                alarms = (rows["flags"] & (Flag.LOSS_LEAP | Flag.NORM_LEAP)) != 0
                bad = ~np.isfinite(steps.losses) & steps.has_loss
                bad |= ~np.isfinite(steps.squares).all(axis=1)
                turned = bad & np.r_[self._was_finite, ~bad[:-1]]
            self._was_finite = not bad[-1]
            self._ring.add(rows["step"], steps.keys, steps.squares, alarms | turned)
            if alarms.any():
                self._eager_until = int(rows["step"][-1]) + 4 * FETCH_STEPS
            self._has_leapt |= bool(alarms.any() or turned.any())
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
        rows["flags"] = (
            steps.has_loss * Flag.HAS_LOSS
            | has_norm * Flag.HAS_NORM
            | (steps.rates[:, 0] == steps.rates[:, 1]) * Flag.ONE_RATE
            | (steps.optimizers > 1) * Flag.SEVERAL_OPTIMIZERS
            | (rows["step"] == self._first) * Flag.BEGINS
            | self._joins(steps.keys, had) * Flag.JOINS
            | self._detectors[0].judge(rows["loss"]) * Flag.LOSS_LEAP
            | self._detectors[1].judge(rows["grad_global_norm"]) * Flag.NORM_LEAP
        )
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
            self.recent_loss = float(np.median(rows["loss"][-FETCH_STEPS:]))
            self._on_block(block, len(block.detail.steps) > 0)

    def _fail(self, error: Exception) -> None:
        """The source and the count of steps may now disagree, so nothing later can be trusted."""
        self._source = None
        self._faults.report(PART, error, "It ends here")
        with self._faults.guard(PART):
            self._write()
