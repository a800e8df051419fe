"""What a record says of the targets in training's first batches. docs/task.md has definitions."""

import math
from dataclasses import dataclass

FIRST_BATCHES = 8
"""These show how the targets lie, and what kind of loss it is. The others only add to counts."""


@dataclass(frozen=True)
class Shifts:
    """How the targets lie against the inputs, in most batches."""

    is_next: bool = False
    """Some input holds them one place ahead."""
    same: str = ""
    """Some input of "tokens" or of "values" holds every one of them at its own place."""
    features: int = 0
    """How many features each position of such an input has."""
    ahead: int = 0
    """Some input of tokens holds them so many places ahead, two or more, and at no other shift."""
    is_inexact: bool = False
    """The model may have moved them by a place before its loss got them."""
    is_declared: bool = False
    """Its library or its data make it a language model, whose output reads its own position."""


@dataclass(frozen=True)
class Column:
    """A feature that is each example's target."""

    examples: int = 0
    """In how many examples. It is 0 if there is no such feature."""
    place: int = 0
    is_last_step: bool = False
    """It is in the last position of a sequence."""
    name: str = ""
    """It is an input of its own, which has this name."""


@dataclass(frozen=True)
class Endings:
    """How the rows of a model that generates tokens end. Rows with no target are left out."""

    rows: int = 0
    unknown: int = 0
    """Further rows, whose last target could not be read."""
    padded: int = 0
    tokens: tuple[int, ...] = ()
    """The end tokens that the model declares."""
    ended: int = 0
    """The rows that have one as a target, or else the token in which the shorter rows end."""
    longest: int = 0
    longest_ended: int = 0
    masked: int = 0
    """The rows in which a declared end token follows the last target, and does not count."""
    has_own_end: bool = False
    """The shorter rows end in one token, which is rare in other places."""
    counts_vary: bool = False
    """Rows differ in how many targets they have."""


@dataclass(frozen=True)
class Baseline:
    """The mean cross-entropy of always predicting the classes' shares, at any number of classes."""

    loss: float = math.nan
    error: float = math.nan
    first_loss: float = math.nan
    """The model's own mean cross-entropy in `steps`, which shows the units of training's loss."""
    first_error: float = math.nan
    steps: tuple[int, ...] = ()
    """The first and the last."""
    units: tuple[float, ...] = ()
    """What a mean is multiplied by if the loss is instead divided by all positions, by the rows, by
    nothing, or by the labels before a shift took one from each row."""


@dataclass(frozen=True)
class TargetSummary:
    calls: int = 0
    """The batches that were looked at."""
    batches: int = 0
    """Those whose targets were seen."""
    compared: int = 0
    """Those whose targets could be compared with the inputs."""
    is_complete: bool = False
    """No more batches will be looked at."""
    has_tokens: bool = False
    """Some input is a sequence of tokens."""
    rows: int = 0
    empty_rows: int = 0
    """The examples in which the loss ignores every label."""
    has_positions: bool = False
    """An example has several labels."""
    empty_step: int = 0
    """The first step with a batch in which it ignores every label."""
    hidden_class: int = 0
    """How many labels of a real class the loss ignores, where all that count are one other."""
    shifts: Shifts = Shifts()
    column: Column = Column()
    endings: Endings = Endings()
    baseline: Baseline = Baseline()

    @property
    def are_shifts_settled(self) -> bool:
        """Whether the batches that decide `shifts` have all been seen."""
        return self.is_complete or (self.compared >= FIRST_BATCHES and not self.empty_rows)
