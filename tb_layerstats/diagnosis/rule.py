"""What a rule declares. Each file in `rules/` holds one, under the file's own name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tb_layerstats.diagnosis.answer import Answer, Symptom
from tb_layerstats.diagnosis.blame import NOTHING, Blame
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.finding import Severity
from tb_layerstats.diagnosis.picture import Picture
from tb_layerstats.storage.record import Tensor

Stage = Literal["data", "loss", "loop", "optimizer", "layers"]
"""Where a fault lies. Trouble spreads from each stage to the later ones."""
Scope = Literal["task", "trace", "run", "model"]
"""What a rule reads: the summaries of the task, the trace, the measurements of the whole run, or
those of each of its models apart."""
Check = Callable[[RunView], Answer]


class Cited(NamedTuple):
    """The curves of a quantity that a finding cites, where that is no recorded statistic."""

    label: str
    about: str
    threshold: float
    series: list[tuple[Tensor, np.ndarray]]
    scale: Literal["log", "linear"] = "log"


@dataclass
class Rule:
    """Decorates a check, which gives the rule its name."""

    title: str
    stage: Stage
    scope: Scope
    severity: Severity
    """With "hint", the rule is a hint, which neither hides a trouble nor is hidden by one."""
    picture: Picture
    """The picture that shows its evidence, unless an answer names another."""
    example: str
    """Changes to the program in docs/rule_programs.py. Lines that begin with "- " belong only to
    the broken program, and those with "+ " only to the mended one."""
    needs: tuple[str, ...] = ()
    """The statistics in which the trouble shows. The rule needs at least one of them."""
    shows: Symptom | None = None
    """The symptom by which another trouble can explain this one. Without one, nothing hides it."""
    causes: tuple[Symptom, ...] = ()
    blames: Blame = NOTHING
    """What the advice is about, which gives the finding its line."""
    framework: str = ""
    """The only framework that the rule applies to, if any."""
    cites: Callable[[RunView], Cited] | None = None

    def __call__(self, check: Check) -> "Rule":
        self.name, self.check = check.__name__, check
        return self
