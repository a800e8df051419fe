"""Asks every rule about a run, and makes one finding of each cause."""

import functools
from collections.abc import Iterable

import numpy as np

from tb_layerstats.diagnosis.answer import CLEAR, Answer, Clear, Found, NotChecked
from tb_layerstats.diagnosis.catalog import HINTS, RULES
from tb_layerstats.diagnosis.causes import Trouble, causes_among
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.finding import Finding
from tb_layerstats.diagnosis.picture import Picture
from tb_layerstats.diagnosis.rule import Cited, Rule
from tb_layerstats.storage.history import History
from tb_layerstats.storage.record import RUN

_TELLING = (Found, NotChecked, Clear)
"""Where a run's models give different answers, the run's answer is the earliest of these."""


class Diagnosis:
    """The verdict on one run. A rule is asked once, and only when its answer is wanted.

    A run that `is_live` goes on, so the rules wait longer before they call it stuck.
    """

    def __init__(self, history: History, is_live: bool = False) -> None:
        self._history, self._is_live = history, is_live
        self._asked: dict[str, list[tuple[RunView, Answer]]] = {}
        self._rules, self._hints = (
            [r for r in each.values() if history.records and r.framework in ("", history.framework)]
            for each in (RULES, HINTS)
        )

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """The causes, earliest first."""
        return [self._finding(cause) for cause in causes_among(self._troubles(self._rules))]

    @property
    def certain(self) -> list[Finding]:
        """The findings that more training cannot take back. Only cheap rules give them."""
        troubles = self._troubles(rule for rule in self._rules if rule.scope == "task")
        return [self._finding(trouble) for trouble in troubles if trouble.found.is_certain]

    @functools.cached_property
    def hints(self) -> list[Finding]:
        return [self._finding(trouble) for trouble in self._troubles(self._hints)]

    @property
    def not_checked(self) -> list[Finding]:
        """An entry for each rule that could not tell, with the reason as its evidence."""
        return [
            Finding(name, self._history.run, "", 0, "not checked", answer.reason, answer.cure)
            for name, answer in self.answers.items()
            if isinstance(answer, NotChecked)
        ]

    @functools.cached_property
    def answers(self) -> dict[str, Answer]:
        """Each rule's answer, also where another rule's trouble explains what it found."""
        return {rule.name: self._answer(rule) for rule in self._rules}

    @property
    def hint_answers(self) -> dict[str, Answer]:
        return {rule.name: self._answer(rule) for rule in self._hints}

    @functools.cached_property
    def explained(self) -> dict[Finding, list[str]]:
        """The troubles that are no findings, each with the rules whose troubles explain it."""
        troubles = self._troubles(self._rules)
        causes = causes_among(troubles)
        return {
            self._finding(symptom): [
                cause.rule.name
                for cause in [c for c in causes if c.may_explain(symptom)]
                or [t for t in troubles if t.may_explain(symptom)]
            ]
            for symptom in troubles
            if symptom not in causes
        }

    def _answer(self, rule: Rule) -> Answer:
        return min((a for _, a in self._ask(rule)), key=lambda a: _TELLING.index(type(a)))

    @functools.cached_property
    def _run(self) -> RunView:
        return RunView(self._history, self._is_live)

    def _ask(self, rule: Rule) -> list[tuple[RunView, Answer]]:
        if rule.name not in self._asked:
            views = self._run.models if rule.scope == "model" else [self._run]
            with np.errstate(all="ignore"):
                self._asked[rule.name] = [(view, _answer_of(rule, view)) for view in views]
        return self._asked[rule.name]

    def _troubles(self, rules: Iterable[Rule]) -> list[Trouble]:
        asked = ((rule, *each) for rule in rules for each in self._ask(rule))
        return [Trouble(rule, a, view) for rule, view, a in asked if isinstance(a, Found)]

    def _finding(self, trouble: Trouble) -> Finding:
        found, history = trouble.found, self._history
        tensor = RUN if found.row is None else history.tensors[found.row]
        has_curve = np.isfinite(history.get(found.statistic, tensor.layer, tensor.name)).any()
        source = (found.blames or trouble.rule.blames).source(trouble.run.sources, tensor.layer)
        return Finding(
            trouble.rule.name,
            history.run,
            tensor.layer,
            int(found.step),
            trouble.severity,
            found.evidence + (self._ruled_out() if trouble.shows == "no_progress" else ""),
            found.advice,
            tensor.name,
            found.statistic if has_curve else "",
            kind=history.kind_of(tensor.layer),
            source=str(source or ""),
            source_checksum=source.checksum if source else 0,
            picture=_picture(trouble, bool(has_curve)),
        )

    def _ruled_out(self) -> str:
        """Where training makes no progress and no cause was found, this narrows the search."""
        clear = (name for name, answer in self.answers.items() if isinstance(answer, Clear))
        names = [name for name in clear if "no_progress" in RULES[name].causes]
        return f" Ruled out in what was recorded: {', '.join(names)}." if names else ""


def _picture(trouble: Trouble, has_curve: bool) -> Picture:
    """The picture that the answer names. Where the log lacks it, another of its numbers serves."""
    found, trace = trouble.found, trouble.run.history.trace
    picture = trouble.rule.picture if found.picture is None else found.picture
    if picture not in ("layer", "steps"):
        return picture
    # The trace has what a curve of the whole run has, at every step.
    if len(trace) and (picture == "steps" or (found.row is None and found.statistic)):
        return "steps"
    if not has_curve:
        return ""
    return "curves" if found.row is None else "layer"


def _answer_of(rule: Rule, run: RunView) -> Answer:
    """A rule about each layer cannot clear a model of which it has seen only a part.

    No rule can clear a run whose log has lost something, nor tell why else it cannot judge.
    """
    answer = rule.check(run)
    if (flaw := run.history.flaw) and not isinstance(answer, Found):
        return NotChecked(f"The log {flaw.value}.", flaw.cure)
    is_about_layers = rule.scope == "model" or rule.stage == "layers"
    if is_about_layers and answer == CLEAR and (count := run.progress.task.layers_left_out):
        reason = f"It is not in the recorded layers, but the selection leaves out {count:,} more."
        return NotChecked(reason, "Drop include= and exclude= to check the whole model.")
    return answer


def diagnose_history(history: History, hints: bool = False) -> list[Finding]:
    """The findings of one run; with `hints`, then its hints and the rules that were not checked."""
    diagnosis = Diagnosis(history)
    return diagnosis.findings + (diagnosis.hints + diagnosis.not_checked if hints else [])


def cited_by(history: History, finding: Finding) -> Cited | None:
    """None where the finding's own statistic is what it cites."""
    if not (cites := (RULES | HINTS)[finding.rule].cites):
        return None
    with np.errstate(all="ignore"):
        curves = [cites(model) for model in RunView(history).models]
    return next((c for c in curves if any(t.layer == finding.layer for t, _ in c.series)), None)
