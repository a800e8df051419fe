"""The loss broadcasts outputs against targets: it stays the same when the outputs change places, or
several outputs share one target, or one output has several.

It is silent on quantiles, on a loss between two distributions, and on one that is infinite or
constant on the trial's values.
"""

import math
from dataclasses import replace

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule


@Rule(
    "Shapes broadcast",
    stage="loss",
    scope="task",
    severity="error",
    picture="shapes",
    causes=MISLED,
    example="""
    model[-1], criterion = nn.Linear(32, 1), nn.MSELoss()
    - y = x.mean(1)
    + y = x.mean(1, keepdim=True)
    """,
)
def shape_mismatch(run: RunView) -> Answer:
    hits = [(step, output) for step, output in run.progress.outputs if output.broadcasts]
    if not hits:
        return missing.loss(run) or CLEAR
    step, output = hits[0]
    outputs, targets = (
        f"({', '.join(['n', *map(str, shape)])}{',' * (not shape)})"
        for shape in (output.output_shape, output.target_shape)
    )
    evidence = (
        f"Its outputs have the shape {outputs} and the targets {targets}, and {output.loss_name} "
        "broadcasts one against the other."
    )
    surplus = math.prod(output.output_shape) - math.prod(output.target_shape)
    if outputs == targets:
        evidence = (
            f"{output.loss_name} stays the same when the examples' outputs change places. So it "
            "compares them with targets that are not their own."
        )
        advice = "Look in the loss for a slice or a sum that drops an axis of only one of the two."
    elif not surplus:
        evidence += (
            " So outputs are compared with targets that are not their own, and the model learns "
            "only their mean."
        )
        reshape = run.words(
            keras="ops.reshape(y_true, ops.shape(y_pred))",
            torch="criterion(output, target.view_as(output))",
        )
        advice = f"Give both the same shape in the loss, as with {reshape}."
    else:
        several = "outputs share one target" if surplus > 0 else "targets share one output"
        evidence += f" So several {several}."
        advice = "Give the model one output for each target."
    row = run.output_of(output.layer)
    began, blames = run.progress.loss_began, blame.LOSS.of(output.loss_name)
    found = Found(evidence, advice, step, row, began=began, is_certain=True, blames=blames)
    # Equal shapes show nothing, and the log holds no numbers of the trial.
    return replace(found, picture="") if outputs == targets else found
