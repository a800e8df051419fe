"""The first trainable layer's inputs are large, and the first loss is huge, units are stuck, or
training blows up or hardly learns. Or they hardly vary, and it hardly learns. Or a random change
of brightness is far larger than they are.

It is silent on token ids, and on raw pixels into a rescaling, batch normalization or a frozen base.
"""

import math

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, UNSTABLE, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing, recipe
from tb_layerstats.diagnosis.evidence.numbers import first, number, span
from tb_layerstats.diagnosis.evidence.progress import same_answer
from tb_layerstats.diagnosis.evidence.run import RECTIFIERS, RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.diagnosis.rules.dead_units import DEAD, dead_units
from tb_layerstats.diagnosis.rules.exploding_gradient import exploding_gradient
from tb_layerstats.diagnosis.rules.saturated_units import saturated_units
from tb_layerstats.task.summary import OutputSummary, Stream, Values

LARGE = 20  # Initializers expect inputs whose root mean square is about 1.
SMALL = 2e-3  # Pixels that are divided by 255 twice vary by less.
HUGE_LOSS = 5  # A fresh model on sound inputs starts under so many times the baseline.
HARDLY_LEARNT = 0.8  # This is the loss as a share of the baseline.
CALM = 0.2  # A first layer with a smaller share of saturated values gets no large inputs.
DROWNED = 10  # An augmentation adds less than so many times the size of the image itself.
SIZE_MARGIN = 8  # The inputs may be so many times what the first layer's output suggests.


@Rule(
    "Inputs out of scale",
    stage="data",
    scope="task",
    severity="warning",
    picture="inputs",
    causes=("nonfinite", "bad_batch", "inference_gap", *UNSTABLE),
    blames=blame.INPUTS,
    example="""
    x = 1000 * x
    + x = (x - x.mean(0)) / x.std(0)
    """,
)
def input_scale(run: RunView) -> Answer:
    if drowned := _drowned(run):
        return drowned
    progress = run.progress
    streams = [task.training for _, task in progress.tasks if task.training.inputs.size >= 0]
    if not streams:
        cure = run.words(
            keras="Only LayerStats, in fit(), and inspect see them. Check their scale by hand.",
            torch="Watch one model, and call it outside any compiled graph.",
        )
        return missing.task(run) or NotChecked("No numeric inputs were recorded.", cure)
    # What the first batches and the first loss prove, no later record can change.
    is_certain = _size(run, streams[0]) > LARGE and _first_loss_is_surely_huge(run)
    inputs, size = streams[-1].inputs, _size(run, streams[-1])
    is_stuck = progress.is_long_enough and progress.share > HARDLY_LEARNT
    if size > LARGE or is_certain:
        harm = _harm_of_large_inputs(run)
        is_suspect = not run.has_batch_norm
    else:
        is_flat = 0 < inputs.std < SMALL * max(size, 1) and size <= 2 * inputs.size
        harm, is_suspect = "", size < 2 * SMALL or is_flat
    harm = harm or "The model has hardly learnt." * (is_suspect and is_stuck)
    # NaN that is there from the first step has a place, which is worth more to know.
    starts_with_nan = inputs.nonfinite or not np.isfinite(progress.losses[:1]).all()
    if not is_certain and (not harm or starts_with_nan):
        return (missing.time_to_learn(run) if is_suspect and not is_stuck else None) or CLEAR
    evidence = (
        f"Its inputs have a size of {number(size)}, where about 1 is usual. The data runs "
        f"{span(inputs)}. {harm}"
    )
    is_lost = is_stuck or progress.has_blown_up
    return Found(
        evidence.rstrip(),
        _advice(run, inputs, size),
        row=run.kernels[0],
        is_certain=is_certain,
        severity="error" if is_lost else None,
    )


def _drowned(run: RunView) -> Found | None:
    """At inference the layer passes its inputs on, so its output shows their size."""
    brightness = run.progress.task.loop.brightness
    if (row := run.output_of(brightness.layer)) is None:
        return None
    if not 0 < DROWNED * (size := float(run.first_sizes(row))) < brightness.shift:
        return None
    evidence = (
        f"In training it adds up to {number(brightness.shift)} to images that have a size of "
        f"{number(size)}, which drowns them."
    )
    advice = "Give it the images' true value_range, such as (0, 1), or put it before the rescaling."
    return Found(evidence, advice, row=row, blames=blame.LAYER)


