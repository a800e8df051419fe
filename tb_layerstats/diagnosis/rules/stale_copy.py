"""Validation scores other weights than the trained ones, in a copy of the model or swapped into it.
They have not come half of the way, and their loss is far behind training's.

It is silent on an average that keeps up or has caught up, on a copy that is evaluated beside the
model, and on a teacher or a reference model.
"""

import math

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import first, number, percent
from tb_layerstats.diagnosis.evidence.run import LOSS_STANDS, RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.resume import FIRST_STEPS

LAG = 0.5  # An average that keeps up is nearer to the weights than this share of their way.
BEHIND = 0.5  # A loss is far behind if it lacks this share of the fall that training's has made.


@Rule(
    "Validation scores a stale copy",
    stage="loop",
    scope="task",
    severity="warning",
    picture="scored_weights",
    causes=("inference_gap",),
    blames=blame.AVERAGE,
    example="""
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
    - average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9999))
    + average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    held_out = torch.randn(128, 8)
    def validate():
        criterion(average(held_out), held_out[:, :3].argmax(1))
    """,
)
def stale_copy(run: RunView) -> Answer:
    progress = run.progress
    if not progress.task.data.is_seen and (gap := missing.data(run)):
        return gap
    scored, (steps, logged) = progress.task.data.scored_weights, run.history.logged("logs/val_loss")
    if not scored.lag >= 0 and len(steps):
        reason = "The weights that validation scores could not be compared with the trained ones."
        return missing.finite_values(run) or NotChecked(reason, "Evaluate the trained model too.")
    if not scored.lag > LAG:
        return missing.first_validation(run) or CLEAR
    loss = first(np.r_[logged[steps == scored.step], scored.loss])
    if math.isnan(loss) or not len(progress.losses):
        reason = "Evaluation uses other weights than training, and the two losses were not seen."
        return NotChecked(reason, "Log the losses of training and of validation.")
    start, now = float(progress.losses[:FIRST_STEPS].mean()), progress.final_loss
    if not (start - now > (1 - LOSS_STANDS) * abs(start) and loss - now > BEHIND * (start - now)):
        return CLEAR
    if gap := missing.time_to_learn(run):  # An average needs a while to leave the first weights.
        return gap
    whose = "a copy of the model" if scored.is_copy else "weights that are swapped into the model"
    how_far = "further from the trained ones than the first weights were"
    if scored.lag <= 1:
        how_far = f"still {percent(scored.lag)} as far from the trained ones as the first weights"
    evidence = (
        f"After step {scored.step:,}, validation scores {whose}, with a loss of {number(loss)}, "
        f"while training's has fallen from {number(start)} to {number(now)}. The weights that it "
        f"scores are {how_far}."
    )
    decay = run.words(keras="the optimizer's ema_momentum", torch="its decay")
    advice = (
        f"If they are a moving average, lower {decay} to about {_decay_for(run.length)}, and check "
        "that it is updated at each step. Otherwise, validate the model that is trained."
    )
    since = next(step for step, task in progress.tasks if task.data.scored_weights.lag > LAG)
    return Found(evidence, advice, since, statistic="logs/val_loss")


def _decay_for(steps: int) -> str:
    """It averages over no more than a tenth of the run."""
    return "0." + "9" * max(int(math.log10(max(steps, 1))) - 1, 1)
