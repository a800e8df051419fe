"""What a record says of the experiments. docs/experiments.md defines each number."""

import math
from dataclasses import dataclass

MOVED = "moved"
"""An output has moved that should not have."""
STILL = "still"
IRRELEVANT = "irrelevant"
"""The task does not ask for it, as where there are no sequences."""
UNKNOWN = "unknown"
NO_EXAMPLES = "There were no examples to run the model on."


@dataclass(frozen=True)
class Outcome:
    """The most telling result that one experiment has had so far."""

    result: str = ""
    """One of the four above. It is empty in the logs of a release that had no experiments."""
    step: int = 0
    movement: float = math.nan
    """The most that one position's outputs moved, as a share of their size."""
    rounding: float = math.nan
    """The movement that is put down to rounding, in the model's precision."""
    layer: str = ""
    """The first layer at which it showed."""
    reason: str = ""
    """Why the result is unknown, as a sentence."""


@dataclass(frozen=True)
class Experiments:
    future: Outcome = Outcome()
    """Later inputs were changed, and earlier outputs watched."""
    examples: Outcome = Outcome()
    """Some examples were changed, and the others' outputs watched."""
    padding: Outcome = Outcome()
    """What a mask hides was changed, and the outputs watched that it does not hide."""
    dropout: Outcome = Outcome()
    """It has moved if dropout acted in inference mode. It has no numbers."""
    own_input: Outcome = Outcome()
    """It has moved if an input that is the targets is read from left to right."""
    far_input: Outcome = Outcome()
    """Likewise for an input that holds them two or more places ahead."""


def unknown(reason: str, layer: str = "") -> Outcome:
    return Outcome(UNKNOWN, layer=layer, reason=reason)
