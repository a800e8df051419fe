"""Data whose scale, order or preparation harms training."""

import math

import numpy as np

from tb_layerstats.diagnosis import explosion, units
from tb_layerstats.diagnosis.finding import Trouble
from tb_layerstats.diagnosis.model import Model, first, known, last, number
from tb_layerstats.diagnosis.objective import span
from tb_layerstats.diagnosis.progress import BETTER, Progress, progress_of
from tb_layerstats.diagnosis.terms import SPLIT
from tb_layerstats.task.summary import Stream

LARGE, SMALL = 20, 2e-3
LARGE_TARGETS = 50


def input_scale(model: Model) -> Trouble | None:
    progress = progress_of(model)
    inputs, size = progress.task.training.inputs, _size_at_first_kernel(model, progress)
    is_stuck = progress.is_long_enough and progress.share > 0.8
    if size > LARGE:
        harm = _harm_of_large_inputs(model, progress)
        harm = harm or "The model has hardly learnt." * (is_stuck and not model.has_batch_norm)
    else:
        is_flat = 0 < inputs.std < SMALL * max(size, 1) and size <= 2 * inputs.size
        harm = "The model has hardly learnt." * ((size < 2 * SMALL or is_flat) and is_stuck)
    # NaN that is there from the first step has a place, which `nonfinite` names.
    if not harm or inputs.nonfinite or not np.isfinite(progress.losses[:1]).all():
        return None
    evidence = (
        f"Its inputs have a size of {number(size)}, where about 1 is usual. The data runs "
        f"{span(inputs)}. {harm}"
    )
    if 200 < inputs.high <= 255 and inputs.low >= 0:
        advice = f"If they are pixels, {model.term('start the model with Rescaling(1 / 255)')}."
    elif size < 2 * SMALL and inputs.low >= 0 and inputs.high <= 1.01 / 255:
        advice = "Check whether pixels are divided by 255 twice."
    else:
        advice = f"Standardize each feature, as with {model.term('a Normalization layer')}."
    is_lost = is_stuck or progress.has_blown_up
    return Trouble(model.kernels[0], "", 0, evidence, advice, "error" if is_lost else "warning")


def _size_at_first_kernel(model: Model, progress: Progress) -> float:
    """The model may scale its inputs itself, so the first layer's output has to agree."""
    stream, tensors = progress.task.training, model.tensors
    kernels = [row for row, tensor in enumerate(tensors) if tensor.is_kernel]
    if not kernels or not model.kernels or kernels[0] != model.kernels[0]:
        return math.nan  # A frozen base may well want raw pixels.
    if stream.has_integer_inputs and any(tensors[row].purpose == "embedding" for row in kernels):
        return math.nan
    row, size = (
        kernels[0],
        np.hypot(*(model.values(f"activation_{s}")[:, 0] for s in ("mean", "std"))),
    )
    if tensors[row].purpose == "embedding":
        return math.nan
    if before := [
        each for each in model.activations if each < row and not _holds(model, each, row)
    ]:
        return float(size[before[-1]])
    own = model.output_of(model.name(row))
    if own is None or model.layer(own).activation in ("tanh", "sigmoid", "softmax"):
        # Large inputs would saturate it.
        is_calm = own is not None and first(model.values("saturated_fraction", own)) < 0.2
        is_gated = model.layer(row).family == "gated_cell"
        return min(stream.inputs.size, 1.0) if is_calm and not is_gated else stream.inputs.size
    gain = first(model.values("weight_norm", row)) / math.sqrt(tensors[row].units)
    return float(np.fmin(stream.inputs.size, 8 * size[own] / gain))


def _holds(model: Model, outer: int, inner: int) -> bool:
    return model.name(inner).startswith(f"{model.name(outer)}/")


def _harm_of_large_inputs(model: Model, progress: Progress) -> str:
    if progress.has_blown_up:
        return "Training blew up."
    if stuck := units.saturated_units(model) or units.dead_units(model):
        return f"Units of {model.name(stuck.row or 0)} are stuck as a result."
    # Large inputs that are normalised further on, or that suit large targets, do no harm.
    fits = [fit for step, fit in progress.fits() if step == 0]
    for fit in fits if model.from_scratch and not model.has_batch_norm else ():
        usual = fit.targets.size**2 if fit.expects == "values" else 0
        constant = np.fmax(fit.constant_loss, progress.constant_loss)
        excess = fit.loss / np.fmax(constant, usual)
        if constant > 0 and excess > 5:
            return f"The first loss is {number(excess)} times that of a constant answer."
    if not fits and explosion.exploding_gradient(model):
        return "The first gradients are larger than the weights."
    return ""


