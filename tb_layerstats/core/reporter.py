"""Tells of each finding once, as soon as it is known."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from tb_layerstats.diagnosis import Finding, diagnose_history, format_findings
from tb_layerstats.diagnosis.rules import RULES
from tb_layerstats.faults import Faults
from tb_layerstats.storage import codec
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.trace import Block, Trace

_FIRST, _LATEST = 4, 12
"""The records that are kept. Rules look at a run's start, and at what has lasted until now."""
_EARLY = 24
"""Without `on_finding`, only so many measurements are judged while training goes on."""
_TRACE_ROWS = 4096
_PART = "the diagnosis"


@dataclass
class Told:
    """The findings that have been told of, by rule and layer. It may outlive one `fit()`."""

    printed: set[tuple[str, str]] = field(default_factory=set)
    """This belongs to a model and its directory."""
    handled: set[tuple[str, str]] = field(default_factory=set)
    """Those that `on_finding` was given. This belongs to a callback."""


class Reporter:
    def __init__(
        self,
        on_finding: Callable[[Finding], object] | None,
        faults: Faults,
        own_streams: Callable[[], AbstractContextManager[object]],
        run: str,
        told: Told,
    ) -> None:
        self._run, self._told = run, told
        self._on_finding, self._faults, self._own_streams = on_finding, faults, own_streams
        self._records: list[Record] = []
        self._blocks: list[Block] = []
        self._count = 0
        self._undecided_until = 0

    def add_record(self, encoded: bytes) -> None:
        if not self._on_finding and self._count >= _EARLY:
            self._records = []
            return
        # Decoded records share their layout, which is most of one.
        record = codec.decode(encoded)
        kept = [each for each in self._records if each.moment.step < record.moment.step]
        self._count += len(kept) == len(self._records)
        kept.append(record)
        self._records = kept[:_FIRST] + kept[_FIRST:][-_LATEST:]
        self._judge()

    def add_block(self, block: Block, has_leapt: bool) -> None:
        if not self._on_finding and self._count >= _EARLY:
            self._blocks = []
            return
        self._blocks.append(block)
        while sum(len(each.rows) for each in self._blocks[2:]) > _TRACE_ROWS:
            del self._blocks[1]
        last = int(block.rows["step"][-1])
        self._undecided_until = last + 256 if has_leapt else self._undecided_until
        if self._on_finding and last <= self._undecided_until:
            self._judge()

    def conclude(self, history: History) -> None:
        """`history` is the whole run, as it was written."""
        with self._faults.guard(_PART):
            history.run = self._run
            self._tell(diagnose_history(history))

    def _judge(self) -> None:
        if not self._records:
            return
        with self._faults.guard(_PART), np.errstate(all="ignore"):
            history = History(self._run, self._records, trace=Trace(self._blocks))
            self._tell(diagnose_history(history, is_live=True, only_certain=not self._on_finding))

    def _tell(self, findings: list[Finding]) -> None:
        if new := _news(findings, self._told.printed):
            print(f"\ntb_layerstats:\n{format_findings(new)}", flush=True)
        if self._on_finding:
            for found in _news(findings, self._told.handled):
                with self._faults.guard("on_finding"), self._own_streams():
                    self._on_finding(found)


def _news(findings: list[Finding], told: set[tuple[str, str]]) -> list[Finding]:
    # A leap or a NaN may be blamed on another layer once more of the run is known.
    rules = {rule for rule, _ in told if RULES[rule].scope != "model"}
    new = [f for f in findings if (f.rule, f.layer) not in told and f.rule not in rules]
    told.update((found.rule, found.layer) for found in new)
    return new