def _advice(run: RunView, inputs: Values, size: float) -> str:
    if 200 < inputs.high <= 255 and inputs.low >= 0:
        how = run.words(keras="start the model with Rescaling(1 / 255)", torch="divide them by 255")
        return f"If they are pixels, {how}."
    if size < 2 * SMALL and inputs.low >= 0 and inputs.high <= 1.01 / 255:
        return "Check whether pixels are divided by 255 twice."
    if size < 2 * SMALL and recipe.scales_inputs(run):
        return "The model scales its inputs down itself. Give it raw ones, such as pixels to 255."
    how = run.words(keras="a Normalization layer", torch="(x - x.mean(0)) / x.std(0)")
    return f"Standardize each feature, as with {how}."


def _size(run: RunView, stream: Stream) -> float:
    """The size of what reaches the first kernel, since the model may scale its inputs itself."""
    kernels = [row for row, tensor in enumerate(run.tensors) if tensor.is_kernel]
    if not run.kernels or kernels[0] != run.kernels[0]:
        # A frozen base may well want raw pixels, and then makes next to nothing of scaled ones.
        features = [each for each in run.activations if run.kernels and each < run.kernels[0]]
        size = float(run.first_sizes(features[-1])) if features else math.nan
        return size if size < 2 * SMALL else math.nan
    row = kernels[0]
    may_index = kernels if stream.has_integer_inputs else [row]
    if any(run.tensors[each].purpose == "embedding" for each in may_index):
        return math.nan
    if before := [each for each in run.activations if each < row and not run.is_inside(row, each)]:
        return float(run.first_sizes(before[-1]))
    own = run.output_of(run.name(row))
    if own is None or run.layer(own).activation in ("tanh", "sigmoid", "softmax"):
        is_calm = own is not None and first(run.values("saturated_fraction", own)) < CALM
        is_gated = run.layer(row).family == "gated_cell"
        return min(stream.inputs.size, 1.0) if is_calm and not is_gated else stream.inputs.size
    if run.layer(own).activation in RECTIFIERS and first(run.values("dead_fraction", own)) >= DEAD:
        return stream.inputs.size  # Dead units say nothing of what they were given.
    gain = first(run.values("weight_norm", row)) / math.sqrt(run.tensors[row].units)
    return float(np.fmin(stream.inputs.size, SIZE_MARGIN * run.first_sizes(own) / gain))


def _first_outputs(run: RunView) -> list[OutputSummary]:
    """A fresh model's outputs at step 0. Under batch normalization the probe distorts them."""
    is_telling = run.from_scratch and not run.has_batch_norm
    return [output for step, output in run.progress.outputs if step == 0 and is_telling]


def _excess(output: OutputSummary, baseline: float) -> float:
    """The loss as a multiple of the baseline. Large targets excuse a large loss."""
    usual = output.targets.size**2 if output.expects == "values" else 0
    return output.loss / max(baseline, usual) if baseline > 0 else math.nan


def _first_loss_is_surely_huge(run: RunView) -> bool:
    """The first examples may hold few of the classes, so guessing among all is a baseline too."""
    for output in _first_outputs(run):
        guessing = (
            0 if output.expects == "values" else math.log(max((2, *output.output_shape[-1:])))
        )
        if HUGE_LOSS < _excess(output, max(output.constant_loss, guessing)) < math.inf:
            return True
    return False


def _harm_of_large_inputs(run: RunView) -> str:
    """Inputs that are normalized further on, or that suit large targets, do no harm."""
    if run.progress.has_blown_up:
        return "Training blew up."
    for rule in (saturated_units, dead_units):
        if isinstance(stuck := rule.check(run), Found):
            return f"Units of {run.label(stuck.row or 0)} are stuck as a result."
    for output in _first_outputs(run):
        excess = _excess(output, np.fmax(output.constant_loss, run.progress.baseline))
        if excess > HUGE_LOSS:
            return f"The first loss is {number(excess)} times that of {same_answer(output)}."
    has_first_loss = any(step == 0 for step, _ in run.progress.outputs)
    if not has_first_loss and isinstance(exploding_gradient.check(run), Found):
        return "The first gradients are larger than the weights."
    return ""
