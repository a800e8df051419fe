"""What the diagnosis reports, and its readable form."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tb_layerstats.diagnosis.picture import Picture
from tb_layerstats.lines import text_of
from tb_layerstats.words import labelled, printable

Severity = Literal["error", "warning", "hint", "not checked"]


@dataclass(frozen=True)
class Finding:
    """One cause of trouble in one run."""

    rule: str
    run: str
    layer: str
    """Empty where the trouble belongs to no one layer."""
    step: int
    """The step at which the trace shows the trouble, or else the first measurement that does."""
    severity: Severity
    """"error" where training cannot work as it is, else "warning". With `hints=True`, also "hint"
    and "not checked"."""
    evidence: str
    advice: str
    tensor: str = ""
    statistic: str = ""
    """With `layer` and `tensor`, the curve that shows the evidence. It is empty if none does."""
    source: str = ""
    """The line of the user's own code to change, such as "train.py:41"; empty if it is unknown."""
    source_checksum: int = 0
    """Tells whether a file still has that line in that place. Logs hold no source text."""
    kind: str = ""
    """The class of `layer`, such as "Linear", if it is known."""
    picture: Picture = ""
    """The picture that shows the evidence. It is empty if the log holds nothing to draw."""

    @property
    def label(self) -> str:
        """The layer as messages call it, such as "7 (Softmax)"."""
        return labelled(self.layer, self.kind)

    @property
    def place(self) -> str:
        return f"in {self.label or 'the model'}, since step {self.step:,}"


def format_findings(findings: Iterable[Finding], folders: Sequence[Path] = ()) -> str:
    """Writes a paragraph for each finding, for a terminal.

    A line's file is looked for in the working directory, and then in `folders`.
    """
    return "\n\n".join(_paragraph(finding, folders) for finding in findings) or "No findings."


def gaps_in(entries: Iterable[Finding]) -> list[str]:
    """A line for each reason why rules were not checked, with those rules and the cure."""
    rules: dict[str, dict[str, None]] = {}
    for entry in entries:
        rules.setdefault(f"{entry.evidence} {entry.advice}", {})[entry.rule] = None
    return [f"{', '.join(names)}: {why}" for why, names in rules.items()]


def format_gaps(entries: Iterable[Finding], heading: str = "not checked") -> str:
    wrapper = textwrap.TextWrapper(88, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    lines = [wrapper.fill(printable(line)) for line in gaps_in(entries)]
    return "\n".join([printable(f"{heading}:"), *lines]) if lines else ""


def _paragraph(finding: Finding, folders: Sequence[Path]) -> str:
    wrapper = textwrap.TextWrapper(88, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    body = (wrapper.fill(printable(text)) for text in (finding.evidence, f"Try: {finding.advice}"))
    run = "" if finding.run in ("", ".") else f" (run {finding.run})"
    heading = f"{finding.severity}: {finding.rule} {finding.place}{run}"
    code = text_of(finding.source, finding.source_checksum, folders)
    source = [f"  {finding.source}    {code}".rstrip()] * bool(finding.source)
    return "\n".join([*map(printable, (heading, *source)), *body])