def target_scale(model: Model) -> Trouble | None:
    progress = progress_of(model)
    for fit in progress.latest_fits():
        size, is_late = fit.targets.size, progress.is_long_enough
        share = fit.loss / fit.constant_loss if fit.constant_loss > 0 else math.nan
        share = float(np.fmin(share, progress.share))
        if fit.expects != "values" or fit.broadcasts:
            continue
        # Targets that the model makes itself, as in Q-learning, grow along with the loss.
        at_first = next(each.targets.size for _, each in progress.fits() if each.layer == fit.layer)
        if min(size, at_first) > LARGE_TARGETS and progress.has_blown_up:
            harm = "Training blew up."
        elif is_late and (
            share
            > (0.5 if size > 20 * LARGE_TARGETS else BETTER if size > LARGE_TARGETS else math.inf)
            or (0 < fit.targets.std < SMALL and share > BETTER)
        ):
            harm = (
                f"After {progress.steps:,} steps the outputs run {span(fit.outputs)}, and the loss "
                f"is {number(share)} times that of a constant answer."
            )
        elif model.untrained and size > 100 * LARGE_TARGETS and fit.outputs.size < size / 1000:
            harm = f"The outputs run {span(fit.outputs)}, and will take long to get there."
        else:
            continue
        evidence = f"The targets run {span(fit.targets)}, where a size of about 1 is usual. {harm}"
        advice = (
            f"Train on (y - {fit.targets.mean:.3g}) / {fit.targets.std:.3g}, and undo that on the "
            "predictions."
        )
        return Trouble(None, "logs/loss", 0, evidence, advice, "error")
    return None


def data_order(model: Model) -> Trouble | None:
    progress = progress_of(model)
    stream, fits = progress.task.training, progress.latest_fits()
    if len(fits) != 1 or not fits[0].expects or progress.task.loop.losses_a_pass > 1:
        return None
    # Shuffled batches of a very rare class are all alike too, and repeat only by chance.
    if stream.repeats > 0.6 and stream.examples * (1 - max(stream.classes.values())) >= 20:
        evidence = (
            f"In the first {stream.examples:,} examples, most have the same label as those of the "
            "batch before."
        )
    elif stream.is_sorted and progress.is_long_enough and not progress.share < 0.1:
        evidence = f"The first {stream.examples:,} targets come in order of size."
    elif len(stream.classes) == 1 and not stream.is_whole and _leaps_later(progress):
        evidence = (
            f"The first {stream.examples:,} examples all have the label {min(stream.classes)}, "
            "and the loss leaps when others come."
        )
    else:
        return None
    evidence += " The model learns whatever came last."
    advice = f"Shuffle all of the data, as with {model.term('shuffle=True, or a full buffer')}."
    return Trouble(None, "logs/loss", 0, evidence, advice)


def _leaps_later(progress: Progress) -> bool:
    """Three steps in a row are worse than the very first, after it had fallen to a tenth."""
    losses = progress.losses
    fallen = np.flatnonzero(losses < progress.first_loss / 10)
    later = losses[fallen[0] :] > progress.first_loss if len(fallen) else np.zeros(0)
    return len(later) > 2 and bool(np.convolve(later, np.ones(3)).max() == 3)


def validation_shift(model: Model) -> Trouble | None:
    progress = progress_of(model)
    loss, held_out = (known(model.overall(f"logs/{name}")) for name in ("loss", "val_loss"))
    does_worse = len(held_out) and len(loss) and not held_out.min() < 2 * abs(last(loss))
    for step, task in progress.tasks:
        ours, theirs = task.training, task.validation
        if ours.examples < 32 or theirs.examples < 32:
            continue
        if found := _other_classes(ours, theirs):
            advice = model.term(SPLIT)
            return Trouble(None, "logs/val_loss", step, found, f"{advice}.", "error")
        for what in ("inputs", "targets"):
            one, other = getattr(ours, what), getattr(theirs, what)
            if (what == "inputs" and ours.has_integer_inputs and theirs.has_integer_inputs) or (
                what == "targets" and (ours.classes or theirs.classes or ours.is_sorted)
            ):
                continue
            if not (one.std > 0 and other.std > 0):
                continue
            ratio = max(one.size / other.size, other.size / one.size)
            shift = abs(one.mean - other.mean) / one.std
            spread = max(one.std / other.std, other.std / one.std)
            # A series in time drifts, but it does not change its units.
            is_mild = what == "inputs" and (spread > 2.5 or (shift > 0.5 and spread > 1.5))
            if (ratio > 10 and spread > 10 and what == "inputs") or (
                does_worse and (is_mild or ratio > 10)
            ):
                evidence = (
                    f"Validation's {what} have a mean of {number(other.mean)} and a deviation of "
                    f"{number(other.std)}; training's {number(one.mean)} and {number(one.std)}."
                )
                advice = f"Prepare validation's {what} exactly as training's, with the same scaler."
                return Trouble(None, "logs/val_loss", step, evidence, advice, "error")
    return None


def _other_classes(ours: Stream, theirs: Stream) -> str:
    if not (ours.classes and theirs.classes) or (ours.repeats > 0.6 and not ours.is_whole):
        return ""
    if len(ours.classes) == 1 and not ours.is_whole:
        return ""
    unseen = {label: share for label, share in theirs.classes.items() if label not in ours.classes}
    if sum(unseen.values()) > 0.2 and theirs.is_whole:
        return (
            f"{sum(unseen.values()):.0%} of validation's examples have labels that training was "
            f"not seen to have: {', '.join([*unseen][:8])}."
        )
    label, share = max(theirs.classes.items(), key=lambda pair: pair[1])
    if theirs.is_whole and share == 1 and ours.classes.get(label, 0) < 0.7:
        return (
            f"All of validation's examples have the label {label}, but only "
            f"{ours.classes.get(label, 0):.0%} of training's."
        )
    return ""
