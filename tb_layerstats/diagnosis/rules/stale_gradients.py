"""No backward pass of the first updates met a cleared gradient, in the whole model or in some of
its layers.

It is silent on accumulation, and on a GAN.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.words import counted, listed

STALE_UPDATES = 3  # A loop may skip the clearing once or twice as it starts.


@Rule(
    "Gradients never cleared",
    stage="loop",
    scope="task",
    severity="error",
    picture="loop",
    framework="torch",
    causes=("nonfinite", "bad_batch", *MISLED),
    blames=blame.BACKWARD,
    example="""
    def train_step(inputs, targets):
    +     optimizer.zero_grad()
        criterion(model(inputs), targets).backward()
        optimizer.step()
    """,
)
def stale_gradients(run: RunView) -> Answer:
    loops = [
        task.loop for _, task in run.progress.tasks if task.loop.stale_updates >= STALE_UPDATES
    ]
    if not loops:
        return missing.loop(run, 2 * STALE_UPDATES + 2) or CLEAR
    count = max(loop.stale_updates for loop in loops)
    if layers := loops[0].stale_layers:
        names = listed(map(run.label, layers), 3)
        evidence = (
            f"Over {counted(count, 'update')} the gradients of {names} were never "
            "cleared, although those of other layers were. Each update used the sum of all earlier "
            "ones."
        )
        advice = "Call zero_grad() on every optimizer, and not on a part of the model."
        return Found(evidence, advice, 0, run.row_of(layers[0]), "grad_norm", is_certain=True)
    evidence = (
        f"Over {counted(count, 'update')} the gradients were never cleared, so each update used "
        "the sum of all earlier gradients."
    )
    advice = "Call optimizer.zero_grad() before each backward pass."
    return Found(evidence, advice, statistic="grad_global_norm", is_certain=True)
