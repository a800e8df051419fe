"""In the trace, the loss leaps and does not come back. Without a loss, the gradient's norm stays a
thousand times higher. It is an error if most of what was learnt is lost.

It is silent where `spike` is, and on a norm that settles at a new height.
"""

from dataclasses import replace

from tb_layerstats.diagnosis.answer import CLEAR, STUCK, Answer
from tb_layerstats.diagnosis.evidence import leaps
from tb_layerstats.diagnosis.evidence.advice import resume
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule


@Rule(
    "Training diverged",
    stage="optimizer",
    scope="trace",
    severity="warning",
    picture="steps",
    needs=("loss", "grad_global_norm"),
    shows="leap",
    causes=("large_updates", *STUCK),
    example="""
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    - schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5], gamma=1000)
    + schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5], gamma=0.1)
    """,
)
def diverged(run: RunView) -> Answer:
    if not (episode := next((each for each in leaps.alarming(run) if each.has_diverged), None)):
        return leaps.unjudged(run) or CLEAR
    found = leaps.found(run, episode)
    advice = f"{found.advice} {resume(run, episode.step)}"
    return replace(found, advice=advice, severity="error" if episode.is_lost else None)
