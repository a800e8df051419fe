"""What the loop, the batches, the ranks and a resume were seen to do."""

import numpy as np

from tb_layerstats.diagnosis.answer import NotChecked
from tb_layerstats.diagnosis.evidence import missing, steps
from tb_layerstats.diagnosis.evidence.advice import USUAL_STEP
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.picture import TaskPart
from tb_layerstats.diagnosis.pictures.charts import (
    Chart,
    Drawn,
    Level,
    Lines,
    Row,
    Rows,
    Subject,
    count_row,
    drawn,
    line,
    nothing,
    number_row,
    share_row,
    unknown,
)
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.diagnosis.rules import data_order, ranks_differ, update_too_large
from tb_layerstats.diagnosis.rules.bad_resume import bad_resume
from tb_layerstats.diagnosis.rules.eval_mode import eval_mode
from tb_layerstats.diagnosis.rules.not_optimized import not_optimized
from tb_layerstats.diagnosis.rules.stale_gradients import stale_gradients
from tb_layerstats.task.resume import Resume
from tb_layerstats.words import listed

_RUNAWAY = 100  # A line of steps' sizes ends before it passes this, or the rest would look flat.


def _loop(run: RunView) -> Drawn:
    loop, loops = run.progress.task.loop, [task.loop for _, task in run.progress.tasks]

    def seen(label: str, count: int, rule: Rule) -> Row:
        """A count of 0 means nothing where the rule could not tell."""
        is_known = count or not isinstance(rule.check(run), NotChecked)
        return count_row(label, count) if is_known else Row(label, "not checked")

    charts, notes = [], []
    is_torch = run.history.framework == "torch"
    if is_torch:
        stale = max(each.stale_updates for each in loops)
        in_eval = max(each.eval_steps for each in loops)
        rows = [
            seen("First updates on uncleared gradients", stale, stale_gradients),
            seen("Steps in inference mode", in_eval, eval_mode),
            seen("Backward passes with no update", loop.idle_backwards, not_optimized),
        ]
        charts.append(Rows("Times", rows, unit="count", includes=[8]))
    if left_out := [*dict.fromkeys(loop.unoptimized + loop.unregistered)]:
        learners = {run.name(row) for row in run.weights} - set(left_out)
        rows = [
            count_row("Other trainable layers", len(learners), "reference"),
            count_row("In no optimizer", len(left_out)),
        ]
        charts.append(Rows("Layers", rows, unit="count"))
        notes.append(f"No optimizer holds {listed(map(run.label, left_out), 4)}.")
    if (change := loop.scaled_change).scale > 0:
        rows = [
            number_row("True", change.before / change.scale, "reference"),
            number_row("What the optimizer gets", change.after / change.scale),
        ]
        charts.append(Rows("Gradient norm", rows, caption="Changed under the loss scale"))
    reason = "No update was seen." if is_torch else "Only a loop in PyTorch is audited."
    return drawn(charts, reason, notes)


def _updates(run: RunView) -> Drawn:
    if (reach := steps.reach(run)) >= 0:
        rows = [
            number_row("One step can change it by", reach),
            number_row("Its usual size", 1, "reference"),
        ]
        notes = [f"That is at the highest learning rate, {number(run.highest_rate())}."]
        return Drawn([Rows("What enters a typical unit", rows)], notes)
    sizes = steps.plain_steps(run)[: update_too_large.JUMP_STEPS]
    end = max(min(np.flatnonzero(sizes > _RUNAWAY), default=len(sizes)), 1)
    points = zip(run.history.trace.steps[:end], sizes[:end], strict=True)
    levels = [Level("Large above this", update_too_large.LARGE_UPDATE), Level("Usual", USUAL_STEP)]
    axis = "Share of the first norm"
    chart = Lines(
        axis,
        [line("Rate × gradient norm", points)],
        "How far each of the first steps moved the weights",
        levels,
    )
    return drawn([chart], "It is known only under Adam and its kin, and under unclipped SGD.")


def _batches(run: RunView) -> Drawn:
    if gap := missing.data(run):
        return unknown(gap)
    batches = run.progress.task.data.batches
    times = batches.count if batches.are_all_alike else max(batches.times_in_a_row, 1)
    rows = [count_row("Each batch comes", times), count_row("In sound data", 1, "reference")]
    charts = [Rows("Times in a row", rows, unit="count", includes=[2])]
    if batches.ranks > 1:
        rows = [
            count_row("Compared", batches.ranks, "reference"),
            count_row("With the first one's batches", batches.alike_ranks + 1),
        ]
        charts.append(Rows("Ranks", rows, unit="count"))
    return Drawn(
        charts, [f"Batches compared: {batches.count:,}, of up to {batches.size:,} examples."]
    )


