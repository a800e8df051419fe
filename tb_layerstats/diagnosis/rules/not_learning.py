"""The run is long enough, the loss is no better than the baseline, and no other rule found the
cause. The evidence lists the rules that answered clear.

It is not checked on a loss that is still falling, on adversaries, or with several losses a step.
"""

import math

import numpy as np

from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.advice import USUAL_UPDATE
from tb_layerstats.diagnosis.evidence.numbers import last, median, number
from tb_layerstats.diagnosis.evidence.progress import ENOUGH_STEPS, same_answer
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.storage.trace import Flag

SLOW = 2e-4  # Where steps move the weights by less of their norm, the rate is more likely too low.
ONCE_BETTER = 0.9  # A loss that was ever under this share of its last level had learnt something.


@Rule(
    "Not learning",
    stage="optimizer",
    scope="task",
    severity="error",
    picture="loss",
    shows="no_progress",
    example="""
    x, y = torch.randn(6400, 8), torch.randint(3, (6400,))
    + y = x[:, :3].argmax(1)
    epochs = 1
    """,
)
def not_learning(run: RunView) -> Answer:
    progress = run.progress
    unseen = None if progress.baseline > 0 else missing.loss(run)
    if gap := unseen or missing.time_to_learn(run) or missing.steady_data(run):
        return gap
    if run.history.trace.flagged(Flag.SEVERAL_OPTIMIZERS).any():
        # An adversary that has found its match does no better than chance.
        reason = "Several optimizers may work against each other."
        return NotChecked(reason, "Judge the outputs by hand.")
    if not progress.has_learnt_nothing:
        return missing.baseline(run) or CLEAR
    answer = same_answer(*progress.latest_outputs)
    # A short run may still be on the plateau with which plain SGD begins.
    if progress.is_still_falling or (progress.keeps_its_pace and progress.steps < ENOUGH_STEPS):
        reason = f"The loss has yet to beat that of {answer}, but it is still falling."
        return NotChecked(reason, missing.train_longer(run))
    evidence = (
        f"After {progress.steps:,} steps the loss is {number(progress.comparable_loss)}, and "
        f"{answer} gets {number(progress.baseline)}."
    )
    ratio = last(median(run.values("update_ratio", run.kernels))) if run.kernels else math.nan
    if not math.isnan(ratio):
        evidence += f" A step moves the weights by {number(ratio)} of their norm; {USUAL_UPDATE}."
    advice = (
        "Train on one batch alone. If the loss then falls to about 0, check that each input is "
        "still with its own target, and that it tells something of it. If not, "
        f"{'raise' if ratio < SLOW else 'lower'} {run.the_rate()} tenfold."
    )
    return Found(evidence, advice, run.steps[-1], statistic="logs/loss", plain_by=_plain_by(run))


def _plain_by(run: RunView) -> int | None:
    """A model that never learnt had shown so by the middle of a run that is long enough."""
    progress = run.progress
    tenths = [part.mean() for part in np.array_split(progress.losses, 10) if len(part)]
    if not tenths or min(tenths) < ONCE_BETTER * progress.final_loss:
        return None
    return int(run.steps[0]) + max(ENOUGH_STEPS, run.length // 2)
