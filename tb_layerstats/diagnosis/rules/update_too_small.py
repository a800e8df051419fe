"""No kernel ever moved much in a step, and the loss stands. Or steps are small, and the falling
loss has yet to beat the baseline, or they cannot have moved the weights. Or little is learnt,
although the batches still agree on a direction as they did at first. Or a schedule takes the rate
to nothing early in the run, while the loss was still falling.

It is silent on convergence, warm-up, fine-tuning whose gradients have become noise, and a rate that
decays on a plateau or after the model has learnt.
"""

from dataclasses import replace

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, STALLED, Answer, Found
from tb_layerstats.diagnosis.evidence import missing, recipe, steps
from tb_layerstats.diagnosis.evidence.advice import USUAL_UPDATE
from tb_layerstats.diagnosis.evidence.numbers import known, largest, number
from tb_layerstats.diagnosis.evidence.progress import UNLEARNT, same_answer
from tb_layerstats.diagnosis.evidence.run import LASTING, SETTLING_STEPS, RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.storage.trace import Flag

TINY = 1e-5  # This share of a kernel's norm is a hundredth of the usual step.
TINY_IF_TRAINED = 1e-7  # Fine-tuning takes far smaller steps on purpose.
UNMOVED = 0.95  # With tiny steps, the loss keeps this share of its first value.
CREEPING = 3e-4  # Steps under this share explain a loss that falls, but too slowly.
SLOWED, DECAYED = 0.05, 1e-3  # At these shares of its peak, a rate does little, and then nothing.
EARLY = 0.6  # A schedule that ends within this share of the run wastes the rest.
BRIEF = 50  # In so few steps at its full rate, a model can hardly have reached its plateau.
FAR_TO_GO = 0.25  # With this share of the first loss or the baseline left, there is more to learn.
FALLING = 0.98  # A loss that ends a stretch under this share of its start was still falling.
BEYOND_NOISE = 2.5  # A fall by so many standard errors is no chance.
HARDLY_LEARNT = 0.8  # This is the loss as a share of the baseline, after a brief start.
USUAL = 1e-3  # With larger steps than this share of a kernel's norm, the rate is not to blame.
AGREED = 3  # Batches agree on a direction if their SNR is so many times that of noise.
KEPT = 0.6  # A run that converges does not keep this share of its first SNR and gradient's norm.
BARELY, RISEN = 0.85, 1.05  # A loss that ends between these shares of its start has barely moved.
UNSHRUNK = 0.95  # Smaller weights show a decay, against which the gradients agree for good.
STAYED = 0.01  # Weights that all steps together move by less of their norm are where they began.
CLIPPED = 0.1  # A change that leaves under this share of a scaled gradient is no mere averaging.
LIMIT = 100  # Nobody clips the true gradients at a larger norm than this.
LEFT = 0.01  # A limit that allows for the scale leaves a larger true norm than this.


@Rule(
    "Updates too small",
    stage="optimizer",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("update_ratio",),
    shows="small_updates",
    causes=("no_progress",),
    blames=blame.LOW_RATE,
    example="""
    - optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    + optimizer = torch.optim.SGD(model.parameters(), 0.1)
    """,
)
def update_too_small(run: RunView) -> Answer:
    found = _clips_too_early(run) or _rate_decays_away(run) or _never_moves(run) or _creeps(run)
    found = found or _stays(run) or _far_from_converged(run)
    return found or missing.updates(run, SETTLING_STEPS) or CLEAR


def _clips_too_early(run: RunView) -> Found | None:
    change = run.progress.task.loop.scaled_change
    is_clipped = change.after < min(CLIPPED * change.before, LIMIT, LEFT * change.scale)
    if not (is_clipped and change.after > 0) or run.row_of(change.layer) is None:
        return None
    evidence = (
        f"Gradients are clipped while they still hold the loss scale of {change.scale:,.0f}. So "
        f"the optimizer gets a norm of {number(change.after / change.scale)}, where the true one "
        f"is {number(change.before / change.scale)}."
    )
    advice = "Call scaler.unscale_(optimizer) before clipping."
    step = int(run.steps[0]) + 1
    return Found(
        evidence,
        advice,
        step,
        None,
        "grad_global_norm",
        0,
        is_root=True,
        causes=STALLED,
        blames=blame.CLIPPING,
        picture="loop",
    )


def _never_moves(run: RunView) -> Found | None:
    """A run that moved once and then slowed down has converged, or follows its schedule."""
    ratios = run.values("update_ratio", run.kernels)
    fastest, limit = largest(ratios), TINY if run.from_scratch else TINY_IF_TRAINED
    if len(known(fastest)) < LASTING or known(fastest).max() >= limit:
        return None
    if run.length < SETTLING_STEPS or run.loss_left < UNMOVED:
        return None
    # The measured steps may be ones that apply nothing, as under gradient accumulation.
    norms = run.values("weight_norm", run.kernels)
    drift = np.abs(np.diff(norms)) / norms[:, 1:] / np.diff(run.steps)
    row = run.kernels[int(np.nanargmax(largest(ratios.T)))]
    if run.is_warming_up(row) or (drift > limit / 10).any():
        return None
    evidence = (
        f"No step that was measured moved it by more than {number(known(fastest).max())} of its "
        f"norm, and no other layer moved more; {USUAL_UPDATE}."
    )
    if not np.isnan(run.loss_left):
        evidence += f" The loss is still {run.loss_left:.0%} of its first value."
    may_clip = recipe.clips(run) or not run.progress.task.recipe.is_known
    others = "any loss weights" + " and the limit of gradient clipping" * may_clip
    advice = f"Raise {run.the_rate(row)} a hundredfold or more, and check {others}."
    return Found(evidence, advice, run.steps[np.argmax(~np.isnan(fastest))], row, "update_ratio")


