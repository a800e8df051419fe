"""Dropout acts although the model is in inference mode.

It is silent on other sampling, such as a VAE's, and where an argument of the call asks for dropout.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import Answer, Found
from tb_layerstats.diagnosis.evidence import experiments
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.outcomes import MOVED


@Rule(
    "Dropout at inference",
    stage="layers",
    scope="task",
    severity="hint",
    picture="dropout",
    example="""
    class Thinned(nn.Module):
        def forward(self, values):
    -         return nn.functional.dropout(values, 0.2)
    +         return nn.functional.dropout(values, 0.2, self.training)
    model.insert(2, Thinned())
    epochs = 2
    """,
)
def random_at_inference(run: RunView) -> Answer:
    outcome = run.progress.task.experiments.dropout
    if outcome.result != MOVED:
        return experiments.not_found(run, outcome, "Predict twice, and compare.")
    how = run.words(
        keras="pass on the training argument of call(), in place of training=True",
        torch="pass training=self.training to a dropout function, give fused attention a "
        "dropout_p of 0 unless self.training, and make each nn.Dropout in __init__",
    )
    where = f", in {run.label(outcome.layer)}" * bool(outcome.layer)
    row = experiments.row_of(run, outcome.layer)
    return Found(
        f"Dropout still acts in inference mode{where}. "
        "So predictions are noisy, and validation looks worse than it is.",
        f"Unless you sample on purpose, {how}.",
        outcome.step,
        row,
        blames=(blame.DROPOUT | blame.FUNCTION).of(outcome.layer),
        picture="" if row is None else None,
    )
