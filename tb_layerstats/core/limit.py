"""A run that is stopped after a given number of steps, as a quick check of a program."""

from collections.abc import Callable


class StepLimit:
    """The run measures early and often enough for its steps, and then finishes its log.

    Give each run one of its own: as `Settings.limit` in PyTorch, which the trainers' callbacks hold
    too, and as `LayerStats._limit` in Keras, where it counts on through several calls of `fit()`.

    Args:
        steps: How many steps this process is to train, also if it resumes an earlier run.
        on_reached: Called once in every process that trains, on the training thread, when the last
            step has ended, the log is closed and the findings are told. It is meant to end the
            program. If it returns, nothing more is recorded.
    """

    def __init__(self, steps: int, on_reached: Callable[[], object]) -> None:
        self.steps, self.on_reached = steps, on_reached
        self.left = steps
        """The steps that remain. A stretch of training updates it when it ends."""
