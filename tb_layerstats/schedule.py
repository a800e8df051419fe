"""When to measure, for `schedule=`. Step 0 and the end of training are always measured.

A function `epoch -> bool` is a schedule too. It is asked as each epoch (0-based) begins, and the
end of that epoch is measured if it says yes.
"""

from tb_layerstats.arguments import number_above, whole_number
from tb_layerstats.core import schedules

__all__ = ["epochs", "geometric", "steps"]


def epochs(n: int = 1) -> schedules.Schedule:
    """At the end of every `n`-th epoch."""
    return schedules.EveryEpochs(whole_number("n", n))


def steps(n: int) -> schedules.Schedule:
    """After every `n`-th training batch."""
    return schedules.EverySteps(whole_number("n", n))


def geometric(ratio: float) -> schedules.Schedule:
    """Whenever the step count has grown by `ratio`: evenly spaced on a logarithmic axis."""
    return schedules.Geometric(number_above("ratio", ratio, 1))
