"""The target of one of PyTorch's losses is computed by weights that train, and is not detached.

It is silent on a target from another network, such as a teacher that no optimizer holds. A loss
that is meant to pull two outputs together gets it too.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule


@Rule(
    "Target has a gradient",
    stage="loss",
    scope="task",
    severity="hint",
    picture="",
    framework="torch",
    blames=blame.LOSS,
    example="""
    criterion = nn.MSELoss()
    def train_step(inputs, targets):
        optimizer.zero_grad()
        values = inputs[:, :3] + 0.5 * model(inputs.roll(1, 0))
    +     values = values.detach()
        criterion(model(inputs), values).backward()
        optimizer.step()
    """,
)
def target_has_gradient(run: RunView) -> Answer:
    if not (layer := run.progress.task.loop.target_layer):
        return missing.loop(run, 1) or CLEAR
    evidence = (
        "It gets a gradient through the loss's target, so training also moves the target towards "
        "the prediction."
    )
    advice = "Unless both are meant to move, detach() the target or compute it under no_grad()."
    return Found(evidence, advice, row=run.row_of(layer))
