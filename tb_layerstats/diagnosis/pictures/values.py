"""The values of the inputs, the targets and the outputs."""

import math

from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures.charts import (
    Drawn,
    Row,
    Rows,
    Subject,
    caption_of,
    drawn,
    range_row,
    summaries_of,
    unknown,
)
from tb_layerstats.diagnosis.rules.output_mismatch import relu_before_softmax
from tb_layerstats.task.losses import BOUNDS, CATEGORICAL
from tb_layerstats.task.summary import OutputSummary, Values

_USUAL = Row("A usual size", "mean 0 ± 1", 0, "reference", std=1)
_IGNORED = "A label under 0, such as −100, may be one that the loss is told to ignore."
_TAKES = {
    "values": ("any values", -math.inf, math.inf),
    "probability": ("a probability for each unit", 0, 1),
    "probabilities": ("probabilities that sum to 1", 0, 1),
    "log_probabilities": ("logarithms of probabilities", -math.inf, 0),
    "sigmoid_logits": ("raw scores, and applies a sigmoid", -math.inf, math.inf),
    "softmax_logits": ("raw scores, and applies a softmax", -math.inf, math.inf),
}


def _allowed(label: str, text: str, low: float, high: float) -> Row:
    return Row(label, text, tone="reference", low=low, high=high)


def _inputs(run: RunView) -> Drawn:
    task = run.progress.task
    streams = [t.training for _, t in run.progress.tasks if t.training.inputs.size >= 0]
    stream = streams[-1] if streams else task.training
    rows = [range_row("Training's inputs", stream.inputs)]
    if (images := run.output_of(task.loop.brightness.layer)) is not None:
        shift = task.loop.brightness.shift
        added = Row(f"Added by {run.label(images)}", f"up to {number(shift)}", low=0, high=shift)
        rows += [range_row("The images there", _first_values(run, images)), added]
    has_ids = stream.has_integer_inputs and any(t.purpose == "embedding" for t in run.tensors)
    if run.kernels and not has_ids:
        # The model may scale its inputs itself, or have a frozen base.
        kernel = run.kernels[0]
        before = [row for row in run.activations if row < kernel and not run.is_inside(kernel, row)]
        rows += [range_row(f"Into {run.label(kernel)}", _first_values(run, r)) for r in before[-1:]]
    rows += [_USUAL] * (not has_ids and any(row.has_number for row in rows))
    notes = [
        f"{stream.examples:,} examples of training were seen." * bool(stream.examples),
        "The inputs are ids for an embedding, so their size does not matter." * has_ids,
    ]
    return drawn([Rows("Value", rows, "range")], "No numeric inputs were recorded.", notes)


def _first_values(run: RunView, row: int) -> Values:
    mean, std = (float(run.values(f"activation_{s}", row)[0]) for s in ("mean", "std"))
    return Values(mean=mean, std=std)


def _over_time(run: RunView, output: OutputSummary, field: str) -> list[Row]:
    """The latest values, after the first ones and any that were not finite, where they differ."""
    seen = [(step, getattr(each, field)) for step, each in summaries_of(run, output)]
    bad = [pair for pair in seen if pair[1].nonfinite][:1]
    shown = dict([seen[0], *bad, seen[-1]])
    if len({range_row("", values).text for values in shown.values()}) == 1:
        return [range_row(field.capitalize(), seen[-1][1])]
    return [range_row(f"{field.capitalize()}, step {at:,}", values) for at, values in shown.items()]


def _targets(run: RunView) -> Drawn:
    charts, notes = [], []
    for output in run.progress.latest_outputs:
        rows = _over_time(run, output, "targets")
        if output.expects == "values":
            rows += [range_row("Latest outputs", output.outputs), _USUAL]
        elif output.expects in CATEGORICAL and math.isnan(output.target_sums.mean):
            last = max(output.output_shape[-1:], default=1) - 1
            rows.append(_allowed("The loss takes", f"labels from 0 to {last:,}", 0, last))
            notes.append(_IGNORED * (output.targets.low < 0))
        elif output.expects in _TAKES or output.goes_negative:
            rows.append(_allowed("The loss takes", "targets from 0 to 1", 0, 1))
        charts.append(Rows("Value", rows, "range", caption_of(run, output)))
    own = range_row("Training's targets", run.progress.task.training.targets)
    return drawn(charts or [Rows("Value", [own], "range")], "The targets were not seen.", notes)


def _outputs(run: RunView) -> Drawn:
    if not run.progress.latest_outputs and (gap := missing.loss(run)):
        return unknown(gap)
    charts, notes = [], []
    for output in run.progress.latest_outputs:
        rows = [_taken(output), *_activations(run, output), *_over_time(run, output, "outputs")]
        if output.expects == "values" or (not output.expects and output.gives in BOUNDS):
            rows.append(range_row("Targets", output.targets))
        elif output.gives == "softmax" and output.target_sums.high >= 2:
            rows.append(range_row("An example's targets, summed", output.target_sums))
        charts.append(Rows("Value", rows, "range", caption_of(run, output)))
        if output.is_forgiven and output.gives in ("softmax", "sigmoid"):
            notes.append(f"Keras hands {output.loss_name} the scores behind the {output.gives}.")
    return drawn(charts, "The outputs' values were not recorded.", notes)


def _taken(output: OutputSummary) -> Row:
    if output.expects in _TAKES:
        return _allowed("The loss takes", *_TAKES[output.expects])
    is_one = output.expects == "several_units"
    return Row("The loss takes", "several units, and gets one" if is_one else "not known")


def _activations(run: RunView, output: OutputSummary) -> list[Row]:
    rows = []
    if (relu := relu_before_softmax(run, output)) is not None:
        rows.append(_allowed(f"{run.label(relu)} can give", "no score under 0", *BOUNDS["relu"]))
    if output.gives == "softmax_elsewhere":
        rows.append(Row("Its softmax", "runs along another axis than the classes'"))
    elif output.gives in BOUNDS:
        low, high = BOUNDS[output.gives]
        text = f"{low} to {high}".replace(" to inf", " or more").replace("-inf to", "up to")
        if output.gives.endswith("softmax"):
            units = max(output.output_shape[-1:], default=1)
            text += ", over only one unit" if units == 1 else f", over {units:,} units"
        rows.append(_allowed(f"Its {output.gives} can give", text, low, high))
    return rows


SUBJECTS: dict[TaskPart, Subject] = {
    "inputs": Subject(
        "Inputs",
        "Initializers expect inputs of about the usual size, so one that is far larger or smaller "
        "needs scaling.",
        _inputs,
    ),
    "targets": Subject(
        "Targets",
        "Targets should lie inside what the loss takes, and real values near the usual size.",
        _targets,
    ),
    "outputs": Subject(
        "Outputs against the loss",
        "What the output can give should be what the loss takes, and should reach the targets.",
        _outputs,
    ),
}
