"""What every rule and hint has made of one run."""

from dataclasses import dataclass, replace
from typing import Literal

from tb_layerstats.diagnosis.answer import Clear, NotChecked
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.finding import Finding
from tb_layerstats.diagnosis.verdict import Diagnosis
from tb_layerstats.words import listed

State = Literal["found", "explained", "not checked", "clear"]
"""A trouble is "explained" if it is there, but another is its cause."""


@dataclass(frozen=True)
class Check:
    rule: str
    state: State
    reason: str = ""
    """Why it was not checked and what would help, or which trouble explains it."""
    findings: tuple[Finding, ...] = ()
    """What it found. In a run with several models, there can be one for each."""
    is_hint: bool = False


def checklist(diagnosis: Diagnosis) -> list[Check]:
    """The rules and then the hints, without those that are for another framework."""
    checks, reported = [], diagnosis.findings + diagnosis.hints
    for name, answer in (diagnosis.answers | diagnosis.hint_answers).items():
        if isinstance(answer, Clear):
            checks.append(Check(name, "clear"))
        elif isinstance(answer, NotChecked):
            checks.append(Check(name, "not checked", f"{answer.reason} {answer.cure}"))
        elif own := tuple(finding for finding in reported if finding.rule == name):
            checks.append(Check(name, "found", findings=own))
        else:
            symptoms = {f: causes for f, causes in diagnosis.explained.items() if f.rule == name}
            titles = (f"“{title_of(cause)}”" for causes in symptoms.values() for cause in causes)
            checks.append(Check(name, "explained", f"Explained by {listed(titles)}.", (*symptoms,)))
    return [replace(check, is_hint=check.rule in HINTS) for check in checks]


def title_of(rule: str) -> str:
    return (RULES | HINTS)[rule].title
