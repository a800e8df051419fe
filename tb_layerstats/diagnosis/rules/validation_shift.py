"""Validation has labels that training lacks, or one label only; or its inputs are in other units;
or its inputs or targets differ less, and its loss stays far over training's.

It is silent on augmentation and oversampling.
"""

from dataclasses import replace

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import known, label, number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.privacy import RARE
from tb_layerstats.task.summary import Stream

FEWEST_EXAMPLES = 32  # With fewer, means and shares are too uncertain to compare.
UNSEEN = 0.2  # A few rare classes may be missing from training's first batches, but not this share.
IGNORED = "-100"  # It marks padding, which packed batches of training do not have.
DOMINANT = 0.7  # A label with such a share of training may be all that validation has by chance.
SORTED = 0.6  # Where labels repeat so often, training's first batches do not show all classes.
OTHER_UNITS = 10  # A series in time drifts, but not by this factor in both size and deviation.
WIDER = 2.5  # Deviations that differ by this factor are suspect, if validation does worse.
SHIFT, WIDER_IF_SHIFTED = 0.5, 1.5  # So is a lesser factor, with means so many deviations apart.
WORSE = 2  # Validation does worse if its best loss is so many times training's last.


@Rule(
    "Validation differs",
    stage="data",
    scope="task",
    severity="error",
    picture="validation",
    blames=blame.VALIDATION,
    example="""
    held_out = torch.randn(640, 8)
    - validation = 255 * held_out, held_out[:, :3].argmax(1)
    + validation = held_out, held_out[:, :3].argmax(1)
    """,
)
def validation_shift(run: RunView) -> Answer:
    pairs = [
        (step, task.training, task.validation)
        for step, task in run.progress.tasks
        if min(task.training.examples, task.validation.examples) >= FEWEST_EXAMPLES
    ]
    if not pairs:
        reason = f"Under {FEWEST_EXAMPLES} examples of validation were seen."
        gap = missing.validation(run)
        if any(task.validation.examples for _, task in run.progress.tasks):
            gap = replace(gap, reason=reason)
        return missing.task(run) or gap
    seen = [
        replace(found, step=step, statistic="logs/val_loss")
        for step, ours, theirs in pairs
        for found in (_other_classes(run, ours, theirs), *_other_scales(ours, theirs))
        if found
    ]
    if not seen:
        return CLEAR
    if certain := next((found for found in seen if found.is_certain), None):
        return certain
    loss, held_out = (known(run.history.logged(f"logs/{n}")[1]) for n in ("loss", "val_loss"))
    if not (len(loss) and len(held_out)):
        reason = "Validation's data differs a little, and no loss shows whether that does harm."
        return NotChecked(reason, "Log the losses of training and of validation.")
    if held_out.min() < WORSE * abs(loss[-1]):
        return CLEAR
    # Validation's loss may yet follow training's down.
    return (missing.time_to_learn(run) if run.is_live else None) or seen[0]


def _other_classes(run: RunView, ours: Stream, theirs: Stream) -> Found | None:
    if not (ours.classes and theirs.classes and theirs.is_whole):
        return None
    if not ours.is_whole and (ours.repeats > SORTED or len(ours.classes) == 1):
        return None
    unseen = {name: share for name, share in theirs.classes.items() if name not in ours.classes}
    unseen.pop(IGNORED, None)
    commonest, share = max(theirs.classes.items(), key=lambda pair: pair[1])
    if sum(unseen.values()) > UNSEEN:
        names = ", ".join([name for name in unseen if not name.startswith(RARE)][:8])
        evidence = (
            f"{sum(unseen.values()):.0%} of validation's examples have labels that training was "
            f"not seen to have{': ' * bool(names)}{names}."
        )
    elif share == 1 and ours.classes[commonest] < DOMINANT:
        evidence = (
            f"All of validation's examples have {label(commonest)}, but only "
            f"{ours.classes[commonest]:.0%} of training's."
        )
    else:
        return None
    advice = run.words(
        keras="Shuffle the arrays before validation_split, which takes their end.",
        torch="Split with random_split.",
        transformers="Split with the dataset's train_test_split().",
    )
    return Found(evidence, advice, is_certain=True, picture="classes")


def _other_scales(ours: Stream, theirs: Stream) -> list[Found]:
    """The differences of scale. One that is not certain counts only if validation does worse."""
    compared, found = {}, []
    if not (ours.has_integer_inputs and theirs.has_integer_inputs):
        compared["inputs"] = ours.inputs, theirs.inputs
    if not (ours.classes or theirs.classes or ours.is_sorted):
        compared["targets"] = ours.targets, theirs.targets
    for what, (one, other) in compared.items():
        if not (one.std > 0 and other.std > 0):
            continue
        ratio = max(one.size / other.size, other.size / one.size)
        spread = max(one.std / other.std, other.std / one.std)
        is_shifted = abs(one.mean - other.mean) > SHIFT * one.std
        is_wider = what == "inputs" and spread > (WIDER_IF_SHIFTED if is_shifted else WIDER)
        if ratio > OTHER_UNITS or is_wider:
            evidence = (
                f"Validation's {what} have a mean of {number(other.mean)} and a deviation of "
                f"{number(other.std)}; training's {number(one.mean)} and {number(one.std)}."
            )
            advice = f"Prepare validation's {what} exactly as training's, with the same scaler."
            is_certain = what == "inputs" and min(ratio, spread) > OTHER_UNITS
            found.append(Found(evidence, advice, is_certain=is_certain))
    return found
