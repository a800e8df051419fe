"""The names by which a rule, or one of its answers, says which picture shows its evidence."""

from typing import Literal

TaskPart = Literal[
    "inputs",
    "targets",
    "outputs",
    "loss",
    "shapes",
    "modes",
    "predictions",
    "validation",
    "classes",
    "overlap",
    "scored_weights",
    "positions",
    "alignment",
    "endings",
    "future",
    "mixing",
    "padding",
    "dropout",
    "loop",
    "updates",
    "batches",
    "order",
    "ranks",
    "resume",
]
"""The parts of the Task view, in its order. `pictures.task_parts` gives their numbers and words."""

Picture = Literal["", "layer", "curves", "steps"] | TaskPart
"""Besides a part of the Task view:

- "layer" is the curve of the finding's statistic in its layer, or that of what its rule `cites`.
- "curves" are the statistics that its rule `needs`, in all layers, and the finding's own.
- "steps" is the trace: each step's loss, gradient norm and learning rate.
- "" says that the log holds nothing to draw.
"""
