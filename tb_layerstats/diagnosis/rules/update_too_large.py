"""Most kernels' norms leap past any usual initial scale, and then units die or saturate, the loss
stands or NaN follows. Or every step keeps rewriting much of most kernels. Or the rate is far too
high for the layers' width, or for SGD's gradients, and training shows the harm: the model or its
attention collapses, units get stuck, the weights swell while nothing is learnt or kept or the loss
leaps, or they overflow.

It is silent on kernels that grow from a small start, on a high rate that does no harm, and on
targets so noisy that the loss can fall only a little.
"""

import math
from dataclasses import replace

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, UNSTABLE, Answer, Found, Symptom
from tb_layerstats.diagnosis.evidence import leaps, missing, steps
from tb_layerstats.diagnosis.evidence.advice import USUAL_UPDATE, either, warm_up
from tb_layerstats.diagnosis.evidence.numbers import last, median, number
from tb_layerstats.diagnosis.evidence.progress import UNLEARNT
from tb_layerstats.diagnosis.evidence.run import LOSS_STANDS, SETTLING_STEPS, RunView
from tb_layerstats.diagnosis.finding import Severity
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.diagnosis.rules.attention_collapse import attention_collapse
from tb_layerstats.diagnosis.rules.collapsed import collapsed
from tb_layerstats.diagnosis.rules.dead_units import dead_units
from tb_layerstats.diagnosis.rules.saturated_units import saturated_units
from tb_layerstats.storage.trace import Flag

LARGE_UPDATE = 0.1  # This share of a kernel's norm is a hundred times the usual step.
JUMP, JUMP_STEPS = 4, 200  # Sound kernels do not grow by this factor within so many steps.
FEW_STUCK, MOST_STUCK = 0.6, 0.8  # Harm is a rise of stuck units from under one to over the other.
FAR_REACH = 2  # A unit's input has a size of about 1, so Adam's rate × fan-in should not be this.
FAR_IN_ATTENTION = 0.5  # Transformers bear less: BERT is tuned at about 0.02, and lost at 0.8.
GROWN, SWOLLEN = 1.5, 3  # Steps that are too large grow the median kernel by these factors.
RELAPSE, MATTERS = 1.3, 0.1  # A loss relapses by this factor, and this share of its first value.
RUNAWAY_STEPS = 3  # So many large steps before a NaN are no single bad gradient.

_SYMPTOMS = {
    "The output has since ceased to depend on the input, from {} on.": collapsed,
    "The attention of {} has since collapsed onto single keys.": attention_collapse,
    "Most units of {} have died since.": dead_units,
    "Most units of {} have saturated since.": saturated_units,
}


@Rule(
    "Updates too large",
    stage="optimizer",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("weight_norm", "update_ratio"),
    shows="large_updates",
    causes=UNSTABLE,
    blames=blame.OPTIMIZER,
    example="""
    model = mlp(depth=3, activation=nn.Tanh)
    - optimizer = torch.optim.Adam(model.parameters(), 1.0)
    + optimizer = torch.optim.Adam(model.parameters(), 0.01)
    """,
)
def update_too_large(run: RunView) -> Answer:
    found = run.kernels and (_weights_jump(run) or _weights_churn(run) or _rate_harms(run))
    return found or missing.updates(run, SETTLING_STEPS) or CLEAR


def _weights_jump(run: RunView) -> Found | None:
    """The leap is often over by the first measurement; updates then look small beside it."""
    norms = run.values("weight_norm", run.kernels)
    usual = np.sqrt([[run.tensors[row].units] for row in run.kernels])
    growth = norms[:, 1:] / np.fmax(norms[:, :-1], usual)
    jumps = np.flatnonzero((median(growth) > JUMP) & (np.diff(run.steps) <= JUMP_STEPS))
    if not len(jumps) or not (harm := _overflow(run) or _harm(run, jumps[0])):
        return None
    before = int(jumps[0])
    index = int(np.nanargmax(growth[:, before]))
    row = run.kernels[index]
    evidence = (
        f"The norm of its {run.tensors[row].name} leapt from {number(norms[index, before])} to "
        f"{number(norms[index, before + 1])} in {np.diff(run.steps)[before]:,} steps."
        f"{run.likewise(row, np.compress(growth[:, before] > JUMP, run.kernels))} {harm}"
    )
    found = Found(evidence, _advice(run, row), run.steps[before + 1], row, "weight_norm")
    return replace(found, severity="error", causes=_causes(run))


def _harm(run: RunView, before: int) -> str:
    """A sentence on what has gone wrong since the record `before`. It is empty if nothing has."""
    hidden = [row for row in run.activations if not run.tensors[row].is_output]
    for statistic, words in (("dead_fraction", "died"), ("saturated_fraction", "saturated")):
        for row, share in zip(hidden, run.values(statistic, hidden), strict=True):
            if last(share) >= MOST_STUCK and share[before] < FEW_STUCK:
                return f"Most units of {run.label(row)} have {words} since."
    stands = run.loss_left > LOSS_STANDS and not run.progress.share < UNLEARNT
    return "The loss has not fallen." if stands else ""


def _weights_churn(run: RunView) -> Found | None:
    ratios = run.values("update_ratio", run.kernels)
    typical = median(ratios)
    start = run.since(typical > LARGE_UPDATE, typical)
    if start is None or run.steps[-1] < SETTLING_STEPS:
        return None
    index = int(np.nanargmax(ratios[:, start]))
    row = run.kernels[index]
    others = np.compress([last(each) > LARGE_UPDATE for each in ratios], run.kernels)
    evidence = (
        f"One step changes its {run.tensors[row].name} by {number(last(ratios[index]))} of its "
        f"norm; {USUAL_UPDATE}.{run.likewise(row, others)}"
    )
    return Found(evidence, _advice(run, row), run.steps[start], row, "update_ratio")


