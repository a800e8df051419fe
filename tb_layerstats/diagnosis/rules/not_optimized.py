"""A fresh or unregistered parameter gets gradients and is in no optimizer, or no weight changes in
several backward passes, or the program ends before its optimizer has been put to use.

It is silent on a trained base that is left out, which is the hint `unfrozen_base`, and on a program
that only evaluates, or has loaded weights that need no more training.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import BLOCKED, CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.words import listed

PATIENCE = 4  # The first update may be accumulated over a few backward passes.
PATIENCE_WHILE_LIVE = 32  # A loop that goes on may yet update, or bring in a second optimizer.


@Rule(
    "Not optimized",
    stage="loop",
    scope="task",
    severity="error",
    picture="loop",
    framework="torch",
    causes=("unreached_targets", *BLOCKED),
    blames=blame.OPTIMIZER_SETTINGS,
    example="""
    - optimizer = torch.optim.Adam(model[0].parameters(), 0.01)
    + optimizer = torch.optim.Adam(model.parameters(), 0.01)
    """,
)
def not_optimized(run: RunView) -> Answer:
    loop, patience = run.progress.task.loop, PATIENCE_WHILE_LIVE if run.is_live else PATIENCE
    if loop.idle_backwards >= patience:
        evidence = f"After {loop.idle_backwards:,} backward passes, no weight has changed."
        advice = (
            "Call optimizer.step() after each backward pass, and make the optimizer from this "
            "model's parameters()."
        )
        return Found(evidence, advice, blames=blame.IDLE_OPTIMIZER | blame.BACKWARD)
    if loop.never_trained and run.from_scratch:
        evidence = (
            "An optimizer holds the model's weights, but the program came to its end without one "
            "backward pass into them or one update."
        )
        advice = (
            "Check the conditions around the update, such as a warm-up whose counter never "
            "advances, and that the data is not empty."
        )
        return Found(evidence, advice, severity="warning", blames=blame.NOTHING, picture="")
    if loop.unregistered:
        evidence = (
            f"The model keeps {listed(loop.unregistered, 4)} in a plain list or dict, which "
            "parameters() does not look into. They get gradients, and never learn."
        )
        blames = blame.LAYER.of(loop.unregistered[0])
        return Found(evidence, "Use nn.ModuleList or nn.ModuleDict.", blames=blames)
    rows = run.not_in_an_optimizer("fresh")
    if not rows or run.steps[-1] < patience:
        is_in_doubt = rows or loop.idle_backwards
        return missing.loop(run, patience if is_in_doubt else PATIENCE) or CLEAR
    evidence = (
        "It gets gradients, but no optimizer holds it, so it keeps its first weights."
        f"{run.likewise(rows[0], rows)}"
    )
    advice = (
        "Make the optimizer after the model has all of its layers. If this one should not learn, "
        "set requires_grad=False."
    )
    return Found(evidence, advice, row=rows[0], statistic="weight_norm", picture="layer")
