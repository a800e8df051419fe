"""A fresh model has much left to learn, and its steps are unusually large or small."""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.advice import USUAL_UPDATE
from tb_layerstats.diagnosis.evidence.numbers import known, last, median, number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

LARGE, SMALL = 0.03, 1e-4  # A step usually moves most kernels by about 0.001 of their norm.
LEARNT = 0.2  # Under this share of the baseline, the rate has done its job.


@Rule(
    "Unusual learning rate",
    stage="optimizer",
    scope="run",
    severity="hint",
    picture="curves",
    needs=("update_ratio",),
    blames=blame.OPTIMIZER,
    example="""
    - optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    + optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    """,
)
def learning_rate(run: RunView) -> Answer:
    if gap := missing.time_to_learn(run) or missing.updates(run, 0):
        return gap
    if not (run.kernels and run.from_scratch) or run.progress.share < LEARNT:
        return CLEAR
    ratios = known(median(run.values("update_ratio", run.kernels)))
    if len(ratios) and np.median(ratios) > LARGE:
        ratio, change = np.median(ratios), "a tenth of"
    elif len(ratios) and ratios.max() < SMALL and last(run.overall("grad_global_norm")) != 0:
        ratio, change = ratios.max(), "ten times"
    else:
        return CLEAR
    evidence = f"A step moves most weights by {number(ratio)} of their norm; {USUAL_UPDATE}."
    advice = f"Compare with a run at {change} {run.the_rate()}."
    return Found(evidence, advice, run.steps[0], statistic="learning_rate")
