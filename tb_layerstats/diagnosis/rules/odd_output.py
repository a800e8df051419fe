"""The output trains, but does not suit the loss: sigmoids under a loss for one of several classes,
a softmax under a binary loss, a bounded or rectified score where a raw one belongs, or an
activation that the framework has to undo.

It is silent where `output_mismatch` finds harm.
"""

from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.diagnosis.rules.output_mismatch import (
    ending_of,
    output_mismatch,
    relu_before_softmax,
)
from tb_layerstats.task.losses import BOUNDS
from tb_layerstats.task.summary import OutputSummary


@Rule(
    "Odd output",
    stage="loss",
    scope="task",
    severity="hint",
    picture="outputs",
    example="""
    - model.append(nn.Tanh())
    + # nn.CrossEntropyLoss takes the raw scores.
    epochs = 2
    """,
)
def odd_output(run: RunView) -> Answer:
    if isinstance(output_mismatch.check(run), Found):
        return NotChecked("The output has a graver fault.", "Mend that first.")
    for output in run.progress.latest_outputs:
        if words := _oddity(run, output):
            relu = relu_before_softmax(run, output) if "last relu" in words[1] else None
            blames = ending_of(run, output, relu)
            return Found(*words, row=run.output_of(output.layer), blames=blames)
    return missing.loss(run) or CLEAR


def _oddity(run: RunView, output: OutputSummary) -> tuple[str, str] | None:
    loss, gives, expects = output.loss_name, output.gives, output.expects
    takes_scores = expects in ("softmax_logits", "sigmoid_logits")
    if expects == "probabilities" and gives in ("sigmoid", "hard_sigmoid"):
        evidence = (
            f"It ends in a {gives} for each unit, and {loss} picks one of several classes. So the "
            "outputs do not sum to 1, and are not the classes' probabilities."
        )
        return evidence, "End it in a softmax."
    if expects == "probability" and gives == "softmax" and output.output_shape[-1:] > (2,):
        evidence = (
            f"Its softmax picks one of several classes, and {loss} judges each on its own. So the "
            "loss looks lower than it is, as does an accuracy that follows it."
        )
        other = run.words(
            keras="categorical_crossentropy", torch="nn.CrossEntropyLoss on the raw scores"
        )
        return evidence, f"Use {other}."
    if takes_scores and output.is_forgiven and gives in ("softmax", "sigmoid"):
        evidence = (
            f"It ends in a {gives}, and {loss} takes raw scores. That trains only because Keras, "
            "on TensorFlow, finds the scores behind it."
        )
        return evidence, f"Remove the {gives}, or tell the loss that it gets probabilities."
    if takes_scores and gives in BOUNDS and gives != "log_softmax":
        evidence = (
            f"It ends in a {gives}, and {loss} takes raw scores. A bound on them limits how sure "
            "the model can be, or stops their gradient."
        )
        return evidence, f"Remove the {gives}, unless the scores are scaled up after it."
    if relu_before_softmax(run, output) is not None:
        evidence = f"A relu comes just before its {gives}, so a score under 0 gets no gradient."
        return evidence, "Remove the last relu."
    return None
