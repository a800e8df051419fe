"""Which labels count, how the targets lie against the inputs, and how rows of tokens end."""

import math

from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures.charts import (
    Drawn,
    Level,
    Row,
    Rows,
    Subject,
    count_row,
    drawn,
    nothing,
    share_row,
    unknown,
)
from tb_layerstats.task.outcomes import MOVED, STILL


def _positions(run: RunView) -> Drawn:
    task = run.progress.task
    seen, charts, notes = task.targets, [], []
    if seen.rows:
        rows = [
            count_row("Seen", seen.rows, "reference"),
            count_row("With a label that counts", seen.rows - seen.empty_rows),
            count_row("With every label ignored", seen.empty_rows),
        ]
        charts.append(Rows("Examples", rows, unit="count"))
    if seen.hidden_class:
        rows = [count_row("Of a real class, ignored", seen.hidden_class)]
        charts.append(Rows("Labels", rows, unit="count"))
    if not math.isnan(padding := task.training.padding):
        rows = [share_row("Tokens", 1 - padding), share_row("Zeros at either end", padding)]
        charts.append(Rows("Share of the input's positions", rows, unit="share", includes=[1]))
        if padding:
            notes.append("A layer masks the zeros." if task.masks else "No layer masks the zeros.")
    return drawn(charts, "No labels were seen that the loss could count or ignore.", notes)


def _alignment(run: RunView) -> Drawn:
    if gap := missing.targets(run):
        return unknown(gap)
    task = run.progress.task
    shifts, column = task.targets.shifts, task.targets.column
    places = {0: shifts.same, 1: shifts.is_next, shifts.ahead or 2: shifts.ahead}
    words = {0: "the input at their own place", 1: "the next input"}
    rows = [
        Row("The targets are", words.get(place, f"the input {place} places ahead"), place)
        for place, holds in places.items()
        if holds
    ]
    axis, levels = "Places ahead of the input", [Level("Next position", 1)]
    charts = [Rows(axis, rows, "dot", levels=levels, unit="count", includes=[0, 3])]
    if column.examples:
        feature = f"column {column.place}"
        if column.is_last_step:
            feature = f"the last step's feature {column.place}"
        rows = [
            count_row("Compared", column.examples, "reference"),
            count_row(f"The target is {column.name or feature}", column.examples),
        ]
        charts.append(Rows("Examples", rows, unit="count"))
    results = task.experiments.own_input.result, task.experiments.far_input.result
    notes = [
        "An experiment shows that the model reads from left to right." * (MOVED in results),
        "An experiment shows that the model does not just read from left to right."
        * (STILL in results),
        missing.EXACT_TARGETS.reason * shifts.is_inexact,
    ]
    reason = "No input was found to hold the targets, as a feature or at any shift."
    return drawn(charts, f"{reason} {notes[-1]}".strip(), notes)


def _endings(run: RunView) -> Drawn:
    ends = run.progress.task.targets.endings
    if not ends.rows:
        return nothing("No rows were seen that a model generates token by token.")
    shorter = ends.rows - ends.longest
    rows = [
        count_row("Shorter rows", shorter, "reference"),
        count_row("Of those, with an end", ends.ended - ends.longest_ended),
        count_row("Rows of the greatest length", ends.longest, "reference"),
        count_row("Of those, with an end", ends.longest_ended),
    ]
    rows += [count_row("With an end that is ignored", ends.masked)] * bool(ends.masked)
    notes = [f"The ends of {ends.unknown:,} more rows could not be read."] * bool(ends.unknown)
    return Drawn([Rows("Rows", rows, unit="count")], notes)


SUBJECTS: dict[TaskPart, Subject] = {
    "positions": Subject(
        "Which positions count",
        "An example teaches the model only through labels that the loss counts.",
        _positions,
    ),
    "alignment": Subject(
        "Targets against inputs",
        "A model that predicts the next position has its targets one place ahead, and no input "
        "should be the target itself.",
        _alignment,
    ),
    "endings": Subject(
        "How rows end",
        "A model learns to stop only from rows in which the end token is a target.",
        _endings,
    ),
}
