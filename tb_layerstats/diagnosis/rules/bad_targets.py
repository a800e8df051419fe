"""The targets let a binary or a Dice loss go negative, are no probabilities, exceed the
output's units, make the loss NaN, never vary, or are all or nearly all ignored.

It is silent on soft labels, some labels that the loss ignores, a rare class, and in PyTorch
a residual that is compared with zeros.
"""

import math
from dataclasses import replace

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import span
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.losses import CATEGORICAL
from tb_layerstats.task.summary import OutputSummary
from tb_layerstats.task.targets.summary import FIRST_BATCHES

SLACK = 1e-3  # Rounding may take a probability so far past 1.
FEWEST_EXAMPLES = 64  # Fewer may all have one target by chance.
FEWEST_STEPS = 100  # After so many steps, other targets would have shown in the loss.
NEARLY_ALL = 0.9  # Masking at random leaves fewer sequences than this without any label.
EXACT_LABELS = 100  # A larger label may have been rounded to two digits.
SOLVED = 1e-2  # A loss that stays under this share of its first value has met no other target.


@Rule(
    "Bad targets",
    stage="data",
    scope="task",
    severity="error",
    picture="targets",
    causes=("nonfinite", "bad_batch", *MISLED),
    blames=blame.TARGETS,
    example="""
    model[-1], criterion = nn.Linear(32, 1), nn.BCEWithLogitsLoss()
    - y = x[:, :1].sign()
    + y = (x[:, :1] > 0).float()
    """,
)
def bad_targets(run: RunView) -> Answer:
    if found := _ignored(run) or _hidden_class(run):
        return found
    for step, output in run.progress.outputs:
        if not output.is_weighted and (found := _unusable(run, output)):
            return replace(
                found,
                step=step,
                began=run.progress.loss_began,
                is_certain=True,
                blames=blame.TARGETS.of(output.loss_name),
            )
    # A baseline from labels says that they vary, lie in range and suit a cross-entropy.
    are_labels_seen = run.progress.task.targets.baseline.loss > 0
    if answer := _never_vary(run) or (None if are_labels_seen else missing.loss(run)):
        return answer
    if any(output.is_weighted for output in run.progress.latest_outputs):
        reason = "Some targets may be masked, or weighted by rewards."
        return NotChecked(reason, "Check them by hand.")
    if run.is_stopped and run.progress.task.training.targets.std == 0:
        reason = "All targets so far are the same, but later ones may differ."
        return NotChecked(reason, "Check them by hand.")
    return (missing.steps(run, FIRST_BATCHES) if run.is_stopped else None) or CLEAR


def _ignored(run: RunView) -> Found | None:
    seen, losses = run.progress.task.targets, run.progress.losses
    nan_step, is_enough = _first_step_without_labels(run), seen.rows >= FEWEST_EXAMPLES
    is_zero = len(losses) > 0 and not losses[0]
    marks = run.words(
        keras="ignore_class, the sample weights and the mask",
        torch="where labels are set to ignore_index or −100",
    )
    advice = (
        f"Check {marks}. A cut at the greatest length, or a prompt's end that is not found, can "
        "leave an example without a label. Drop those that have none."
    )
    if seen.empty_rows == seen.rows > 0 and (nan_step or is_zero or is_enough):
        which = f"of the first {seen.rows:,} examples"
    elif seen.has_positions and is_enough and seen.empty_rows >= NEARLY_ALL * seen.rows:
        which = f"in {seen.empty_rows:,} of the first {seen.rows:,} examples"
    elif nan_step:
        evidence = f"The loss ignores every label in {run.batch_of(nan_step)}, so it is NaN."
        return Found(
            evidence, advice, nan_step, began=nan_step, causes=("nonfinite",), picture="steps"
        )
    else:
        return None
    evidence = f"The loss ignores every label {which}, so they teach the model nothing."
    evidence += " The mean of no labels is NaN." * bool(nan_step)
    return Found(evidence, advice, is_certain=seen.is_complete, picture="positions")


def _hidden_class(run: RunView) -> Found | None:
    seen = run.progress.task.targets
    if seen.hidden_class < FEWEST_EXAMPLES or not seen.is_complete:
        return None
    evidence = (
        "Every label that counts for one output is the same, as the loss has ignored "
        f"{seen.hidden_class:,} of another class. So the model always predicts that one."
    )
    setting = run.words(keras="ignore_class", torch="ignore_index")
    advice = f"Set {setting} to a value that is no class. Give each output a loss of its own."
    return Found(evidence, advice, is_certain=True, blames=blame.LOSS_SETTINGS, picture="positions")


