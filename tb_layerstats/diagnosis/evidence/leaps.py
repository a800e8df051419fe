"""What the evidence and the advice say of a leap in the trace."""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.advice import clip, either
from tb_layerstats.diagnosis.evidence.episodes import Episode, episodes_of
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.words import counted


def alarming(run: RunView) -> list[Episode]:
    """Where the data changes with the model, only a far leap means trouble."""
    task, episodes = run.progress.task, episodes_of(run.history.trace)
    if run.progress.data_moves:
        return [each for each in episodes if each.is_far]
    has_weights = task.recipe.weighs_classes or task.training.is_weighted
    return [each for each in episodes if not (has_weights and each.is_mere_outlier)]


def unjudged(run: RunView) -> NotChecked | None:
    """Why the want of an alarming leap does not clear the run, if it does not."""
    if gap := missing.trace(run) or missing.steady_data(run):
        return gap
    if not run.progress.data_moves or all(each.is_far for each in episodes_of(run.history.trace)):
        return None
    reason = "The targets shift as training goes on, so the loss's leaps may only follow them."
    return NotChecked(reason, "Judge it by a measure that does not depend on their size.")


def outcome(run: RunView, episode: Episode) -> str:
    """A sentence on what came of it."""
    trace, final = run.history.trace, number(episode.final)
    if trace.nonfinite(episode.statistic)[-1]:  # `final` is the level of the last finite values.
        final = "NaN or Inf"
    if episode.has_diverged:
        steps = counted(int(trace.steps[-1]) - episode.step, "step")
        return f"It has not come back: {steps} later it is at {final}."
    if episode.back_step is None:
        return f"It had not come back when the run ended, at {final}."
    if any(episode.step < first < episode.back_step for first, _ in trace.gaps()):
        return f"It was back at step {episode.back_step:,}, after a gap in the trace."
    return f"It came back after {counted(episode.back_step - episode.step, 'step')}."


def story(run: RunView, episode: Episode) -> str:
    """Sentences on what leapt, where it began, and why."""
    what = "loss" if episode.statistic == "loss" else "gradient's norm"
    text = (
        f"At {run.step_with_batch(episode.step)} the {what} leapt from "
        f"{number(episode.before)} to {number(episode.peak)}"
    )
    text += "." if episode.peak_step == episode.step else f", by step {episode.peak_step:,}."
    if episode.cause == "rate":
        low, high = map(number, episode.rates)
        text += f" The learning rate had just jumped from {low} to {high}."
    elif episode.cause == "batch":
        text += " It was far out at once, after ordinary steps, which points to a bad batch."
    elif episode.cause == "weights":
        text += " It built up over several steps, which points to unstable weights."
    if episode.layer:
        factor = number(episode.layer_factor)
        text += (
            f" The gradient of {run.label(episode.layer)} rose first and most: {factor} times its "
            "usual norm."
        )
    return text


def cure(run: RunView, episode: Episode) -> str:
    look = (
        f"Look at the examples in {run.batch_of(episode.step)} and just after it, for wrong labels "
        "or inputs out of range."
    )
    calm = f"lower {run.the_rate()} to a third or less", clip(run)
    return {
        "rate": "Check the learning rate's schedule at that step, and raise the rate gradually.",
        "batch": look + f" To limit what such a batch can do, {clip(run)}." * bool(clip(run)),
        "weights": either(*calm),
        "unknown": f"{look} {either(f'if they are sound, {calm[0]}', calm[1])}",
    }[episode.cause]


def blames(episode: Episode) -> blame.Blame:
    """A bad batch is no line's fault."""
    return {"rate": blame.SCHEDULE, "weights": blame.OPTIMIZER}.get(episode.cause, blame.NOTHING)


def ends_in_nan(run: RunView, episode: Episode) -> bool:
    """Whether the leap never came back, and the trace ends in NaN or Inf."""
    trace = run.history.trace
    is_bad = trace.nonfinite("loss") | trace.nonfinite("grad_global_norm")
    return episode.back_step is None and bool(is_bad[-1])


def found(run: RunView, episode: Episode) -> Found:
    row = run.row_of(episode.layer)
    return Found(
        f"{story(run, episode)} {outcome(run, episode)}",
        cure(run, episode),
        episode.step,
        row,
        "logs/loss" if row is None else "grad_norm",
        is_root=episode.cause == "rate" and not ends_in_nan(run, episode),
        shows="bad_batch" if episode.cause == "batch" else None,
        blames=blames(episode),
    )
