"""In the latest measurements, a class that is not rare is never predicted, or next to never.

It is silent on over 20 classes, as in a vocabulary, where a common one may never be the likeliest.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import percent
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.summary import NeglectedClass

RARE = 0.02  # With a smaller share of the examples, a class may rightly never be the likeliest.
NEVER = 0.05  # Predictions that are fewer than this share of a class's examples are strays.
MEASUREMENTS = 2  # In so many in a row, it is no passing swing of the model.


@Rule(
    "A class is never predicted",
    stage="loss",
    scope="task",
    severity="hint",
    picture="predictions",
    blames=blame.LOSS_SETTINGS,
    example="""
    y = torch.where(torch.rand(640) < 0.08, 2, x[:, :2].argmax(1))
    + criterion = nn.CrossEntropyLoss(1 / y.bincount())
    """,
)
def ignored_class(run: RunView) -> Answer:
    if gap := missing.loss(run) or missing.time_to_learn(run):
        return gap
    for output in run.progress.latest_outputs:
        seen = [(step, o.neglected) for step, o in run.progress.outputs if o.layer == output.layer]
        seen = [(step, each) for step, each in seen if step and each.among]
        others = [place for place, (_, each) in enumerate(seen) if not _is_ignored(each)]
        if len(streak := seen[max(others, default=-1) + 1 :]) < MEASUREMENTS:
            continue
        found = streak[-1][1]
        given = f"for only {found.predictions:,} in all" if found.predictions else "for none"
        evidence = (
            f"Of {found.among:,} examples, {found.examples:,} "
            f"({percent(found.examples / found.among)}) have the label {found.label}, and the "
            f"model predicts it {given}."
        )
        weights = run.words(
            keras="class_weight= in fit()", torch="the loss's weight= or pos_weight="
        )
        advice = (
            f"If that class matters, weight it with {weights}, draw its examples more often, or "
            "lower the threshold for it. Judge the model by that class's recall."
        )
        return Found(evidence, advice, streak[0][0], run.output_of(output.layer))
    return CLEAR


def _is_ignored(found: NeglectedClass) -> bool:
    return found.examples >= RARE * found.among and found.predictions <= NEVER * found.examples