def _first_step_without_labels(run: RunView) -> int:
    """Past the first batches, it shows as a cross-entropy of NaN whose gradient is exactly 0."""
    trace, outputs = run.history.trace, run.progress.latest_outputs
    is_empty = trace.steps == run.progress.task.targets.empty_step
    if outputs and all(output.expects in CATEGORICAL for output in outputs):
        is_empty |= trace.has("grad_global_norm") & (trace.rows["grad_global_norm"] == 0)
    is_first_nan = trace.nonfinite("loss") & (trace.nonfinite("loss").cumsum() == 1)
    return int(trace.steps[is_first_nan & is_empty].max(initial=0))


def _unusable(run: RunView, output: OutputSummary) -> Found | None:
    targets, loss = output.targets, output.loss_name
    if targets.nonfinite and output.loss_is_nonfinite:
        trace = run.history.trace
        steps = trace.steps[trace.nonfinite("loss")]
        since = f", and the loss has been so since step {steps[0]:,}" if len(steps) else ""
        return Found(
            f"Some targets are NaN or Inf{since}.", "Drop those examples, or fill them in."
        )
    if output.goes_negative:
        harm = "without end, and learn nothing" if output.expects else "under its perfect score"
        evidence = (
            f"The targets run {span(targets)}, and {loss} takes 0 to 1. With these it can fall "
            f"{harm}."
        )
        # Values have the greatest variance that their range allows only if all are at its ends.
        greatest = (targets.mean - targets.low) * (targets.high - targets.mean)
        are_two = math.isclose(targets.std**2, greatest, rel_tol=0.1)
        if are_two and (targets.low, targets.high) in ((-1, 1), (1, 2)):
            return Found(evidence, "Map the two labels to 0 and 1.")
        classes = run.words(
            keras="a softmax with sparse_categorical_crossentropy",
            torch="a unit each with nn.CrossEntropyLoss",
        )
        return Found(evidence, f"Scale the targets to 0 to 1. If they are classes, use {classes}.")
    if output.expects not in CATEGORICAL:
        return None
    are_labels = math.isnan(output.target_sums.mean)
    if not are_labels and (targets.low < 0 or targets.high > 1 + SLACK):
        evidence = f"The targets run {span(targets)}, and {loss} takes each class's probability."
        return Found(evidence, "Make the targets one-hot, or use a loss that takes labels.")
    units = output.output_shape[-1] if output.output_shape else 1
    loss_fails = math.isnan(output.loss) and not output.outputs.nonfinite
    if are_labels and targets.high >= units and loss_fails:
        evidence = f"The labels run {span(targets)}, and the output has {units:,} units."
        advice = f"Number the classes from 0, or give it {targets.high + 1:,.0f} units."
        if targets.high >= EXACT_LABELS:
            evidence = f"Some labels are {units:,} or more, and the output has {units:,} units."
            advice = "Number the classes from 0, and give it a unit for each."
        return Found(evidence, advice)
    return None


def _never_vary(run: RunView) -> Found | None:
    progress = run.progress
    stream, outputs, losses = progress.task.training, progress.latest_outputs, progress.losses
    if len(outputs) != 1 or not outputs[0].expects:
        return None
    if stream.targets.std != 0 or stream.examples < FEWEST_EXAMPLES:
        return None
    is_residual = outputs[0].expects == "values" and not stream.targets.mean
    if is_residual and run.history.framework == "torch":
        return None
    # Later batches could hold a rare class, or the rest of sorted data. The loss would show it.
    stays_low = len(losses) > FEWEST_STEPS and losses[len(losses) // 2 :].max() < SOLVED * losses[0]
    is_over = run.history.epochs[-1] > 1 or not run.is_live
    if not (stream.is_whole or (stays_low and is_over)):
        return None
    value = stream.targets.mean
    about = "" if value % 1 == 0 and abs(value) < 1000 else "the same, about "
    evidence = f"All {stream.examples:,} targets that were seen are {about}{value:g}."
    advice = "Check how the targets are read and converted, as by a cast to integers."
    advice += " If the data is sorted, shuffle it." * (not stream.is_whole and not run.has_epochs)
    return Found(evidence, advice, is_certain=stream.is_whole, causes=MISLED)