def _order(run: RunView) -> Drawn:
    stream = run.progress.task.training
    rows = [number_row("Labels repeat", stream.repeats)]
    levels = [Level("In order above this", data_order.REPEATS)]
    chart = Rows("From 0 (by chance) to 1 (always)", rows, levels=levels, includes=[1])
    reason = "The first batches did not show several labels, whose order could be judged."
    if stream.is_sorted:
        reason = f"The first {stream.examples:,} targets come in order of size."
    return drawn([chart], reason)


def _ranks(run: RunView) -> Drawn:
    tasks = run.progress.tasks
    gaps = [(step, task.loop.ranks_apart) for step, task in tasks if task.loop.ranks_apart >= 0]
    levels = [Level("Beyond rounding", ranks_differ.APART)]
    chart = Lines("Distance ÷ weights' norm", [line("Furthest rank", gaps)], levels=levels)
    return drawn([chart], "No second rank's weights were compared with the first's.")


def _resume(run: RunView) -> Drawn:
    resumes = {t.resume.step: t.resume for _, t in run.progress.tasks if t.resume.step}
    answer = bad_resume.check(run)
    if not resumes:
        if isinstance(answer, NotChecked):
            return unknown(answer)
        return nothing("Training was not resumed.")
    # The one that the rule objects to, or else the latest.
    step = getattr(answer, "step", 0)
    blamed = (
        each for each in resumes.values() if step == (1 if each.is_new_run else each.step + 1)
    )
    resume = next(blamed, [*resumes.values()][-1])
    whose = " of the run before" * resume.is_new_run
    notes = [f"Training resumed after step {resume.step:,}{whose}."]
    if len(resumes) > 1:
        notes.append(f"That is one of {len(resumes):,} resumes.")
    return drawn(_across(run, resume), f"{notes[0]} Nothing could be compared across it.", notes)


def _across(run: RunView, resume: Resume) -> list[Chart]:
    losses = [
        number_row("At the run's start", resume.losses.first, "reference"),
        number_row("Before the resume", resume.losses.before),
        number_row("After it", resume.losses.after),
    ]
    rates = [
        number_row("Before the resume", resume.rates.before),
        number_row("After it", resume.rates.after),
    ]
    back = [share_row("The weights went back", resume.weights_back)]
    charts: list[Chart] = [
        Rows("Loss", losses),
        Rows("Learning rate", rates),
        Rows("Share of the way to their first norms", back, unit="share", includes=[1]),
    ]
    charts.insert(0 if resume.counts_anew else len(charts), _counts(run, resume))
    return charts


def _counts(run: RunView, resume: Resume) -> Rows:
    """A count that has begun again is no higher than the steps since the resume."""
    start = 0 if resume.is_new_run else resume.step
    counted = [moment for moment in run.history.moments if moment.optimizer_steps]
    before, after = [m for m in counted if m.step <= start], [m for m in counted if m.step > start]
    rows = [count_row(f"Before, at step {m.step:,}", m.optimizer_steps) for m in before[-1:]]
    for moment in after[:1]:
        rows.append(count_row(f"After, at step {moment.step:,}", moment.optimizer_steps))
        rows.append(count_row("Steps since the resume", moment.step - start, "reference"))
    return Rows("Updates that the optimizer has counted", rows, unit="count")


SUBJECTS: dict[TaskPart, Subject] = {
    "loop": Subject(
        "The loop",
        "A sound loop clears its gradients, trains in training mode and updates every layer that "
        "gets a gradient.",
        _loop,
    ),
    "updates": Subject(
        "Size of a step",
        "One step should change the weights, and what enters a unit, by a small share.",
        _updates,
    ),
    "batches": Subject(
        "Repeated batches",
        "A batch should differ from the one before it, and from those of other ranks.",
        _batches,
    ),
    "order": Subject(
        "Order of the data",
        "In shuffled data, an example has the label of the one a batch earlier only by chance.",
        _order,
    ),
    "ranks": Subject(
        "Ranks",
        "Ranks that train one model keep the same weights, so their distance stays at 0.",
        _ranks,
    ),
    "resume": Subject(
        "Resume",
        "After a sound resume, the loss, the rate, the weights and the optimizer's count go on "
        "from where they were.",
        _resume,
    ),
}
