"""Batches keep the label of the batch before, the first hold one class and the loss leaps later, or
the targets are sorted by size.

It is silent on a rare class, a series in time, full batches, and labels that take turns.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import label
from tb_layerstats.diagnosis.evidence.progress import Progress
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import Picture
from tb_layerstats.diagnosis.rule import Rule

REPEATS = 0.6  # How often a label repeats, from 0 by chance to 1 always.
FEWEST_OTHERS = 20  # With fewer examples of other classes, shuffled batches are all alike too.
LEARNT = 0.1  # A loss under this share of the baseline, or of its first value, has been fitted.
LEAP_STEPS = 3  # So many steps in a row that are worse than the very first are no chance.


@Rule(
    "Data in order",
    stage="data",
    scope="task",
    severity="warning",
    picture="order",
    causes=("bad_batch", "leap", "inference_gap", "stuck_units", "collapse", "no_progress"),
    blames=blame.DATA,
    example="""
    - order = y.argsort()
    + order = torch.randperm(len(y))
    x, y = x[order], y[order]
    """,
)
def data_order(run: RunView) -> Answer:
    progress = run.progress
    if gap := missing.loss(run):
        return gap
    if len(progress.latest_outputs) > 1 or progress.task.loop.losses_a_pass > 1:
        reason = "A step has several losses, or a loss with several terms."
        return NotChecked(reason, "Check by hand that the data is shuffled.")
    stream, is_certain = progress.task.training, False
    picture: Picture | None = None
    others = stream.examples * (1 - max(stream.classes.values(), default=1))
    if stream.repeats > REPEATS and others >= FEWEST_OTHERS:
        evidence = (
            f"In the first {stream.examples:,} examples, most have the same label as those of the "
            "batch before."
        )
        # The sample of the first batches is complete once it has ceased to grow.
        earlier = [task.training.examples for _, task in progress.tasks[:-1]]
        is_certain = stream.is_whole or stream.examples in earlier
    elif stream.is_sorted and not progress.share < LEARNT:
        if gap := missing.time_to_learn(run):
            return gap
        evidence = f"The first {stream.examples:,} targets come in order of size."
        picture = ""
    elif len(stream.classes) == 1 and not stream.is_whole and _leaps_later(progress):
        evidence = (
            f"The first {stream.examples:,} examples all have {label(min(stream.classes))}, "
            "and the loss leaps when others come."
        )
        picture = "steps"
    else:
        return CLEAR
    evidence += " The model learns whatever came last."
    how = run.words(
        keras="shuffle=True, or a full buffer",
        torch="DataLoader(..., shuffle=True)",
        transformers="the dataset's shuffle(), since the Trainer takes a stream as it comes",
    )
    advice = f"Shuffle all of the data, as with {how}."
    return Found(evidence, advice, statistic="logs/loss", is_certain=is_certain, picture=picture)


def _leaps_later(progress: Progress) -> bool:
    fallen = np.flatnonzero(progress.losses < LEARNT * progress.first_loss)
    is_high = progress.losses[fallen[0] :] > progress.first_loss if len(fallen) else np.zeros(1)
    return bool(np.convolve(is_high, np.ones(LEAP_STEPS)).max() == LEAP_STEPS)
