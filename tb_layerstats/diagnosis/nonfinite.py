"""NaN and infinity, traced back to where they first show."""

import numpy as np

from tb_layerstats.diagnosis import leaps
from tb_layerstats.diagnosis.episodes import episodes_of
from tb_layerstats.diagnosis.finding import Severity, Trouble
from tb_layerstats.diagnosis.model import Model, known, number
from tb_layerstats.diagnosis.objective import span
from tb_layerstats.diagnosis.progress import progress_of
from tb_layerstats.diagnosis.series import AROUND
from tb_layerstats.task.summary import OutputSummary

_OPERATIONS = "a log, square root, division or exp that can meet zero or a huge value"
_STEEP = "a square root, norm or power at 0, where the slope is infinite. Add about 1e-6 inside it"
_WATCH = "Pass check_numerics=True to learn the exact step and layer."
_BAD_INPUTS = " Some of the inputs are NaN or Inf."
_HUGE = 1e12
_LASTING_STEPS = 3


def nonfinite(model: Model) -> Trouble | None:
    """The measurements tell whether it matters, and the trace at which step it began."""
    measured = _in_the_measurements(model)
    if measured and (not measured.step or not np.isnan(model.values("first_nonfinite_step")).all()):
        return measured
    if (row := _first_bad_step(model, measured)) is None:
        return measured
    return _in_the_trace(model, row, measured)


def _first_bad_step(model: Model, measured: Trouble | None) -> int | None:
    """As a row of the trace. Bad steps before the last clean measurement did no harm."""
    trace = model.history.trace
    loss, norm = trace.rows["loss"], trace.rows["grad_global_norm"]
    bad_loss, bad_norm = trace.nonfinite("loss"), trace.nonfinite("grad_global_norm")
    # The square of a huge norm overflows a little before any gradient does.
    was_huge = np.r_[False, norm[:-1] > _HUGE][: len(trace)] | (np.abs(loss) > _HUGE)
    bad = bad_loss | (bad_norm & ~(np.isinf(norm) & was_huge))
    if measured is None:
        # A run that was killed has no measurement of its end.
        if len(trace) < _LASTING_STEPS or not bad[-_LASTING_STEPS:].all():
            return None
        return int(np.flatnonzero(np.r_[True, ~bad])[-1])
    clean = model.steps[model.steps < measured.step].max(initial=0)
    rows = np.flatnonzero(bad & (trace.steps > clean) & (trace.steps <= measured.step))
    # A loss scaler skips the update of a step whose forward pass overflowed.
    applied = rows[bad_norm[rows]]
    if len(applied) and trace.has("grad_global_norm")[: applied[0]].any():
        rows = rows[trace.has("grad_global_norm")[rows]]
    return int(rows[0]) if len(rows) else None