def _creeps(run: RunView) -> Found | None:
    progress = run.progress
    if not (progress.has_learnt_nothing and progress.falls_steadily):
        return None
    fastest = known(largest(run.values("update_ratio", run.kernels)))
    if not len(fastest) or np.median(fastest) > CREEPING:
        return None
    evidence = (
        f"A median step moves no layer by more than {number(np.median(fastest))} of its norm; "
        f"{USUAL_UPDATE}. After {progress.steps:,} steps the loss is still falling, at "
        f"{number(progress.comparable_loss)}, and {same_answer(*progress.latest_outputs)} gets "
        f"{number(progress.baseline)}."
    )
    return _raise_the_rate(run, evidence, "update_ratio")


def _stays(run: RunView) -> Found | None:
    if not (run.progress.has_learnt_nothing and len(sizes := steps.typical(run))):
        return None
    if not 0 < sizes.max() * run.length < STAYED or abs(steps.growth(run) - 1) > STAYED:
        return None
    evidence = (
        f"A step moves most layers by at most {number(sizes.max())} of their norm; "
        f"{USUAL_UPDATE}. After {run.length:,} steps the loss is no better than that of "
        f"{same_answer(run.progress.latest_outputs[0])}."
    )
    return _raise_the_rate(run, evidence, "update_ratio")


def _far_from_converged(run: RunView) -> Found | None:
    """Near a minimum, batches disagree, or the gradient fades. While neither happens, the loss is
    as good as linear along the path, and larger steps would lower it faster."""
    progress, trace = run.progress, run.history.trace
    sizes, agreement = steps.typical(run), steps.agreement(run)
    norms = known(trace.rows["grad_global_norm"])
    if not progress.is_long_enough or min(len(sizes), len(agreement), len(norms)) < LASTING:
        return None
    if progress.data_moves or trace.flagged(Flag.SEVERAL_OPTIMIZERS).any():
        return None
    if run.is_warming_up(run.kernels[-1]) and not progress.has_learnt_nothing:
        return None
    start = progress.losses[: len(progress.losses) // 20 + 1].mean()
    left = progress.final_loss / start
    is_slow = start > 0 and BARELY < left < RISEN and np.median(sizes) < USUAL
    latest = agreement[-LASTING:].min()
    is_steep = np.median(norms[-len(norms) // 10 :]) > KEPT * np.median(norms[:LASTING])
    if not (is_slow and is_steep and latest > max(AGREED, KEPT * agreement[0])):
        return None
    if steps.growth(run) < UNSHRUNK:
        return None
    evidence = (
        f"In {run.length:,} steps the loss has gone only from {start:.3g} to "
        f"{progress.final_loss:.3g}. Yet the batches still agree on a direction, with a gradient "
        f"SNR of {number(latest)} times that of noise. A step moves most layers by "
        f"{number(np.median(sizes))} of their norm."
    )
    return _raise_the_rate(run, evidence, "grad_snr")


def _raise_the_rate(run: RunView, evidence: str, statistic: str) -> Found:
    blames = blame.LOW_RATE
    advice = f"Raise {run.the_rate(run.kernels[-1])} tenfold or more."
    if run.is_warming_up(run.kernels[-1]):
        warm_up = run.words(keras="the warm-up", torch="the warm-up", transformers="warmup_steps=")
        advice = f"The rate was still rising at the end, so shorten {warm_up}, or train for longer."
        blames = blame.SCHEDULE
    return Found(evidence, advice, run.steps[0], run.kernels[-1], statistic, blames=blames)


def _rate_decays_away(run: RunView) -> Found | None:
    trace, progress = run.history.trace, run.progress
    rates, losses = trace.rows["learning_rate"], trace.rows["loss"].astype(np.float64)
    if len(rates) < BRIEF or not np.isfinite(losses).all() or not np.fmax.reduce(rates) > 0:
        return None
    peak = np.fmax.reduce(rates)
    end, slowed = (int(np.flatnonzero(rates >= s * peak)[-1]) + 1 for s in (DECAYED, SLOWED))
    if end > EARLY * len(rates) or slowed < 2:
        return None
    stretch = losses[slowed // 3 : slowed]
    earlier, later = map(np.mean, np.array_split(stretch, 2)) if slowed > 5 else (losses[0], 0)
    was_falling, unlearnt = later < FALLING * earlier, HARDLY_LEARNT
    if slowed > BRIEF:
        # The rate may have been lowered for a plateau, which on a noisy target lies high.
        error = np.diff(stretch).std() * np.sqrt(2 / len(stretch))
        was_falling, unlearnt = was_falling and earlier - later > BEYOND_NOISE * error, UNLEARNT
    has_far_to_go = progress.final_loss > FAR_TO_GO * np.fmin(
        progress.first_loss, progress.baseline
    )
    if not (has_far_to_go and (was_falling or progress.share > unlearnt)):
        return None
    step = int(trace.steps[end])
    evidence = (
        f"By step {step:,} the learning rate had fallen from {number(peak)} to "
        f"{number(rates[end])}, before the model had learnt. The loss has stood at about "
        f"{number(progress.final_loss)} for the {len(rates) - end:,} steps since."
    )
    advice = "Let the schedule fall more slowly. " + run.words(
        keras="A LearningRateScheduler is given the present rate, not the first.",
        torch="Check how often scheduler.step() is called, and how many calls it was planned for.",
        transformers="Check lr_scheduler_type=, and the steps that the scheduler was planned for.",
        lightning="Check the scheduler's interval in configure_optimizers().",
    )
    found = Found(evidence, advice, step, None, "learning_rate", is_root=True, severity="error")
    return replace(found, blames=blame.SCHEDULE_STEP | blame.SCHEDULE)
