"""A rule's three answers, and the symptoms by which one trouble explains another."""

from dataclasses import dataclass
from typing import Literal

from tb_layerstats.diagnosis.blame import Blame
from tb_layerstats.diagnosis.finding import Severity
from tb_layerstats.diagnosis.picture import Picture

Symptom = Literal[
    "nonfinite",  # NaN or Inf. Only an error explains it.
    "bad_batch",  # The loss is far out at once, after ordinary steps.
    "leap",  # Any other leap of the loss or of the gradient's norm.
    "large_updates",
    "unreached_targets",  # The outputs stay far from the targets.
    "inference_gap",  # Inference does worse than training.
    "stuck_units",
    "collapse",  # A model that told its examples, or its keys, apart has ceased to.
    "weak_signal",  # The signal or the gradient dies away with depth.
    "zero_gradient",
    "small_updates",
    "no_progress",
]
"""Of two troubles that begin together and could explain each other, the earlier here does."""

# Each group holds a symptom with all that usually follows from it.
STALLED: tuple[Symptom, ...] = ("small_updates", "no_progress")
BLOCKED: tuple[Symptom, ...] = ("weak_signal", "zero_gradient", *STALLED)
STUCK: tuple[Symptom, ...] = ("stuck_units", "collapse", *BLOCKED)
UNSTABLE: tuple[Symptom, ...] = ("leap", "large_updates", *STUCK)
MISLED: tuple[Symptom, ...] = ("unreached_targets", "inference_gap", *UNSTABLE)
"""What follows when training minimizes the wrong thing."""


@dataclass(frozen=True)
class Found:
    """The rule's trouble is there. Unless another trouble explains it, it becomes a `Finding`."""

    evidence: str
    advice: str
    step: int = 0
    """The first step that shows it."""
    row: int | None = None
    """The tensor to blame, as a row of the history, or None if no layer is to blame."""
    statistic: str = ""
    """The statistic whose curve shows the evidence."""
    began: int | None = None
    """The earliest step at which it may have begun. By default that is `step` for a trouble in
    the trace, and otherwise the step after the measurement before."""
    plain_by: int | None = None
    """A step by which the trouble was beyond doubt, although `step` is later. A warning that began
    after it does not explain the trouble."""
    is_certain: bool = False
    """No later record of the same program can take it back, so it is printed at once. Only a rule
    on the task may say so, and nothing hides such a trouble."""
    is_root: bool = False
    """It lies in the program itself, so nothing hides it, although its rule shows a symptom."""
    severity: Severity | None = None
    shows: Symptom | None = None
    causes: tuple[Symptom, ...] | None = None
    blames: Blame | None = None
    picture: Picture | None = None
    """These five replace what the rule declares."""


@dataclass(frozen=True)
class Clear:
    """The run holds all that the rule needs, and the trouble is not there."""


@dataclass(frozen=True)
class NotChecked:
    """The run cannot tell whether the trouble is there."""

    reason: str
    cure: str


CLEAR = Clear()
Answer = Found | Clear | NotChecked
