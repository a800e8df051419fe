"""The validation loss stays well over its lowest, while training's goes on falling."""

import numpy as np

from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import recipe
from tb_layerstats.diagnosis.evidence.advice import either
from tb_layerstats.diagnosis.evidence.numbers import first, known, last, number
from tb_layerstats.diagnosis.evidence.run import LASTING, RunView
from tb_layerstats.diagnosis.rule import Rule

RISEN = 1.1  # The validation loss of a sound run wavers by less than this factor.


@Rule(
    "Overfitting",
    stage="data",
    scope="run",
    severity="hint",
    picture="loss",
    needs=("logs/val_loss",),
    example="""
    x = torch.randn(1280, 8)
    y = (x[:, :3] + torch.randn(1280, 3)).argmax(1)
    validation = x[-640:], y[-640:]
    - x, y, epochs = x[:64], y[:64], 30
    + x, y, epochs = x[:640], y[:640], 4
    """,
)
def overfitting(run: RunView) -> Answer:
    steps, held_out = run.history.logged("logs/val_loss")
    loss = run.overall("logs/loss")
    if len(known(held_out)) <= LASTING or not np.nanmin(held_out) > 0:
        reason = f"Under {LASTING + 1} steps have a validation loss, or it is not positive."
        return NotChecked(reason, "Validate more often.")
    best = int(np.nanargmin(held_out))
    then = first(loss[run.steps >= steps[best]])
    if not ((known(held_out)[-LASTING:] > RISEN * held_out[best]).all() and last(loss) < then):
        return CLEAR
    evidence = (
        f"The validation loss has risen from {number(held_out[best])} to {number(last(held_out))}, "
        "while training's has gone on falling."
    )
    advice = either(
        "stop at about this step",
        "add data or augmentation",
        "add dropout" * (not recipe.has_dropout(run)),
        "add weight decay" * (not recipe.decays_weights(run)),
    )
    return Found(evidence, advice, steps[best], statistic="logs/val_loss")
