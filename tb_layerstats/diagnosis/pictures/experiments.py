"""Each experiment's result: how far the outputs moved, and in which layer that began."""

import functools

from tb_layerstats.diagnosis.answer import NotChecked
from tb_layerstats.diagnosis.evidence import experiments
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures.charts import (
    Drawn,
    Row,
    Rows,
    Subject,
    drawn,
    nothing,
    share_row,
    unknown,
)
from tb_layerstats.task.outcomes import IRRELEVANT, MOVED, Outcome

_AROUND = 4  # So many layers are named on each side of the first that moves.


def _experiment(run: RunView, field: str, irrelevant: str, still: str) -> Drawn:
    outcome: Outcome = getattr(run.progress.task.experiments, field)
    if outcome.result == IRRELEVANT:
        return nothing(f"It was not tried, as {irrelevant}.")
    if isinstance(answer := experiments.not_found(run, outcome, ""), NotChecked):
        return unknown(answer)
    rows = [
        share_row("The outputs moved", outcome.movement),
        share_row("Rounding explains", outcome.rounding, "reference"),
    ]
    charts = [Rows("Largest movement, as a share of the output's size", rows, unit="share")]
    notes = [f"It was tried at step {outcome.step:,}."]
    if outcome.result != MOVED:
        return drawn(charts, f"At step {outcome.step:,}, {still}.", notes)
    charts.append(_beginning(run, outcome))
    return drawn(charts, "It showed, but in no layer that was recorded.", notes)


def _beginning(run: RunView, outcome: Outcome) -> Rows:
    """The log names only the first layer that moved, and says nothing of those after it."""
    names = _in_order_of_return([*run.layers])
    row = experiments.row_of(run, outcome.layer)
    name = outcome.layer if row is None or outcome.layer in names else run.name(row)
    rows = []
    if name in names:
        first = names.index(name)
        for place in range(max(first - _AROUND, 0), min(first + _AROUND + 1, len(names))):
            label = run.label(names[place])
            if place == first:
                rows.append(Row(label, "it begins here", place + 1, "fault"))
            elif place < first:
                rows.append(Row(label, "not seen here", place + 1))
            else:
                rows.append(Row(label, "comes after it", place + 1, "reference"))
    axis = "Place in the forward pass"
    return Rows(axis, rows, "dot", "Where it begins", unit="count", includes=[1, len(names)])


def _in_order_of_return(names: list[str]) -> list[str]:
    """A layer is listed before those inside it, and returns after them."""
    ordered: list[str] = []
    unfinished: list[str] = []
    for name in names:
        while unfinished and not name.startswith(f"{unfinished[-1]}/"):
            ordered.append(unfinished.pop())
        unfinished.append(name)
    return ordered + unfinished[::-1]


def _subject(title: str, reading: str, field: str, irrelevant: str, still: str) -> Subject:
    draw = functools.partial(_experiment, field=field, irrelevant=irrelevant, still=still)
    return Subject(title, reading, draw)


SUBJECTS: dict[TaskPart, Subject] = {
    "future": _subject(
        "Changing the future",
        "Later inputs were changed, and earlier outputs should move no more than rounding "
        "explains.",
        "future",
        "the targets were not seen to be an input one place ahead",
        "no earlier output moved",
    ),
    "mixing": _subject(
        "Changing other examples",
        "Some examples were changed, and the others' outputs should move no more than rounding "
        "explains.",
        "examples",
        "the batch has only one example, or its rows are meant to mix",
        "no other example's output moved",
    ),
    "padding": _subject(
        "Changing the padding",
        "What the mask hides was changed, and the other outputs should move no more than rounding "
        "explains.",
        "padding",
        "no batch was seen with both padding and a mask",
        "no other output moved",
    ),
    "dropout": _subject(
        "Dropout at inference",
        "The model was run in inference mode, in which no layer should drop anything.",
        "dropout",
        "the task does not ask for it",
        "none of the framework's dropout functions acted in inference mode",
    ),
}
