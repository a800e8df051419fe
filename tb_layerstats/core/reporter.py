"""Tells of each finding once, and again if a warning becomes an error.

While training goes on, only what is certain is printed. `on_finding` gets the rest as soon as it is
known, and the end of the run says which of that did not last. Whatever is told also
goes to the Text dashboard.
"""

import sys
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from tb_layerstats.core import last_line
from tb_layerstats.core.console import say
from tb_layerstats.core.last_line import Ending
from tb_layerstats.core.protocols import Writer
from tb_layerstats.diagnosis import Diagnosis, Finding, format_findings
from tb_layerstats.diagnosis.answer import Found
from tb_layerstats.diagnosis.catalog import RULES
from tb_layerstats.faults import Faults
from tb_layerstats.storage import codec, summaries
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


@dataclass(frozen=True)
class Voice:
    """What is printed."""

    tells_findings: bool = True
    tells_last_line: bool = True


class Reporter:
    def __init__(
        self,
        on_finding: Callable[[Finding], object] | None,
        faults: Faults,
        own_streams: Callable[[], AbstractContextManager[object]],
        writer: Writer,
        told: Told,
        voice: Voice,
    ) -> None:
        self._writer, self._run, self._told, self._voice = writer, writer.directory, told, voice
        self._step = 0
        """The latest that is known to have ended."""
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
        self._step = max(self._step, record.moment.step)
        self._judge()

    def untold_in(self, record: Record) -> list[Finding]:
        """What is certain from a record that will not be written, and has not been told."""
        certain = Diagnosis(History(self._run, [record]), is_live=True).certain
        return _news(certain, set(self._told.printed))

    def announce(self, certain: list[Finding], step: int) -> None:
        self._step = step
        self._tell_early(certain, certain)

    def add_block(self, block: Block, has_leapt: bool) -> None:
        if not self._on_finding and self._count >= _EARLY:
            self._blocks = []
            return
        self._blocks.append(block)
        self._step = max(self._step, int(block.rows["step"][-1]))
        while sum(len(each.rows) for each in self._blocks[2:]) > _TRACE_ROWS:
            del self._blocks[1]
        last = int(block.rows["step"][-1])
        self._undecided_until = last + _UNDECIDED_STEPS if has_leapt else self._undecided_until
        if self._on_finding and last <= self._undecided_until:
            self._judge()

    def conclude(self, history: History, ending: Ending) -> None:
        """`history` is the whole run, as it was written."""
        with self._faults.guard(_PART):
            history.run = self._run
            diagnosis, withdrawn, new = Diagnosis(history), [], []
            # An exception is on its way to the user, who is told only where to look.
            if ending.is_postponed or not ending.is_interrupted:
                withdrawn, new = self._take_back(diagnosis), self._print(diagnosis.findings)
                self._hand_over(diagnosis.findings)
            if history.records:
                verdict = textwrap.fill(last_line.verdict(ending, history, diagnosis), 88)
                text = "\n\n".join([verdict, *_as_text(diagnosis.findings), *withdrawn])
                self._writer.write_after_closing(ending.last_step, [summaries.findings(text)])
            if not self._voice.tells_last_line:
                return
            if last_line.is_first(ending) or new or withdrawn or not ending.is_slight:
                last_line.tell(ending, history, diagnosis)
            else:
                last_line.tell_at_exit(ending, self._writer.directory)

    def _judge(self) -> None:
        if not self._records:
            return
        with self._faults.guard(_PART):
            history = History(self._run, self._records, trace=Trace(self._blocks))
            diagnosis = Diagnosis(history, is_live=True)
            self._tell_early(diagnosis.certain, diagnosis.findings if self._on_finding else [])

    def _tell_early(self, certain: list[Finding], all_found: list[Finding]) -> None:
        """TensorBoard keeps one text for a step, so each holds all that has been told."""
        if new := self._print(certain) + self._hand_over(all_found):
            self._told_early += new
            text = "\n\n".join(_as_text(_latest(self._told_early)))
            self._writer.write(self._step, [summaries.findings(text)])

    def _print(self, findings: list[Finding]) -> list[Finding]:
        if (new := _news(findings, self._told.printed)) and self._voice.tells_findings:
            shown = [replace(each, run=last_line.nearest(each.run)) for each in new]
            say(f"\ntb_layerstats:\n{format_findings(shown)}", sys.stdout)
        return new

    def _hand_over(self, findings: list[Finding]) -> list[Finding]:
        if not self._on_finding:
            return []
        for finding in (new := _news(findings, self._told.handled)):
            with self._faults.guard("on_finding"), self._own_streams():
                self._on_finding(finding)
        return new

    def _take_back(self, diagnosis: Diagnosis) -> list[str]:
        """Returns a sentence for each finding that was told, and that the whole run lacks."""
        early, self._told_early, sentences = self._told_early, [], []
        for finding in _latest(early):
            if not isinstance(diagnosis.answers.get(finding.rule), Found):
                for told in self._told.printed, self._told.handled:
                    told -= {_key(finding, "warning"), _key(finding, "error")}
                what = printable(f"{finding.rule} {finding.place}")
                sentences.append(f"Reported during training, but did not last: {what}.")
                if self._voice.tells_findings:
                    say(f"\ntb_layerstats: {sentences[-1]}", sys.stdout)
        return sentences


def _latest(findings: list[Finding]) -> list[Finding]:
    return list({_key(each, "error"): each for each in findings}.values())


def _as_text(findings: list[Finding]) -> list[str]:
    """A log holds no source text, and not the name of its directory, which may change."""
    return [format_findings([replace(each, run="", source_checksum=0)]) for each in findings]


def _news(findings: list[Finding], told: set[_Key]) -> list[Finding]:
    """Those that have not been told of, or only as a warning if they are now an error."""
    new = [finding for finding in findings if _key(finding, finding.severity) not in told]
    told.update(_key(each, severity) for each in new for severity in (each.severity, "warning"))
    return new


def _key(finding: Finding, severity: str) -> _Key:
    # A leap or a NaN may be blamed on another layer once more of the run is known.
    return finding.rule, finding.layer if RULES[finding.rule].scope == "model" else "", severity
