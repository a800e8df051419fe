"""A resumed run is back at its first weights, its optimizer counts from 0 again, or its schedule
repeats the run's first steps. [The task](task.md#a-resume) defines what is compared.

It is silent on a warm restart at the end of a cycle, and on a second phase: other variables,
another optimizer, a new rate or other data. A model that one process goes on training is no resume.
"""

import math

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, UNSTABLE, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.resume import Resume
from tb_layerstats.words import listed

AT_THE_START = 0.9  # Norms that have gone so far back to their first values prove it by themselves.
NEARER_THE_START = 0.5  # From here on they prove it if the loss has gone back too.
GIVEN_BACK = 0.5  # A loss that gives back this share of its fall has lost what was learnt.
LEARNT = 0.1  # A fall by under this share of the first loss is too small to tell.


@Rule(
    "Bad resume",
    stage="loop",
    scope="task",
    severity="warning",
    picture="resume",
    causes=("bad_batch", *UNSTABLE),
    blames=blame.LOADING,
    example="""
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with ls.watch(model, "runs/example", probe_size=128):  # This is the earlier job.
        for batch in zip(x.split(32), y.split(32)):
            train_step(*batch)
    checkpoint, model = (model.state_dict(), optimizer.state_dict()), mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    model.load_state_dict(checkpoint[0])
    + optimizer.load_state_dict(checkpoint[1])
    """,
)
def bad_resume(run: RunView) -> Answer:
    tasks = [task for _, task in run.progress.tasks if task.resume.is_known]
    if not tasks and (run.steps[-1] or len(run.history.trace)):
        reason = "The log does not say whether training was resumed."
        return missing.task(run) or NotChecked(reason, "Record the run again.")
    resumes = {task.resume.step: task.resume for task in tasks if task.resume.step}.values()
    for resume in resumes:
        if lost := _weights(run, resume) + _state_and_schedule(run, resume):
            evidence, advice = (" ".join(parts) for parts in zip(*lost, strict=True))
            whose = " of the run before" * resume.is_new_run
            evidence = f"Training resumed after step {resume.step:,}{whose}. {evidence}"
            statistic = "learning_rate" if resume.rates.restarts else "logs/loss"
            step = 1 if resume.is_new_run else resume.step + 1
            return Found(evidence, advice, step, None, statistic, began=step, is_certain=True)
    return next(filter(None, (_gap(run, resume) for resume in resumes)), CLEAR)


def _has_forgotten(resume: Resume) -> bool:
    first, before, after = resume.losses.first, resume.losses.before, resume.losses.after
    return first - before > LEARNT * abs(first) and after - before > GIVEN_BACK * (first - before)


def _has_state(run: RunView) -> bool:
    """Momentum alone is back within a few steps."""
    return run.history.moments[-1].optimizer != "SGD"


def _weights(run: RunView, resume: Resume) -> list[tuple[str, str]]:
    has_forgotten, losses = _has_forgotten(resume), resume.losses
    # A new head with a new optimizer begins a second phase.
    is_meant = resume.is_new_phase or resume.counts_anew
    if resume.weights_back > (NEARER_THE_START if has_forgotten else AT_THE_START):
        if resume.is_new_phase and resume.weights_back <= AT_THE_START:
            return []
        evidence = (
            "Its weights are like those of the run's start, and not those that it had reached."
        )
    elif has_forgotten and resume.reset_layers and not is_meant:
        evidence = (
            f"The weights of {listed(map(run.label, resume.reset_layers), 3)} are like those of "
            "the run's start."
        )
    else:
        return []
    if has_forgotten:
        evidence += f" The loss went from {number(losses.before)} back to {number(losses.after)}."
    advice = run.words(
        keras="Load the weights into the model that is fitted, without skip_mismatch=True.",
        torch="Check that load_state_dict() is called on the model that trains, and reports no "
        "missing keys: strict=False hides a prefix such as module. or _orig_mod.",
        transformers="Check the trainer's warnings for keys that the checkpoint lacks.",
    )
    return [(evidence, advice)]


def _state_and_schedule(run: RunView, resume: Resume) -> list[tuple[str, str]]:
    rates = resume.rates
    is_other_task = math.isfinite(resume.losses.before) and not resume.losses.is_familiar
    if resume.is_new_phase or (is_other_task and not resume.weights_back > NEARER_THE_START):
        return []
    sentences = []
    if resume.counts_anew and _has_state(run) and (rates.carries_on or rates.restarts):
        sentences.append("The optimizer has lost the state of its earlier updates.")
    if rates.restarts:
        before, after = number(rates.before), number(rates.after)
        how = f"went from {before} to {after}, and repeats"
        how = f"falls from {before} as it did in" if before == after else how
        sentences.append(
            f"The schedule began again: the learning rate {how} the run's first steps."
        )
    parts = ["the optimizer's"] * resume.counts_anew + ["the scheduler's"] * rates.restarts
    advice = run.words(
        keras="Resume with keras.models.load_model() or BackupAndRestore, do not compile() again, "
        "and pass initial_epoch= to fit().",
        torch=f"Save {' and '.join(parts)} state_dict() with the weights, and load it after the "
        "optimizer and any scheduler have been made.",
        transformers="Pass resume_from_checkpoint= to train(), with a checkpoint that was saved "
        "without save_only_model=True.",
        lightning="Pass ckpt_path= to trainer.fit(), with a checkpoint that was saved without "
        "save_weights_only=True, and return the scheduler from configure_optimizers().",
    )
    return [(" ".join(sentences), advice)] if sentences else []


def _gap(run: RunView, resume: Resume) -> NotChecked | None:
    where = f"the resume after step {resume.step:,}"
    has_held = math.isfinite(resume.losses.after) and not _has_forgotten(resume)
    if math.isnan(resume.weights_back) and not has_held:
        reason = f"The weights at {where} could not be set against the earlier ones."
        return NotChecked(reason, "Compare the loss before and after it.")
    if resume.is_new_phase or run.history.moments[-1].optimizer == "ByHand":
        return None
    if _has_state(run) and not resume.has_counts:
        reason = f"The optimizer's count of updates is not known on both sides of {where}."
        return NotChecked(reason, "Check by hand that its state was restored.")
    if math.isnan(resume.rates.before):
        reason = f"The trace lacks the learning rate on one side of {where}."
        return NotChecked(reason, "Train with trace=True, the default.")
    return None
