"""Tells of each finding once, and again if a warning becomes an error.

While training goes on, only what is certain is printed. `on_finding` gets the rest as soon as it is
known, and the end of the run says which of that did not last.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from tb_layerstats.diagnosis import Diagnosis, Finding, format_findings
from tb_layerstats.diagnosis.answer import Found
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.faults import Faults
from tb_layerstats.storage import codec
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import Record
from tb_layerstats.storage.trace import Block, Trace
from tb_layerstats.words import printable

_FIRST, _LATEST = 4, 12
"""The records that are kept. Rules look at a run's start, and at what has lasted until now."""
_EARLY = 24
"""Without `on_finding`, only so many measurements are judged while training goes on."""
_TRACE_ROWS = 4096
_UNDECIDED_STEPS = 256
"""For so long after a leap, each block of the trace may settle what has come of it."""
_PART = "the diagnosis"

_Key = tuple[str, str, str]
"""A finding's rule, layer and severity."""


@dataclass
class Told:
    """The findings that have been told of. It may outlive one `fit()`."""

    printed: set[_Key] = field(default_factory=set)
    """This belongs to a model and its directory."""
    handled: set[_Key] = field(default_factory=set)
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
        self._told_early: list[Finding] = []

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
        self._undecided_until = last + _UNDECIDED_STEPS if has_leapt else self._undecided_until
        if self._on_finding and last <= self._undecided_until:
            self._judge()

    def conclude(self, history: History) -> None:
        """`history` is the whole run, as it was written."""
        with self._faults.guard(_PART):
            history.run = self._run
            diagnosis = Diagnosis(history)
            early, self._told_early = self._told_early, []
            for finding in {_key(each, "error"): each for each in early}.values():
                if not isinstance(diagnosis.answers.get(finding.rule), Found):
                    self._take_back(finding)
            self._print(diagnosis.findings)
            self._hand_over(diagnosis.findings)

    def _judge(self) -> None:
        if not self._records:
            return
        with self._faults.guard(_PART):
            history = History(self._run, self._records, trace=Trace(self._blocks))
            diagnosis = Diagnosis(history, is_live=True)
            self._told_early += self._print(diagnosis.certain)
            if self._on_finding:
                self._told_early += self._hand_over(diagnosis.findings)

    def _print(self, findings: list[Finding]) -> list[Finding]:
        if new := _news(findings, self._told.printed):
            print(f"\ntb_layerstats:\n{format_findings(new)}", flush=True)
        return new

    def _hand_over(self, findings: list[Finding]) -> list[Finding]:
        if not self._on_finding:
            return []
        for finding in (new := _news(findings, self._told.handled)):
            with self._faults.guard("on_finding"), self._own_streams():
                self._on_finding(finding)
        return new

    def _take_back(self, finding: Finding) -> None:
        for told in self._told.printed, self._told.handled:
            told -= {_key(finding, "warning"), _key(finding, "error")}
        what = printable(f"{finding.rule} {finding.place}")
        print(f"\ntb_layerstats: Reported during training, but did not last: {what}.", flush=True)


def _news(findings: list[Finding], told: set[_Key]) -> list[Finding]:
    """Those that have not been told of, or only as a warning if they are now an error."""
    new = [finding for finding in findings if _key(finding, finding.severity) not in told]
    told.update(_key(each, severity) for each in new for severity in (each.severity, "warning"))
    return new


def _key(finding: Finding, severity: str) -> _Key:
    # A leap or a NaN may be blamed on another layer once more of the run is known.
    return finding.rule, finding.layer if RULES[finding.rule].scope == "model" else "", severity
