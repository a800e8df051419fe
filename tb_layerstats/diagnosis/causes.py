"""Chooses the causes among the troubles that were found. It knows no rule by name."""

import typing

from tb_layerstats.diagnosis.answer import Found, Symptom
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule, Stage

_STAGES, _SYMPTOMS = typing.get_args(Stage), (None, *typing.get_args(Symptom))


class Trouble:
    """What one rule found, in a whole run or in one of its models."""

    def __init__(self, rule: Rule, found: Found, run: RunView) -> None:
        self.rule, self.found, self.run = rule, found, run
        self.severity = found.severity or rule.severity
        self.shows = None if found.is_root or found.is_certain else found.shows or rule.shows
        self.causes = rule.causes if found.causes is None else found.causes
        self.began = found.step if found.began is None else found.began
        if found.began is None and rule.scope != "trace":
            self.began = run.step_after_measurement_before(found.step)
        # Last comes the depth of the layer, as trouble with units spreads forward.
        self.rank = (
            found.step,
            _STAGES.index(rule.stage),
            _SYMPTOMS.index(self.shows),
            found.row or 0,
        )

    def may_explain(self, other: "Trouble") -> bool:
        """Whether the other is a known symptom of this one, and no earlier."""
        if self is other or other.shows not in self.causes or self.began > other.found.step:
            return False
        is_late = other.found.plain_by is not None and self.began > other.found.plain_by
        if self.severity != "error" and (is_late or other.shows == "nonfinite"):
            return False
        return self.run is other.run or not self.rule.scope == other.rule.scope == "model"


def causes_among(troubles: list[Trouble]) -> list[Trouble]:
    """Leaves out each trouble that another explains, whether or not that other is left out."""
    ranked = sorted(troubles, key=lambda trouble: trouble.rank)
    # Of two that may explain each other, the first does.
    explainers = {
        symptom: {
            cause
            for i, cause in enumerate(ranked)
            if cause.may_explain(symptom) and (i < place or not symptom.may_explain(cause))
        }
        for place, symptom in enumerate(ranked)
    }
    causes, waiting = [], list(ranked)
    while waiting:
        # A trouble waits for those that explain it. If several wait in a circle, the first goes.
        trouble = next((t for t in waiting if explainers[t].isdisjoint(waiting)), waiting[0])
        if explainers[trouble].issubset(waiting):
            causes.append(trouble)
        waiting.remove(trouble)
    return [trouble for trouble in ranked if trouble in causes]
