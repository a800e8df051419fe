"""Steps keep moving one kernel far less than most others, although it has a gradient."""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import last, median, number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

SLOW = 0.01  # Sound layers differ by less than this factor in how far a step moves them.


@Rule(
    "Slow layer",
    stage="optimizer",
    scope="run",
    severity="hint",
    picture="layer",
    needs=("update_ratio",),
    blames=blame.OPTIMIZER,
    example="""
    model = mlp(depth=3)
    optimizer = torch.optim.Adam(model[2:].parameters(), 0.01)
    - optimizer.add_param_group({"params": model[0].parameters(), "lr": 1e-6})
    + optimizer.add_param_group({"params": model[0].parameters()})
    """,
)
def slow_layer(run: RunView) -> Answer:
    if len(rows := run.dense_kernels) < 3:
        return CLEAR
    ratios = run.values("update_ratio", rows)
    for row, share in zip(rows, ratios / median(ratios), strict=True):
        start = run.since(share < SLOW, share)
        if start is not None and last(run.values("grad_mean_norm", row)) != 0:
            factor = number(1 / max(last(share), 1e-30))
            evidence = f"A step moves it {factor} times less than most layers."
            advice = "Check the scale of its first weights, and its learning rate."
            return Found(evidence, advice, run.steps[start], row, "update_ratio")
    return missing.updates(run, 1) or CLEAR
