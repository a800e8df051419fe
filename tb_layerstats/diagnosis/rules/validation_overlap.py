"""Many of validation's examples are trained on, bit for bit. They are far more than chance would
give, and no other pass of evaluation is free of them.

It is silent on tables with few distinct rows, a graph that is split by masks, inputs that return
with other targets, and examples that are trained on only after their validation. A pass over the
training set is no validation if it is made once, logged as training's, or has a clean one beside
it. The rule cannot see through augmentation.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import percent
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.repeats import FEWEST
from tb_layerstats.task.summary import Overlap

SHARED = 0.2  # Sound data sets have some duplicates, but not this share of validation.
ESTIMATED = 0.5  # A share that is scaled up from a part of a large training set must reach this.
FAR = 3  # A share is far beyond chance, or beyond another pass's, if it is so many times as large.
FEW_ROWS = 32  # A table with fewer distinct rows has to repeat them in validation.
COPIES = 3  # So has one whose rows come so often within validation itself.
WHOLE = 0.9  # With this share of training's examples hashed, nothing needs to be scaled up.

_BY_HAND = "Compare the two sets by hand."
_OBSTACLES = {
    "many": "The model is evaluated from too many places to tell the passes apart.",
    "inputs": "Validation's inputs could not be compared with training's.",
    "rows": "The loss does not score each row of the inputs, so those may be a graph's nodes.",
    "batch": "Validation gets a batch of training's, as a graph that is split by masks does.",
    "blend": "One pass of evaluation holds the training set together with other examples.",
    "training": "The only evaluation that was seen scores the training set itself.",
    "later": "Validation's examples are trained on only afterwards, as in cross-validation.",
    "targets": "Validation has training's inputs, but with other targets.",
}


@Rule(
    "Validation is trained on",
    stage="data",
    scope="task",
    severity="warning",
    picture="overlap",
    blames=blame.VALIDATION,
    example="""
    validation = x[480:], y[480:]
    + x, y = x[:480], y[:480]
    """,
)
def validation_overlap(run: RunView) -> Answer:
    if gap := missing.data(run):
        return gap
    seen = [(step, task.data.overlap) for step, task in run.progress.tasks]
    overlap = seen[-1][1]
    if not overlap.examples:
        return missing.first_validation(run) or _without_validation(run, overlap)
    if not _is_beyond_chance(overlap):
        return _unseen(overlap) or CLEAR
    evidence = (
        f"Of the {overlap.examples:,} examples of validation that were compared, "
        f"{overlap.shared:,} ({percent(overlap.share)}) are among training's, bit for bit."
    )
    if overlap.coverage < WHOLE and overlap.is_coverage_exact and overlap.share < 1:
        evidence += f" Only {overlap.coverage:.1%} of training's were looked at, so more will be."
    scaled = overlap.shared_once / overlap.distinct / overlap.coverage
    is_sure = overlap.is_coverage_exact and overlap.shared_once >= FEWEST
    # One example that is everywhere, such as an empty line, is no leak.
    share = (overlap.shared - overlap.commonest) / (overlap.examples - overlap.commonest)
    if share < SHARED and not (is_sure and scaled >= ESTIMATED):
        return _unseen(overlap) or CLEAR
    evidence += " Its results are better than those on new examples would be."
    where = run.words(
        keras="validation_data= or validation_split=",
        torch="validation's loader",
        transformers="eval_dataset=",
        lightning="val_dataloader()",
    )
    advice = (
        "Drop duplicates and split the data before you oversample or repeat it. Check that "
        f"{where} takes only examples that training does not."
    )
    if overlap.shared == overlap.examples:
        advice = (
            f"Unless this pass is meant to score the training set, check what {where} is made "
            "from. Split the data before you oversample or repeat it."
        )
    step = next(step for step, each in seen if each.shared_distinct >= FEWEST)
    return Found(evidence, advice, step, statistic="logs/val_loss")


def _is_excused(overlap: Overlap) -> bool:
    """Whether the shared examples are a matter of chance, or another pass is free of them."""
    if overlap.shared_distinct < FEWEST:
        return False
    are_few = overlap.training_distinct < FEW_ROWS or overlap.examples >= COPIES * overlap.distinct
    is_chance = overlap.shared_distinct < FAR * overlap.chance * overlap.distinct
    return are_few or is_chance or FAR * overlap.least_share < overlap.share


def _is_beyond_chance(overlap: Overlap) -> bool:
    return overlap.shared_distinct >= FEWEST and not _is_excused(overlap)


def _unseen(overlap: Overlap) -> NotChecked | None:
    """Why a large overlap could have gone unseen, if it could."""
    if _is_excused(overlap):
        return None
    if overlap.may_have_time_first:
        reason = "The inputs may have time on their first axis, which is taken for the examples."
        return NotChecked(reason, _BY_HAND)
    # Where a sample would hold so many more shared examples, it would not have lacked them.
    most = (overlap.shared_once + FEWEST / 2) / overlap.distinct / overlap.coverage
    if overlap.coverage >= WHOLE or most < ESTIMATED:
        return None
    reason = (
        f"Only {overlap.training_distinct:,} of training's examples were compared with "
        f"{overlap.distinct:,} of validation's. They share {overlap.shared_distinct:,}, which "
        "does not tell how many the whole sets share."
    )
    return NotChecked(reason, _BY_HAND)


def _without_validation(run: RunView, overlap: Overlap) -> Answer:
    if overlap.obstacle in _OBSTACLES:
        return NotChecked(_OBSTACLES[overlap.obstacle], _BY_HAND)
    is_unnamed = overlap.obstacle and not (overlap.least_share == 0 or missing.steady_data(run))
    has_results = len(run.history.logged("logs/val_loss")[0])
    if run.progress.task.data.scored_weights.is_copy:
        reason = "Validation scores a copy of the model, whose inputs are not seen."
        return NotChecked(reason, _BY_HAND)
    return missing.validation(run) if is_unnamed or has_results else CLEAR