def _advice(run: RunView, row: int | None) -> str:
    lower = f"lower {run.the_rate(row)} tenfold or more"
    return either(lower, warm_up(run) * bool(run.attention))


def _causes(run: RunView) -> tuple[Symptom, ...]:
    """After one huge step the next loss is far out at once, as if its batch were bad."""
    causes: tuple[Symptom, ...] = ("nonfinite", *UNSTABLE) if _overflow(run) else UNSTABLE
    is_wild = np.count_nonzero(steps.plain_steps(run) > LARGE_UPDATE) >= RUNAWAY_STEPS
    return ("bad_batch", *causes) if is_wild else causes


def _rate_harms(run: RunView) -> Found | None:
    """Weights that a high rate has swollen make its later steps look small, and those of a wide
    layer wreck it while they are small beside its norm. So this goes by the rate itself."""
    if not (found := _too_wide(run) or _too_steep(run)):
        return None
    episodes, began = leaps.alarming(run), found.began or math.inf
    if any(e.has_diverged and e.cause in ("batch", "rate") and e.step <= began for e in episodes):
        return None

    def with_harm(harm: str, step: float, severity: Severity) -> Found:
        evidence, step = f"{found.evidence} {harm}", int(min(found.step, step))
        own = Found(evidence, found.advice, step, None, "logs/loss", picture="updates")
        return replace(own, severity=severity, causes=_causes(run))

    if overflow := _overflow(run):
        return with_harm(overflow, math.inf, "error")
    for words, rule in _SYMPTOMS.items():
        if isinstance(harm := rule.check(run), Found) and harm.step > run.steps[0]:
            text = words.format(run.label(harm.row or 0))
            own = with_harm(text, harm.step, harm.severity or rule.severity)
            return replace(own, row=harm.row, statistic=harm.statistic, picture=None)
    severity: Severity = "error" if run.progress.has_learnt_nothing else "warning"
    if (growth := steps.growth(run)) <= SWOLLEN or math.isnan(growth):
        return None
    swollen = f"The weights have grown {number(growth)} times as large"
    if shortfall := _shortfall(run):
        return with_harm(f"{swollen}, and {shortfall}.", math.inf, severity)
    if leap := next((each for each in episodes if each.cause == "weights"), None):
        text = f"{swollen}. {leaps.story(run, leap)} {leaps.outcome(run, leap)}"
        return with_harm(text, leap.step, "error" if leap.is_lost else severity)
    return None


def _too_wide(run: RunView) -> Found | None:
    """A rate of Adam's that is too high for the layers' width, whether or not it does harm."""
    reach, limit = steps.reach(run), FAR_IN_ATTENTION if run.attention else FAR_REACH
    # Other things kill units and collapse models too, and leave the weights as large as before.
    if not (reach > limit and steps.growth(run) > (1 / GROWN if run.attention else GROWN)):
        return None
    evidence = (
        f"At a learning rate of {number(run.highest_rate())}, one step can change what enters a "
        f"typical unit by {number(reach)}, where that has a size of about 1."
    )
    trace = run.history.trace
    high = trace.steps[trace.rows["learning_rate"] >= run.highest_rate() * limit / reach]
    step = max([run.steps[min(1, len(run.steps) - 1)], *high[:1]])
    return Found(evidence, _advice(run, None), step)


def _too_steep(run: RunView) -> Found | None:
    """An early step of SGD that is too large for the weights, whether or not it does harm."""
    sizes = steps.plain_steps(run)[:JUMP_STEPS]
    if not len(large := np.flatnonzero(sizes > LARGE_UPDATE)):
        return None
    step = int(run.history.trace.steps[large[0]])
    evidence = (
        f"At a learning rate of {number(run.highest_rate())}, step {step:,} moved the weights by "
        f"{number(sizes[large[0]])} of their first norm or more; {USUAL_UPDATE}."
    )
    return Found(evidence, _advice(run, None), step, began=step)


def _shortfall(run: RunView) -> str:
    """A clause on a loss that is no better than the baseline, or has risen again, or else none."""
    progress = run.progress
    if progress.data_moves or not progress.is_long_enough or len(progress.losses) < 5:
        return ""
    if run.history.trace.flagged(Flag.SEVERAL_OPTIMIZERS).any():
        return ""
    if progress.has_learnt_nothing and not progress.is_still_falling:
        return "the model has learnt nothing"
    fifths = [float(np.median(part)) for part in np.array_split(progress.losses, 5)]
    best, final = min(fifths), fifths[-1]
    if final > RELAPSE * best > 0 and final - best > MATTERS * progress.first_loss:
        return f"the loss has risen again from {number(best)} to {number(final)}"
    return ""


def _overflow(run: RunView) -> str:
    """A sentence on NaN or Inf that a run of large steps has led to. It is empty if none has.

    A recurrent layer's gradients explode at any rate.
    """
    trace = run.history.trace
    is_bad = trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")
    if not is_bad[-1:].any() or any(t.purpose == "recurrent" for t in run.tensors):
        return ""
    row = int(np.argmax(is_bad))
    is_large = steps.plain_steps(run)[:row] > LARGE_UPDATE
    if is_large.sum() < RUNAWAY_STEPS or not is_large[-1]:
        return ""
    return f"The steps grew until they overflowed, to NaN or Inf at step {trace.steps[row]:,}."
