"""What the diagnosis reports, and its readable form."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tb_layerstats.words import printable

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """One cause of trouble in one run."""

    rule: str
    run: str
    layer: str
    """Empty where the trouble belongs to no one layer."""
    step: int
    """The first measurement that shows the trouble."""
    severity: Severity
    """"error" where training cannot work as it is, else "warning"."""
    evidence: str
    advice: str
    tensor: str = ""
    statistic: str = ""
    """With `layer` and `tensor`, the curve that shows the evidence."""


def format_findings(findings: Iterable[Finding]) -> str:
    """One paragraph for each finding, for a terminal."""
    return "\n\n".join(_paragraph(finding) for finding in findings) or "No findings."


def _headline(finding: Finding) -> str:
    where = finding.layer or "the model"
    return f"{finding.severity}: {finding.rule} in {where}, since step {finding.step:,}"


def _paragraph(finding: Finding) -> str:
    wrapper = textwrap.TextWrapper(88, "  ", "  ", break_long_words=False, break_on_hyphens=False)
    body = (wrapper.fill(printable(text)) for text in (finding.evidence, f"Try: {finding.advice}"))
    run = "" if finding.run in ("", ".") else f" (run {finding.run})"
    return "\n".join([printable(_headline(finding) + run), *body])
