"""A layer that was trained before gets gradients that no optimizer uses."""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule


@Rule(
    "Base not frozen",
    stage="loop",
    scope="task",
    severity="hint",
    picture="loop",
    framework="torch",
    blames=blame.OPTIMIZER_SETTINGS,
    example="""
    nn.init.normal_(model[0].weight), nn.init.normal_(model[0].bias)  # As from a checkpoint.
    + model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters(), 0.01)
    """,
)
def unfrozen_base(run: RunView) -> Answer:
    if not (rows := run.not_in_an_optimizer("trained")):
        return missing.loop(run, 1) or CLEAR
    evidence = f"It gets gradients that no optimizer uses.{run.likewise(rows[0], rows)}"
    advice = "If it should not learn, requires_grad=False saves the time and memory for them."
    return Found(evidence, advice, row=rows[0])
