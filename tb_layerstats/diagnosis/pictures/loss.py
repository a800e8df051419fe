"""The loss against its baseline, the shapes that it gets, both modes, and a neglected class."""

import itertools
import math

import numpy as np

from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.progress import same_answer
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures.charts import (
    Drawn,
    Level,
    Line,
    Lines,
    Row,
    Rows,
    Subject,
    caption_of,
    count_row,
    drawn,
    line,
    number_row,
    summaries_of,
    unknown,
)

_POINTS = 100  # Training's loss is drawn as the means of so many stretches of steps.


def _loss(run: RunView) -> Drawn:
    progress, outputs = run.progress, run.progress.latest_outputs
    training, notes = _training(run)
    held_out = zip(*run.history.logged("logs/val_loss"), strict=True)
    lines = [each for each in (training, line("Validation", held_out, "validation")) if each.steps]
    baseline = progress.training_baseline
    levels = [Level(f"Baseline {number(baseline)}", baseline)] if baseline >= 0 else []
    charts = [Lines("Loss", lines, "As training logs it", levels)]
    if not (levels and charts[0].has_number):
        for output in outputs:
            seen = summaries_of(run, output)
            own = line("At each measurement", ((step, each.loss) for step, each in seen))
            same = line("Baseline", ((s, each.constant_loss) for s, each in seen), "reference")
            if np.isfinite(same.values).any():
                charts.append(Lines("Loss", [own, same], caption_of(run, output)))
    if levels or len(charts) > 1:
        notes.append(f"The baseline is the loss of {same_answer(*outputs)}.")
    else:
        gap = missing.loss(run) or missing.baseline(run)
        notes.append(f"No baseline is drawn. {gap.reason if gap else 'It is in other units.'}")
    return drawn(charts, "No finite loss was recorded.", notes)


def _training(run: RunView) -> tuple[Line, list[str]]:
    steps, losses = run.history.losses()
    bad = steps[~np.isfinite(losses)]
    notes = [f"The loss is NaN or Inf at step {step:,}, for the first time." for step in bad[:1]]
    if len(steps) <= _POINTS:
        return line("Training", zip(steps, losses, strict=True)), notes
    ends = [part[-1] for part in np.array_split(steps, _POINTS)]
    means = [part.mean() for part in np.array_split(losses, _POINTS)]
    return line("Training, smoothed", zip(ends, means, strict=True)), notes


def _modes(run: RunView) -> Drawn:
    charts = []
    for output in run.progress.latest_outputs:
        if not math.isnan(output.inference_loss):
            rows = [
                number_row("Inference mode", output.inference_loss),
                number_row("Training mode", output.training_mode_loss),
                number_row("Training's own batches", output.loss),
                number_row("Baseline", output.constant_loss, "reference"),
            ]
            # The probe runs in training mode only if it does much worse than training.
            del rows[2 if rows[1].has_number else 1]
            charts.append(Rows("Loss", rows, caption=caption_of(run, output)))
    reason = "The probe was not scored in both modes."
    if run.activations and not run.has_batch_norm:
        reason = "No recorded layer is a batch normalization, so the modes are not compared."
    return drawn(charts, reason)


def _predictions(run: RunView) -> Drawn:
    charts = []
    for output in run.progress.latest_outputs:
        for found in [o.neglected for _, o in summaries_of(run, output) if o.neglected.among][-1:]:
            rows = [
                count_row(f"Have the label {found.label}", found.examples, "reference"),
                count_row("Are given it by the model", found.predictions),
            ]
            axis = f"Examples, of {found.among:,}"
            charts.append(Rows(axis, rows, caption=caption_of(run, output), unit="count"))
    return drawn(charts, "Predictions are counted only for an output with a few classes.")


def _shapes(run: RunView) -> Drawn:
    if not run.progress.latest_outputs and (gap := missing.loss(run)):
        return unknown(gap)
    charts, notes = [], []
    for latest in run.progress.latest_outputs:
        output = next((o for _, o in summaries_of(run, latest) if o.broadcasts), latest)
        axes = [*itertools.zip_longest(output.output_shape, output.target_shape)]
        rows = [
            Row(f"{whose}, axis {axis}", "has no such axis")
            if size is None
            else count_row(f"{whose}, axis {axis}", size)
            for axis, sizes in enumerate(axes, 1)
            for whose, size in zip(("Outputs", "Targets"), sizes, strict=True)
        ]
        rows = rows or [count_row("Outputs", 1), count_row("Targets", 1)]
        caption = caption_of(run, output)
        charts.append(Rows("Size for one example", rows, caption=caption, unit="count"))
        notes.append(f"{output.loss_name} broadcasts one against the other." * output.broadcasts)
    return drawn(charts, "The shapes were not recorded.", notes)


SUBJECTS: dict[TaskPart, Subject] = {
    "loss": Subject(
        "Loss against its baseline",
        "A model that has learnt something lies under the baseline, and one that overfits has a "
        "validation loss that turns up.",
        _loss,
    ),
    "shapes": Subject(
        "Shapes",
        "Outputs and targets should have the same axes, except that labels have none for the "
        "classes.",
        _shapes,
    ),
    "modes": Subject(
        "Training and inference mode",
        "A much higher loss in inference mode means that batch normalization's statistics lag.",
        _modes,
    ),
    "predictions": Subject(
        "The least predicted class",
        "The model should predict a class about as often as the examples have it.",
        _predictions,
    ),
}
