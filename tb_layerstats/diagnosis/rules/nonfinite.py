"""Weights, the loss, the model's output or the latest gradient hold NaN or Inf, which is traced
back to where it first shows, or to the batch whose inputs hold it. It is an error if the weights
or the loss still do.

It is silent on the −inf of a mask that training goes well with, and on steps that a loss scaler
skips.
"""

from dataclasses import replace

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, UNSTABLE, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import leaps, missing
from tb_layerstats.diagnosis.evidence.episodes import episodes_of
from tb_layerstats.diagnosis.evidence.numbers import known, number, span
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.evidence.series import AROUND
from tb_layerstats.diagnosis.finding import Severity
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.storage.trace import Flag
from tb_layerstats.task.sources import Site
from tb_layerstats.task.summary import BadInputs

HUGE = 1e12  # Past this, the square of a norm is about to overflow, although no gradient has.
LASTING_STEPS = 3  # A loss scaler may skip a step or two, but a trace that ends in more is lost.
ONSET = 3  # A leap may be dated so many steps early, if the loss was high by chance.
GROWTH = 100  # A gradient's norm that grew by this factor just before had diverged.

_OPERATIONS = "a log, square root, division or exp that can meet zero or a huge value"
_STEEP = "a square root, norm or power at 0, where the slope is infinite. Add about 1e-6 inside it"
_HIDDEN_KEYS = (
    "Look for a mask that hides every key from some query, as the softmax of such a row is NaN. If "
    "none does, look for scores that overflow."
)
_WATCH = "Pass check_numerics=True to learn the exact step and layer."
_CLEAN = "Drop those examples, or fill them in."
_BAD_INPUTS = " Some of the inputs are NaN or Inf."


@Rule(
    "NaN or infinite values",
    stage="layers",
    scope="run",
    severity="error",
    picture="layer",
    needs=("weight_nonfinite", "grad_nonfinite", "activation_nonfinite", "logs/loss"),
    shows="nonfinite",
    causes=("bad_batch", "inference_gap", *UNSTABLE),
    example="""
    x[100, 0] = torch.nan
    + x = x.nan_to_num()
    """,
)
def nonfinite(run: RunView) -> Answer:
    """The measurements tell whether it matters, and the trace at which step it began."""
    found = _in_the_measurements(run)
    is_exact = found and (not found.step or not np.isnan(run.values("first_nonfinite_step")).all())
    if not is_exact and (row := _first_bad_step(run, found)) is not None:
        found = _in_the_trace(run, row, found)
    found = found and (_in_the_inputs(run, found) or found)
    if found and _shows_in_the_trace(run, found):
        found = replace(found, picture="steps")
    if found and found.severity == "warning":
        return replace(found, causes=())  # The weights are sound, so training went on.
    is_seen = any((run.values(name) >= 0).any() for name in nonfinite.needs)
    unseen = NotChecked("No values were recorded.", "Check include= and exclude=.")
    gap = missing.every_step(run) or missing.time_to_develop(run)
    return found or (gap or CLEAR if is_seen else unseen)


