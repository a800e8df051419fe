"""In every measurement, most kernels lose most of their updates to a 16-bit format, or have their
gradients under the optimizer's ε, and the loss has not fallen far. Or Adam or one of its kin trains
float16 weights with a tiny ε, and the first updates ruin them.

It is silent on convergence, warm-up, a rate that decays, and a large ε with a rate to match.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, STALLED, Answer, Found, Symptom
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import known, largest, last, median, number, percent
from tb_layerstats.diagnosis.evidence.run import LOSS_STANDS, SETTLING_STEPS, RunView
from tb_layerstats.diagnosis.finding import Severity
from tb_layerstats.diagnosis.rule import Rule

LOST = 0.8  # A model still learns while a smaller share of its entries miss their update.
HALVED = 0.5  # With less than this share of its first loss left, it has learnt in spite of that.
ALL_LOST, UNMOVED = 0.99, 0.95  # With such shares of updates lost and of loss left, it is an error.
UNDER_EPSILON = 0.9  # Some entries always have gradients under ε, but not this share.
LEAP = 30  # Sound first updates do not multiply a kernel's norm by this.
TINY_EPSILON = 1e-6  # Most squared gradients are 0 in float16, and such an ε cannot replace them.


@Rule(
    "Lost precision",
    stage="optimizer",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("lost_update_fraction", "epsilon_fraction"),
    shows="small_updates",
    causes=STALLED,
    blames=blame.PRECISION,
    example="""
    - optimizer = torch.optim.Adam(model.parameters(), 0.001, eps=10)
    + optimizer = torch.optim.Adam(model.parameters(), 0.001)
    """,
)
def precision_loss(run: RunView) -> Answer:
    found = _divides_by_zero(run) or _lost_updates(run) or _under_epsilon(run)
    return found or missing.updates(run, SETTLING_STEPS) or CLEAR


def _divides_by_zero(run: RunView) -> Found | None:
    progress = run.progress
    half = progress.task.loop.half_weights
    if not half.epsilon <= TINY_EPSILON or (row := run.row_of(half.layer)) is None:
        return None
    early = run.steps <= max(run.steps[0] + SETTLING_STEPS, run.steps[:2][-1])
    is_spoilt = largest(run.history.spoilt("weight")[run.weights][:, early]) > 0
    losses = progress.losses[:SETTLING_STEPS] if len(run.history.trace) else progress.losses[:0]
    is_ruined = not np.isfinite(losses).all() or (is_spoilt.any() and not len(losses))
    norms = known(run.values("weight_norm", row)[early])
    has_leapt = len(norms) > 1 and norms.max() > LEAP * norms[0] > 0
    if is_spoilt[0] or not np.isfinite(losses[:1]).all():  # No update is to blame for that.
        return None
    if not (is_ruined or has_leapt or progress.has_blown_up):
        return None
    outcome = "left NaN or Inf" if is_ruined else "threw the weights far out"
    evidence = (
        f"Its weights are float16, and so is the state of {run.history.moments[-1].optimizer}. "
        f"There squared gradients round to 0, and an ε of {number(half.epsilon)} is too small, so "
        f"updates divide by next to nothing. The first ones {outcome}."
    )
    mixed = run.words(
        keras="the mixed_float16 policy",
        torch="torch.autocast and a GradScaler",
        transformers="fp16=True in TrainingArguments",
        lightning='precision="16-mixed" in the Trainer',
    )
    advice = f"Keep the weights that train in float32, and compute in 16 bits with {mixed}."
    causes: tuple[Symptom, ...] = ("nonfinite", "bad_batch", *MISLED)
    step = int(run.steps[0]) + 1
    return Found(
        evidence,
        advice,
        step,
        row,
        began=0,
        is_root=True,
        severity="error",
        causes=causes,
        blames=blame.PRECISION | blame.OPTIMIZER_SETTINGS,
        picture="steps",
    )


def _throughout(
    run: RunView, rows: list[int], statistic: str, limit: float
) -> tuple[int, list[int]]:
    """If most rows are always over the limit: the first step, and those that are over it now.

    A run that was under it at first has converged since, or follows its schedule.
    """
    if not rows:
        return 0, []
    shares = run.values(statistic, rows)
    typical = median(shares)
    start = run.since(typical >= limit, typical)
    if start is None or len(known(typical[:start])):
        return 0, []
    return run.steps[start], [r for r, own in zip(rows, shares, strict=True) if last(own) >= limit]


def _lost_updates(run: RunView) -> Found | None:
    statistic = "lost_update_fraction"
    step, hits = _throughout(run, run.kernels, statistic, LOST)
    narrow, updated = (
        (~np.isnan(run.values(each, run.kernels))).any(axis=1).sum()
        for each in (statistic, "update_ratio")
    )
    # Where few kernels are narrow, the others can still learn.
    if not hits or 2 * narrow <= updated or run.loss_left < HALVED:
        return None
    row, rates = hits[0], known(run.learning_rates(hits[0]))
    if run.is_warming_up(row) or (len(rates) > 1 and not rates.any()):
        return None
    evidence = (
        f"Of the entries of its {run.tensors[row].name} that have a gradient, "
        f"{percent(last(run.values(statistic, row)))} do not change in an update: it is too small "
        f"for a 16-bit number to hold.{run.likewise(row, hits)}"
    )
    mixed = run.words(keras="the mixed_bfloat16 or mixed_float16 policy", torch="torch.autocast")
    advice = f"Keep the weights in float32, and compute in 16 bits with {mixed}."
    typical = last(median(run.values(statistic, run.kernels)))
    severity: Severity = "error" if typical >= ALL_LOST and run.loss_left > UNMOVED else "warning"
    return Found(evidence, advice, step, row, statistic, began=0, severity=severity)


def _under_epsilon(run: RunView) -> Found | None:
    statistic = "epsilon_fraction"
    step, hits = _throughout(run, run.dense_kernels, statistic, UNDER_EPSILON)
    if not hits or not run.loss_left > LOSS_STANDS:
        return None
    row = hits[0]
    evidence = (
        f"In {percent(last(run.values(statistic, row)))} of the entries of its "
        f"{run.tensors[row].name}, gradients are smaller than the optimizer's ε, which shrinks "
        f"their updates.{run.likewise(row, hits)} The loss is still {run.loss_left:.0%} of its "
        "first value."
    )
    epsilon = run.words(keras="epsilon=", torch="eps=")
    advice = f"Lower the optimizer's {epsilon} a thousandfold, or scale the loss up."
    return Found(evidence, advice, step, row, statistic, began=0, blames=blame.OPTIMIZER_SETTINGS)
