"""The numbers and words of the pictures of a run's task, for the dashboard and the report."""

import typing

import numpy as np

from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures import experiments, loop, loss, positions, validation, values
from tb_layerstats.diagnosis.pictures.charts import Drawn, Part, Subject, unknown
from tb_layerstats.storage.history import History

SECTIONS = {
    "Inputs, targets and outputs": values.SUBJECTS,
    "The loss": loss.SUBJECTS,
    "Training against validation": validation.SUBJECTS,
    "Positions": positions.SUBJECTS,
    "Experiments": experiments.SUBJECTS,
    "The loop and its batches": loop.SUBJECTS,
}


def task_parts(history: History) -> dict[TaskPart, Part]:
    """Every part, in the order of the Task view. A `Finding.picture` may be a key."""
    if not history.records:
        return {}
    run = RunView(history)
    with np.errstate(all="ignore"):
        parts = {
            name: Part(name, section, subject.title, subject.reading, *_drawn(run, name, subject))
            for section, subjects in SECTIONS.items()
            for name, subject in subjects.items()
        }
    return {name: parts[name] for name in typing.get_args(TaskPart)}


def _drawn(run: RunView, name: TaskPart, subject: Subject) -> Drawn:
    # The earliest logs say nothing of the task, but they do hold the loss and the rate.
    gap = None if name in ("loss", "updates") else missing.task(run)
    found = unknown(gap) if gap else subject.draw(run)
    if not (flaw := run.history.flaw):
        return found
    # What is absent from such a log, such as a resume, may well have happened.
    rest = "this shows only what could be read" if found.charts else "this may have been lost"
    notes = [*found.notes] if found.charts else []
    return Drawn(found.charts, [*notes, f"The log {flaw.value}, so {rest}."])