def _shows_in_the_trace(run: RunView, found: Found) -> bool:
    trace = run.history.trace
    steps = trace.steps[trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")]
    return bool(found.step in steps or (len(steps) and not found.statistic))


def _in_the_inputs(run: RunView, found: Found) -> Found | None:
    """Some models take NaN for a missing value, so it counts only if the trouble came with it."""
    audits = (task.data.bad_inputs for _, task in run.progress.tasks)
    bad, trace = [each for each in audits if each.step or each.examples], run.history.trace
    flagged = trace.steps[(trace.rows["flags"] & Flag.BAD_INPUTS) > 0]
    bad = bad or [BadInputs(int(step)) for step in flagged[:1]]
    if not bad or (not found.step and found.statistic == "weight_nonfinite"):
        return None
    inputs, step = bad[-1], found.step
    if not len(trace):
        is_due = not step or run.step_after_measurement_before(step) <= inputs.step <= step
        step = inputs.step * is_due
    elif not step:  # The probe holds a batch that training had yet to reach.
        steps = trace.steps[trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")]
        step = int(steps[0]) if len(steps) else 0
    if step and step == inputs.step:
        evidence = f"The inputs hold NaN or Inf in {run.batch_of(step)}."
    elif inputs.examples and not inputs.step and _may_be_unseen_batch(run, found, step):
        evidence = f"The inputs hold NaN or Inf, and training met it in {run.batch_of(step)}."
    else:
        return None
    if inputs.examples:
        evidence += (
            f" It is in {inputs.examples:,} of the {inputs.among:,} examples, and the first has "
            f"the index {inputs.first_example:,}."
        )
    advice = f"{_CLEAN} If the raw data is sound, look for a log of 0, or a deviation of 0."
    began = _onset(run, step)
    return replace(
        found,
        evidence=evidence,
        advice=advice,
        step=step,
        began=began,
        row=None,
        statistic="",
        blames=blame.INPUTS,
    )


def _onset(run: RunView, step: int) -> int:
    """Where a ReLU turns NaN into 0, the loss stays finite and leaps. That leap is a symptom."""
    episodes = episodes_of(run.history.trace)
    return next((e.step for e in episodes if step - ONSET <= e.step < step < e.peak_step), step)


def _may_be_unseen_batch(run: RunView, found: Found, step: int) -> bool:
    """Whether the trouble came out of nowhere in the first epoch, which meets every example."""
    epochs = run.history.trace.rows["epoch"]
    is_first = (epochs[run.history.trace.steps == step] == epochs[:1]).any()
    return bool(is_first and found.began in (None, step, _onset(run, step)))


def _has_unplaced_inputs(run: RunView) -> bool:
    """Whether the first inputs hold NaN or Inf, and the log does not say in which batch."""
    task = run.progress.task
    return task.training.inputs.nonfinite > 0 and not task.data.bad_inputs.step


def _first_bad_step(run: RunView, measured: Found | None) -> int | None:
    """As a row of the trace. Bad steps before the last clean measurement did no harm."""
    trace = run.history.trace
    loss, norm = trace.rows["loss"], trace.rows["grad_global_norm"]
    bad_loss, bad_norm = trace.nonfinite("loss"), trace.nonfinite("grad_global_norm")
    # The square of a huge norm overflows a little before any gradient does.
    was_huge = np.r_[False, norm[:-1] > HUGE][: len(trace)] | (np.abs(loss) > HUGE)
    bad = bad_loss | (bad_norm & ~(np.isinf(norm) & was_huge))
    if measured is None:
        # A run that was killed has no measurement of its end.
        if len(trace) < LASTING_STEPS or not bad[-LASTING_STEPS:].all():
            return None
        return int(np.flatnonzero(np.r_[True, ~bad])[-1])
    clean = run.steps[run.steps < measured.step].max(initial=0)
    rows = np.flatnonzero(bad & (trace.steps > clean) & (trace.steps <= measured.step))
    # A loss scaler skips the update of a step whose forward pass overflowed.
    applied = rows[bad_norm[rows]]
    if len(applied) and trace.has("grad_global_norm")[: applied[0]].any():
        rows = rows[trace.has("grad_global_norm")[rows]]
    return int(rows[0]) if len(rows) else None


def _in_the_trace(run: RunView, row: int, measured: Found | None) -> Found:
    trace = run.history.trace
    step = int(trace.steps[row])
    where, in_loss = run.batch_of(step), bool(trace.nonfinite("loss")[row])
    found = replace(measured or Found("", "", statistic="logs/loss"), step=step, began=step)
    leap = next((e for e in episodes_of(trace) if e.step < step and e.back_step is None), None)
    norms = known(trace.rows["grad_global_norm"][max(row - AROUND, 0) : row])
    if leap:
        story, cure = f" {leaps.story(run, leap)}", leaps.cure(run, leap)
        found = replace(
            found, evidence=story, advice=cure, began=leap.step, blames=leaps.blames(leap)
        )
    elif growth := _growth(norms[np.isfinite(norms)]):
        advice = f"Lower {run.the_rate()} tenfold or more, and check the scale of the data."
        found = replace(
            found,
            evidence=growth,
            advice=advice,
            began=max(step - AROUND, 1),
            blames=blame.OPTIMIZER,
        )
    elif found.row is not None and found.statistic == "activation_nonfinite":
        found = replace(found, evidence=f" {found.evidence}")
    elif in_loss:
        found = _in_the_loss(run, found, where, follows_ordinary_steps=len(norms) > 0)
    else:
        found = _in_the_gradient(run, found, where, has_loss=trace.has("loss")[row])
    what = "loss" if in_loss else "gradient"
    opening = f"The {what} first held NaN or Inf at {run.step_with_batch(step)}."
    if gap := next((first for first, last in run.history.trace_gaps() if last == step - 1), None):
        evidence = (
            f"The {what} held NaN or Inf at step {step:,}. The trace lacks the steps from "
            f"{gap:,} until then, in which it may have begun."
        )
        advice = f"Resume from a checkpoint of before step {gap:,}, to see how it comes about."
        return replace(found, evidence=evidence, advice=advice, began=gap, blames=None)
    return replace(found, evidence=opening + found.evidence)


def _in_the_loss(run: RunView, found: Found, where: str, follows_ordinary_steps: bool) -> Found:
    found = replace(found, blames=None)
    unplaced = replace(found, row=None, statistic="")
    if _has_unplaced_inputs(run):
        return replace(unplaced, evidence=_BAD_INPUTS, advice=_CLEAN, blames=blame.INPUTS)
    for _, output in run.progress.outputs:
        if output.loss_is_nonfinite and not (output.outputs.nonfinite or output.targets.nonfinite):
            evidence = f" It arises inside {output.loss_name}, from outputs {span(output.outputs)}."
            advice = f"Look in {output.loss_name} for {_OPERATIONS}."
            blames = (blame.NAN | blame.LOSS).of(output.loss_name)
            return replace(unplaced, evidence=evidence, advice=advice, blames=blames)
    evidence = " The steps before it were ordinary." * follows_ordinary_steps
    advice = (
        f"Check {where} for NaN and Inf. Then look in the model and the loss for {_OPERATIONS}."
    )
    advice += f" {_WATCH}" * (found.row is None)
    # At the first step, a batch or the first weights are as likely a cause.
    blames = blame.UNSAFE if follows_ordinary_steps else blame.NOTHING
    return replace(found, evidence=evidence, advice=advice, blames=blames)


def _in_the_gradient(run: RunView, found: Found, where: str, has_loss: bool) -> Found:
    evidence = " The loss was still finite." if has_loss else ""
    if (suspect := _own_layer_after(run, found.step)) is not None:
        evidence += " The gradients before this layer went wrong, and none after it."
        advice = f"Look in it for {_STEEP}."
        return replace(
            found,
            evidence=evidence,
            advice=advice,
            row=suspect,
            statistic="",
            blames=blame.NAN | blame.LAYER,
        )
    if (deepest := _deepest_bad_layer(run, found.step)) is None:
        evidence += " Every layer's gradient went wrong."
        advice = f"Look in the loss and after the last layer for {_STEEP}."
        blames = blame.STEEP
        if run.history.framework == "torch" and run.weights:
            blames = blame.STEEP.of(run.name(run.weights[-1]))
            # A term that the program adds by hand is a likelier cause than the call beside it.
            blames |= blame.LOSS if run.progress.task.loop.losses_a_pass < 2 else blame.NOTHING
        return replace(found, evidence=evidence, advice=advice, blames=blames)
    evidence += " It was in this layer's gradient, and in no later layer's."
    # A ReLU can turn NaN into 0, so a finite loss does not clear the layer's input.
    advice = f"Look in this layer and its neighbours for {_OPERATIONS}."
    if run.name(deepest) == run.name(run.weights[0]):
        evidence += _BAD_INPUTS * _has_unplaced_inputs(run)
        advice = f"Check {where} for NaN and Inf. {advice}"
    return replace(
        found,
        evidence=evidence,
        advice=advice,
        row=deepest,
        statistic="grad_nonfinite",
        blames=blame.STEEP if run.history.framework == "torch" else blame.NAN,
    )


def _own_layer_after(run: RunView, step: int) -> int | None:
    """The user's own layer between the last bad gradient and the next sound one, if just one."""
    _, layers, norms = run.history.trace.layer_norms(step, step)
    is_bad = dict(zip(layers, ~np.isfinite(norms.ravel()), strict=True))
    deepest = max((row for row in run.weights if is_bad.get(run.name(row))), default=None)
    if deepest is None:
        return None
    stop = min(
        (row for row in run.weights if row > deepest and run.name(row) in is_bad),
        default=len(run.tensors),
    )
    holders = {name.rpartition("/")[0] for name in run.layers}
    own = [
        row
        for row in run.activations
        if deepest < row < stop and run.layer(row).is_own and run.name(row) not in holders
    ]
    return own[0] if len({run.name(row) for row in own}) == 1 else None


def _deepest_bad_layer(run: RunView, step: int) -> int | None:
    """A bad gradient reaches every layer before its source. If it is in all, it has no layer."""
    _, layers, norms = run.history.trace.layer_norms(step, step)
    bad = {
        layer for layer, norm in zip(layers, norms.ravel(), strict=True) if not np.isfinite(norm)
    }
    rows = [row for row in run.weights if run.name(row) in layers]
    hit = [row for row in rows if run.name(row) in bad]
    return run.row_of(run.name(hit[-1])) if hit and len(hit) < len(rows) else None


def _in_the_measurements(run: RunView) -> Found | None:
    """Weights, the loss, the model's output or the latest gradient are not finite.

    A hidden layer's NaN or Inf and a passing bad gradient that left no trace are no fault.
    """
    tensors = run.tensors
    counts, bad_values = (_without_masks(run, kind) for kind in ("weight", "activation"))
    trainable = np.array([tensor.trainable for tensor in tensors], bool)
    # A frozen variable may hold infinities by design, such as a running minimum.
    weights = counts > np.where(trainable, 0, np.nan_to_num(counts[:, 0]))[:, None]
    activations = bad_values > 0
    gradients = run.values("grad_nonfinite") > 0
    loss = run.history.logged_nonfinite("logs/loss")
    outputs = activations[np.array([tensor.is_output for tensor in tensors], bool)].any(axis=0)
    watched = run.values("first_nonfinite_step")

    fatal = weights.any(axis=0) | loss
    broken = fatal | ~np.isnan(watched).all(axis=0) | (outputs & outputs[-1])
    broken[-1] |= gradients[:, -1].any()
    if not broken.any():
        return None
    record = int(np.argmax(broken))
    while record and (gradients[:, record - 1].any() or outputs[record - 1]):
        record -= 1
    spoilt = weights[:, record] | gradients[:, record]
    source = _hidden_source(run, spoilt, activations[:, :record])
    if source is not None:
        record -= 1
    step = int(run.steps[record])
    severity: Severity = "error" if fatal[-1] or run.steps[-1] == 0 else "warning"

    def found(
        row: int | None,
        statistic: str,
        evidence: str,
        advice: str,
        blames: blame.Blame | None = None,
    ) -> Found:
        return Found(evidence, advice, step, row, statistic, severity=severity, blames=blames)

    bad_weights = np.flatnonzero(weights[:, record]).tolist()
    if bad_weights and step == 0:
        row = bad_weights[0]
        evidence = f"Its {tensors[row].name} holds NaN or Inf before any training."
        advice = "Check its initializer or checkpoint."
        return found(row, "weight_nonfinite", evidence, advice, blame.LOADING | blame.INITIALIZER)
    # The probe may hold the same bad example, and would have the first layer blamed for it.
    bad_batch = len(known(run.overall("first_nonfinite_step"))) > 0
    if activations[:, record].any() and not bad_weights and not bad_batch:
        row = _first_bad_output(bad_values[:, record]) if source is None else source
        evidence = "Its output holds NaN or Inf, while its weights are finite."
        advice = f"Look in it for {_OPERATIONS}."
        if row in run.activations[:1]:
            advice = f"Check the input data for NaN and Inf, then look in it for {_OPERATIONS}."
        if _arises_in_attention(run, row):
            advice = _HIDDEN_KEYS
        return found(row, "activation_nonfinite", evidence, advice, blame.NAN | blame.CALL)
    growth = _growth(run.overall("grad_global_norm")[:record])
    if not np.isnan(watched).all():
        row = int(np.nanargmin(np.fmin.reduce(watched, axis=1)))
        step = int(np.nanmin(watched[row]))
        if tensors[row].role == "run":
            evidence = "The batch of this step held NaN or Inf."
            return found(
                None, "logs/loss", evidence, "Find and clean those examples.", blame.INPUTS
            )
        evidence = f"The first gradient with NaN or Inf arose here.{growth}"
        advice = f"Look in and just after it for {_OPERATIONS}, or lower {run.the_rate()}."
        statistic = "weight_nonfinite" if weights[row].any() else "first_nonfinite_step"
        return found(row, statistic, evidence, advice, blame.OPTIMIZER if growth else blame.CALL)

    # A bad gradient reaches every layer before its source, so the deepest one is nearest to it.
    hit = bad_weights or np.flatnonzero(gradients[:, record]).tolist()
    layers = [run.name(row) for row in hit]
    learners = [tensor.layer for tensor in tensors if tensor.trainable]
    advice = f"Check the data for NaN, lower {run.the_rate()}, and look for {_OPERATIONS}."
    advice += f" {_WATCH}" * bool(step)
    if hit and (layers[-1] not in learners[-1:] or layers[0] == layers[-1]):
        statistic = "weight_nonfinite" if bad_weights else "grad_nonfinite"
        what = "weights hold" if bad_weights else "gradient holds"
        evidence = f"Its {what} NaN or Inf, and no later layer's.{growth}"
        return found(hit[-1], statistic, evidence, advice)
    evidence = "The loss is NaN or Inf."
    if hit:
        evidence = (
            f"NaN or Inf has spread through the {'weights' if bad_weights else 'gradients'} of "
            f"{len(set(layers))} layers, so its source no longer shows."
        )
    return found(None, "logs/loss", evidence + growth, advice)


def _arises_in_attention(run: RunView, row: int) -> bool:
    line = run.sources.get(Site.NAN)
    return line is not None and line == run.sources.get(Site.ATTENTION, run.name(row))


def _without_masks(run: RunView, kind: str) -> np.ndarray:
    """Counts NaN and Inf. What looks like a mask is one from the first time that all is well."""
    trace = run.history.trace
    bad_steps = trace.steps[trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")]
    bad_losses = [step for step, output in run.progress.outputs if output.loss_is_nonfinite]
    is_ill = np.isin(run.steps, [*bad_losses, *bad_steps - 1])
    is_ill |= run.history.logged_nonfinite("logs/loss")
    is_ill |= (run.values("grad_nonfinite") > 0).any(axis=0)
    looks_masked = run.values(f"{kind}_masked") > 0
    is_proven = np.logical_or.accumulate(looks_masked & ~is_ill, axis=1)
    return np.where(looks_masked & is_proven, 0, run.values(f"{kind}_nonfinite"))


def _hidden_source(run: RunView, spoilt: np.ndarray, bad_before: np.ndarray) -> int | None:
    """The output that fed NaN or Inf to the deepest spoilt kernel, in the measurement before.

    Some ReLUs, such as oneDNN's, turn NaN into 0. The loss then stays finite and the output looks
    harmless, but a kernel's gradient is a product with its input, so it cannot stay finite.
    """
    kernel = max((row for row in run.kernels if spoilt[row]), default=None)
    if kernel is None or not bad_before.any():
        return None
    source = None
    for row in reversed(run.activations):
        if row > kernel or run.is_inside(kernel, row):
            continue
        # An output that training has lived with for a whole interval is not the source.
        if not bad_before[row, -1] or bad_before[row, :-1].any():
            break
        source = row
    return source


def _first_bad_output(counts: np.ndarray) -> int:
    """The row of the first bad output, passing over masks, which the next layer makes finite."""
    measured = np.flatnonzero(~np.isnan(counts))
    flags = counts[measured] > 0
    lasting = [i for i in np.flatnonzero(flags) if flags[i : i + 2].all()]
    return int(measured[lasting[0] if lasting else np.argmax(flags)])


def _growth(norms: np.ndarray) -> str:
    """A sentence on how the gradient's norm had diverged. It is empty if the norm had not."""
    norms = known(norms)
    if len(norms) < 2 or not norms[-1] > GROWTH * norms.min():
        return ""
    low, high = number(norms.min()), number(norms[-1])
    return f" Before that the gradient's norm grew from {low} to {high}: training diverged."
