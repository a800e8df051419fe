"""Validation's values, classes, examples and weights, against those of training."""

import math

from tb_layerstats.diagnosis.answer import NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures.charts import (
    Drawn,
    Level,
    Lines,
    Rows,
    Subject,
    drawn,
    line,
    nothing,
    range_row,
    share_row,
    unknown,
)
from tb_layerstats.diagnosis.rules import stale_copy, validation_overlap, validation_shift
from tb_layerstats.task.summary import Stream

_MOST_CLASSES = 12  # Of more, those are drawn whose shares differ most.


def _streams(run: RunView) -> tuple[Stream, Stream]:
    """Those that `validation_shift` has objected to, or else the latest that have validation."""
    tasks = {step: task for step, task in run.progress.tasks if task.validation.examples}
    step = getattr(validation_shift.validation_shift.check(run), "step", max(tasks, default=0))
    task = tasks.get(step, run.progress.task)
    return task.training, task.validation


def _counts(ours: Stream, theirs: Stream) -> str:
    of_validation = f"{theirs.examples:,}" if theirs.examples else "none"
    return f"Of training {ours.examples:,} examples were seen, and of validation {of_validation}."


def _values(run: RunView) -> Drawn:
    ours, theirs = _streams(run)
    if not theirs.examples:
        return unknown(missing.validation(run))
    pairs = {"Inputs": (ours.inputs, theirs.inputs), "Targets": (ours.targets, theirs.targets)}
    charts = [
        Rows(
            "Value",
            [range_row("Training", one), range_row("Validation", other, "validation")],
            "range",
            what,
        )
        for what, (one, other) in pairs.items()
    ]
    return drawn(charts, "No numeric inputs or targets were recorded.", [_counts(ours, theirs)])


def _classes(run: RunView) -> Drawn:
    ours, theirs = _streams(run)
    names = [*dict.fromkeys([*ours.classes, *theirs.classes])]
    names.sort(key=lambda name: -abs(ours.classes.get(name, 0) - theirs.classes.get(name, 0)))
    rows = []
    for name in sorted(names[:_MOST_CLASSES], key=lambda name: (len(name), name)):
        if ours.classes:
            rows.append(share_row(f"{name}, training", ours.classes.get(name, 0)))
        if theirs.classes:
            rows.append(share_row(f"{name}, validation", theirs.classes.get(name, 0), "validation"))
    notes = [_counts(ours, theirs)]
    if len(names) > _MOST_CLASSES:
        which = "whose shares differ most" if theirs.classes else "commonest"
        notes.append(f"Of {len(names):,} classes, these are the {_MOST_CLASSES} {which}.")
    chart = Rows("Share of the examples with that label", rows, unit="share")
    return drawn([chart], "The targets were not seen to be one label of a few.", notes)


def _overlap(run: RunView) -> Drawn:
    overlap = run.progress.task.data.overlap
    answer = validation_overlap.validation_overlap.check(run)
    if not overlap.examples:
        if isinstance(answer, NotChecked):
            return unknown(answer)
        return nothing("No validation was compared with training.")
    rows = [share_row("Found in training", overlap.share, "validation")]
    if overlap.shared:
        rows.append(share_row("By chance, at most", overlap.chance, "reference"))
    if not math.isnan(overlap.least_share):
        rows.append(share_row("In another evaluation", overlap.least_share, "reference"))
    notes = [f"{overlap.shared:,} of {overlap.examples:,} examples of validation were found."]
    if overlap.coverage < 1:
        least = "" if overlap.is_coverage_exact else "at least "
        notes.append(f"They were looked for in {least}{overlap.coverage:.1%} of training's.")
    chart = Rows("Share of validation's examples", rows, unit="share", includes=[1])
    return Drawn([chart], notes)


def _scored_weights(run: RunView) -> Drawn:
    seen = (task.data.scored_weights for _, task in run.progress.tasks)
    lags = {each.step: each.lag for each in seen if each.lag >= 0}
    lines = [line("Validation's weights", lags.items(), "validation")]
    levels = [Level("Stale above this", stale_copy.LAG), Level("The trained weights", 0)]
    reason = "No validation's weights were compared with the trained ones."
    return drawn([Lines("Lag", lines, levels=levels)], reason)


SUBJECTS: dict[TaskPart, Subject] = {
    "validation": Subject(
        "Values of both sets",
        "Data that is prepared in the same way has about the same range, mean and deviation.",
        _values,
    ),
    "classes": Subject(
        "Classes",
        "A fair split gives each label about the same share of training and of validation.",
        _classes,
    ),
    "overlap": Subject(
        "Overlap",
        "No more of validation's examples should be among training's than chance would give.",
        _overlap,
    ),
    "scored_weights": Subject(
        "The weights that validation scores",
        "At a lag of 0 they are the trained weights, and at 1 as far from those as the first were.",
        _scored_weights,
    ),
}