def _in_the_trace(model: Model, row: int, measured: Trouble | None) -> Trouble:
    trace, progress = model.history.trace, progress_of(model)
    step, epoch, batch = (int(trace.rows[name][row]) for name in ("step", "epoch", "batch"))
    where = leaps.place(epoch + 1, batch)
    in_loss = bool(trace.nonfinite("loss")[row])
    evidence = f"The {'loss' if in_loss else 'gradient'} first held NaN or Inf at step {step:,}"
    evidence += f" ({where})."
    found = measured or Trouble(None, "logs/loss", step, "", "", "error")
    blamed, statistic, advice = found.row, found.statistic, found.advice
    leap = next((e for e in episodes_of(trace) if e.step < step and e.back_step is None), None)
    norms = known(trace.rows["grad_global_norm"][max(row - AROUND, 0) : row])
    growth = _growth(norms[np.isfinite(norms)])
    if leap:
        evidence += f" {leaps.story(leap)}"
        advice = leaps.cure(model, leap)
    elif growth:
        evidence += growth
        advice = "Lower the learning rate tenfold or more, and check the scale of the data."
    elif blamed is not None and statistic == "activation_nonfinite":
        evidence += f" {found.evidence}"
    elif in_loss and progress.task.training.inputs.nonfinite:
        evidence += _BAD_INPUTS
        return Trouble(
            None, "", step, evidence, "Drop those examples, or fill them in.", found.severity
        )
    elif in_loss and (own := next((f for _, f in progress.fits() if _fails_itself(f)), None)):
        evidence += f" It arises inside {own.loss_name}, from outputs {span(own.outputs)}."
        advice = f"Look in {own.loss_name} for {_OPERATIONS}."
        return Trouble(None, "", step, evidence, advice, found.severity)
    elif in_loss:
        evidence += " The steps before it were ordinary." * bool(len(norms))
        advice = (
            f"Check {where} for NaN and Inf. Then look in the model and the loss for {_OPERATIONS}."
        )
    else:
        evidence += " The loss was still finite." * bool(trace.has("loss")[row])
        advice = f"Look in the model and the loss for {_OPERATIONS}."
        if (deepest := _deepest_bad_layer(model, step)) is not None:
            blamed, statistic = deepest, "grad_nonfinite"
            evidence += " It was in this layer's gradient, and in no later layer's."
            # A ReLU can turn NaN into 0, so a finite loss does not clear the layer's input.
            advice = f"Look in this layer and its neighbours for {_OPERATIONS}."
            if model.name(deepest) == model.name(model.weights[0]):
                evidence += _BAD_INPUTS * bool(progress.task.training.inputs.nonfinite)
                advice = f"Check {where} for NaN and Inf. {advice}"
        if (suspect := _own_layer_after(model, step)) is not None:
            blamed, statistic = suspect, ""
            evidence = evidence.partition(" It was in this")[0]
            evidence += " The gradients before this layer went wrong, and none after it."
            advice = f"Look in it for {_STEEP}."
        elif deepest is None:
            evidence += " Every layer's gradient went wrong."
            advice = f"Look in the loss and after the last layer for {_STEEP}."
    if blamed is None and in_loss and not (leap or growth):
        advice += f" {_WATCH}"
    return found._replace(
        row=blamed, statistic=statistic, step=step, evidence=evidence, advice=advice
    )


def _fails_itself(fit: OutputSummary) -> bool:
    return fit.loss_is_nonfinite and not (fit.outputs.nonfinite or fit.targets.nonfinite)


def _own_layer_after(model: Model, step: int) -> int | None:
    """The user's own layer between the last bad gradient and the next sound one, if just one."""
    _, layers, norms = model.history.trace.layer_norms(step, step)
    is_bad = dict(zip(layers, ~np.isfinite(norms.ravel()), strict=True))
    last = max((row for row in model.weights if is_bad.get(model.name(row))), default=None)
    if last is None:
        return None
    stop = min(
        (row for row in model.weights if row > last and model.name(row) in is_bad),
        default=len(model.tensors),
    )
    holders = {name.rpartition("/")[0] for name in model.layers}
    own = [
        row
        for row in model.activations
        if last < row < stop and model.layer(row).is_own and model.name(row) not in holders
    ]
    return own[0] if len({model.name(row) for row in own}) == 1 else None


def _deepest_bad_layer(model: Model, step: int) -> int | None:
    """A bad gradient reaches every layer before its source. If it is in all, it has no layer."""
    _, layers, norms = model.history.trace.layer_norms(step, step)
    bad = {
        layer for layer, norm in zip(layers, norms.ravel(), strict=True) if not np.isfinite(norm)
    }
    rows = [row for row in model.weights if model.name(row) in layers]
    hit = [row for row in rows if model.name(row) in bad]
    return model.row_of(model.name(hit[-1])) if hit and len(hit) < len(rows) else None


