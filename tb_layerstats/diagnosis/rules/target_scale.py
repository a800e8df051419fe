"""The targets are large, and training blows up or cannot beat the baseline. Or they hardly vary,
and it cannot.

It is silent on large targets that are learnt, and on Q-values that grow.
"""

import math

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, UNSTABLE, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import number, span
from tb_layerstats.diagnosis.evidence.progress import UNLEARNT, same_answer
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.summary import OutputSummary

LARGE = 50  # A fresh model's outputs have a size of about 1, and take long to grow this far.
HUGE, HALVED = 1000, 0.5  # With targets so huge, it takes half of the baseline to count as learnt.
HOPELESS, FAR = 5000, 1000  # Such targets, so many times the outputs, need no training to judge.
SMALL = 2e-3  # Targets that vary less are lost in the noise of ordinary updates.


@Rule(
    "Targets out of scale",
    stage="data",
    scope="task",
    severity="error",
    picture="targets",
    shows="unreached_targets",
    causes=("bad_batch", "inference_gap", *UNSTABLE),
    blames=blame.TARGETS,
    example="""
    model[-1], criterion = nn.Linear(32, 1), nn.MSELoss()
    y = 300_000 + 100_000 * x[:, :1]
    + y = (y - y.mean()) / y.std()
    """,
)
def target_scale(run: RunView) -> Answer:
    for output in run.progress.latest_outputs:
        if output.expects == "values" and not output.broadcasts and (harm := _harm(run, output)):
            targets = output.targets
            evidence = f"The targets run {span(targets)}, where a size of about 1 is usual. {harm}"
            advice = (
                f"Train on (y - {targets.mean:.3g}) / {targets.std:.3g}, and undo that on the "
                "predictions."
            )
            causes = ("nonfinite", *target_scale.causes) if run.progress.has_blown_up else None
            return Found(evidence, advice, statistic="logs/loss", causes=causes)
    return missing.loss(run) or missing.time_to_learn(run) or CLEAR


def _harm(run: RunView, output: OutputSummary) -> str:
    progress, size = run.progress, output.targets.size
    # Targets that the model makes itself, as in Q-learning, grow along with the loss.
    at_first = next(each.targets.size for _, each in progress.outputs if each.layer == output.layer)
    if min(size, at_first) > LARGE and progress.has_blown_up:
        return "Training blew up."
    own = output.loss / output.constant_loss if output.constant_loss > 0 else math.nan
    share = float(np.fmin(own, progress.share))
    is_odd = size > LARGE or 0 < output.targets.std < SMALL
    if progress.is_long_enough and is_odd and share > (HALVED if size > HUGE else UNLEARNT):
        return (
            f"After {progress.steps:,} steps the outputs run {span(output.outputs)}, and the loss "
            f"is {number(share)} times that of {same_answer(output)}."
        )
    if run.untrained and size > HOPELESS and output.outputs.size < size / FAR:
        return f"The outputs run {span(output.outputs)}, and will take long to get there."
    return ""
