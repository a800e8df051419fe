"""The answer is in the input. A model that reads from left to right has each position's own input
as its target, a language model gets every token that it should fill in, or one feature of a table,
or of a window's last step, is the target.

It is silent on autoencoders, denoisers, copy tasks, and labels that a model takes for its own loss.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import experiments, missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.outcomes import MOVED, STILL

COPIED = 0.02  # A model that copies real values gets under this share of the baseline.


@Rule(
    "Label leak",
    stage="data",
    scope="task",
    severity="error",
    picture="alignment",
    causes=MISLED,
    blames=blame.TARGETS,
    example="""
    table = torch.cat([x, y[:, None]], dim=1)
    - x = table[:, 1:]
    + x = table[:, :-1]
    epochs = 3
    """,
)
def label_leak(run: RunView) -> Answer:
    if gap := missing.targets(run):
        return gap
    return _feature(run) or _sequence(run) or CLEAR


def _feature(run: RunView) -> Found | None:
    targets = run.progress.task.targets
    if not (column := targets.column).examples:
        return None
    seen = f"In all {column.examples:,} examples that were compared, the target is"
    if column.is_last_step:
        feature = f"feature {column.place} of " * bool(column.place)
        evidence = f"{seen} {feature}the input's last step, so the model has only to copy it."
        advice = "End each window one step before its target."
    elif column.name:
        evidence = f"{seen} the input {column.name}, so the model has only to copy it."
        advice = "Drop that input from the features."
    else:
        evidence = (
            f"{seen} column {column.place} of the input, counted from 0, so the model has only to "
            "copy it."
        )
        advice = "Drop that column from the features, or end each window before its target."
    return Found(evidence, advice, is_certain=targets.is_complete, blames=blame.INPUTS)


def _sequence(run: RunView) -> Found | NotChecked | None:
    task = run.progress.task
    shifts, outcome = task.targets.shifts, task.experiments.own_input
    if shifts.is_next or not shifts.same:
        return None
    if shifts.is_inexact:
        return missing.EXACT_TARGETS
    if shifts.same == "values" and not _could_copy(run):
        return None
    if not shifts.is_declared and outcome.result != MOVED:
        reason = "The targets are the inputs, as in an autoencoder, and the model was not asked."
        reason = f"{reason} {experiments.why_unknown(run, outcome)}".strip()
        unasked = NotChecked(reason, "Check the shift by hand.")
        return None if outcome.result == STILL else unasked
    if shifts.same == "values" and not run.progress.share < COPIED:
        reason = "The targets are the inputs, and the model has not learnt to copy them."
        return NotChecked(reason, "Unless it is a denoiser, shift the targets by one step.")
    evidence = (
        "Each target that the loss counts is the input at its own position, which the output "
        "there reads. The model learns to copy, and its loss says nothing."
    )
    advice = (
        "Shift the targets: give the model sequence[:, :-1], and the loss sequence[:, 1:]. A "
        "decoder's input begins with a start token."
    )
    if shifts.is_declared:
        advice = run.words(
            keras="Replace most of the tokens that the sample weights choose with a mask token, "
            "in the inputs, and give the loss a copy from before that.",
            torch=f"{advice} With Transformers, pass labels= and use the model's own loss, and "
            "leave decoder_input_ids out. For a masked language model, mask the inputs.",
        )
    is_certain = task.targets.are_shifts_settled and shifts.same == "tokens"
    return Found(evidence, advice, is_certain=is_certain)


def _could_copy(run: RunView) -> bool:
    """An autoencoder has a layer that is no wider than its input."""
    features = run.progress.task.targets.shifts.features
    hidden = (row for row in run.activations if row < max(run.kernels, default=0))
    return all(run.tensors[row].units > features for row in hidden)