def _in_the_measurements(model: Model) -> Trouble | None:
    """Weights, the loss, the model's output or the latest gradient are not finite.

    A hidden layer's −inf (a mask) and a passing bad gradient that left no trace are no fault.
    """
    tensors = model.tensors
    counts = model.values("weight_nonfinite")
    trainable = np.array([tensor.trainable for tensor in tensors], bool)
    # A frozen variable may hold infinities by design, such as a running minimum.
    weights = counts > np.where(trainable, 0, np.nan_to_num(counts[:, 0]))[:, None]
    activations = model.values("activation_nonfinite") > 0
    gradients = model.values("grad_nonfinite") > 0
    loss = model.history.logged_nonfinite("logs/loss")
    outputs = activations[np.array([tensor.is_output for tensor in tensors], bool)].any(axis=0)
    watched = model.values("first_nonfinite_step")

    fatal = weights.any(axis=0) | loss
    broken = fatal | ~np.isnan(watched).all(axis=0) | (outputs & outputs[-1])
    broken[-1] |= gradients[:, -1].any()
    if not broken.any():
        return None
    record = int(np.argmax(broken))
    while record and (gradients[:, record - 1].any() or outputs[record - 1]):
        record -= 1
    spoilt = weights[:, record] | gradients[:, record]
    source = _hidden_source(model, spoilt, activations[:, :record])
    if source is not None:
        record -= 1
    step = int(model.steps[record])
    severity: Severity = "error" if fatal[-1] or model.steps[-1] == 0 else "warning"

    def found(row: int | None, statistic: str, evidence: str, advice: str) -> Trouble:
        return Trouble(row, statistic, step, evidence, advice, severity)

    bad_weights = np.flatnonzero(weights[:, record]).tolist()
    if bad_weights and step == 0:
        row = bad_weights[0]
        evidence = f"Its {tensors[row].name} holds NaN or Inf before any training."
        return found(row, "weight_nonfinite", evidence, "Check its initializer or checkpoint.")
    # The probe may hold the same bad example, and would have the first layer blamed for it.
    bad_batch = len(known(model.overall("first_nonfinite_step"))) > 0
    if activations[:, record].any() and not bad_weights and not bad_batch:
        bad_values = model.values("activation_nonfinite")[:, record]
        row = _first_bad_output(bad_values) if source is None else source
        evidence = "Its output holds NaN or Inf, while its weights are finite."
        advice = f"Look in it for {_OPERATIONS}."
        if row in model.activations[:1]:
            advice = f"Check the input data for NaN and Inf, then look in it for {_OPERATIONS}."
        return found(row, "activation_nonfinite", evidence, advice)
    growth = _growth(model.overall("grad_global_norm")[:record])
    if not np.isnan(watched).all():
        row = int(np.nanargmin(np.fmin.reduce(watched, axis=1)))
        step = int(np.nanmin(watched[row]))
        if tensors[row].role == "run":
            evidence = "The batch of this step held NaN or Inf."
            return found(None, "logs/loss", evidence, "Find and clean those examples.")
        evidence = f"The first gradient with NaN or Inf arose here.{growth}"
        advice = f"Look in and just after it for {_OPERATIONS}, or lower the learning rate."
        statistic = "weight_nonfinite" if weights[row].any() else "first_nonfinite_step"
        return found(row, statistic, evidence, advice)

    # A bad gradient reaches every layer before its source, so the deepest one is nearest to it.
    hit = bad_weights or np.flatnonzero(gradients[:, record]).tolist()
    layers = [model.name(row) for row in hit]
    learners = [tensor.layer for tensor in tensors if tensor.trainable]
    advice = f"Check the data for NaN, lower the learning rate, and look for {_OPERATIONS}."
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


def _hidden_source(model: Model, spoilt: np.ndarray, bad_before: np.ndarray) -> int | None:
    """The output that fed NaN or Inf to the deepest spoilt kernel, in the measurement before.

    Some ReLUs, such as oneDNN's, turn NaN into 0. The loss then stays finite and the output looks
    like a mask, but a kernel's gradient is a product with its input, so it cannot stay finite.
    """
    kernel = max((row for row in model.kernels if spoilt[row]), default=None)
    if kernel is None or not bad_before.any():
        return None
    source = None
    for row in reversed(model.activations):
        # A layer is listed before those inside it, though its output comes after theirs.
        if row > kernel or model.name(kernel).startswith(f"{model.name(row)}/"):
            continue
        # An output that training has lived with for a whole interval is a mask after all.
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
    if len(norms) < 2 or not norms[-1] > 100 * norms.min():
        return ""
    low, high = number(norms.min()), number(norms[-1])
    return f" Before that the gradient's norm grew from {low} to {high}: training diverged."
