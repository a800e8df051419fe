"""A fresh hidden layer starts saturated and stays so, or a layer saturates while the loss stands.
Or a fresh LSTM's or GRU's gates get huge inputs throughout.

It is silent on outputs, a softmax, and layers that saturate as they learn, which is how tanh layers
become confident.
"""

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import BLOCKED, CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.advice import either, scale_the_inputs
from tb_layerstats.diagnosis.evidence.numbers import first, last, number, percent
from tb_layerstats.diagnosis.evidence.run import LOSS_STANDS, RunView
from tb_layerstats.diagnosis.rule import Rule

FROM_THE_START = 0.6  # A sound initializer leaves a far smaller share of values saturated.
LATER = 0.95  # A layer that learns may saturate too, but it leaves more of its values free.
HUGE_DRIVE = 20  # Past 5, a gate is fully open or shut. This leaves room for a rough estimate.


@Rule(
    "Saturated units",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("saturated_fraction", "grad_norm"),
    shows="stuck_units",
    causes=("collapse", *BLOCKED),
    blames=blame.CALL,
    example="""
    model = mlp(depth=2, activation=nn.Tanh)
    - nn.init.normal_(model[2].weight, std=10)
    + nn.init.xavier_normal_(model[2].weight)
    """,
)
def saturated_units(run: RunView) -> Answer:
    hits = [(start, row) for row in run.activations if (start := _since(run, row)) is not None]
    if not hits:
        has_gates = any(run.layer(row).family == "gated_cell" for row in run.kernels)
        gates = (_saturated_gates(run) or missing.gradients(run)) if has_gates else None
        return gates or missing.activations(run) or missing.time_to_develop(run) or CLEAR
    start, row = min(hits)
    evidence = (
        f"{percent(last(run.values('saturated_fraction', row)))} of its values sit at the ends of "
        "its activation's range, where almost no gradient passes."
        f"{run.likewise(row, [other for _, other in hits])}"
    )
    if start:
        advice = f"Lower {run.the_rate()}, or normalize what enters the activation."
    elif len({run.name(i) for i in run.kernels if i < row}) <= 1:
        advice = either(scale_the_inputs(run), "use a smaller initializer")
    else:
        initializer = run.words(keras="kernel_initializer", torch="gain in nn.init")
        advice = f"Use a smaller {initializer}, or normalize what enters the activation."
    feeding = max((i for i in run.kernels if i < row), default=row)
    blames = blame.OPTIMIZER if start else blame.INITIALIZER.of(run.name(feeding))
    return Found(evidence, advice, run.steps[start], row, "saturated_fraction", blames=blames)


def _since(run: RunView, row: int) -> int | None:
    if run.tensors[row].is_output or run.layer(row).activation in ("softmax", "relu6"):
        return None
    share = run.values("saturated_fraction", row)
    if not last(share) >= FROM_THE_START:
        return None
    if run.from_scratch and run.since(share >= FROM_THE_START, share) == 0:
        return 0
    if first(share) < FROM_THE_START and run.loss_left > LOSS_STANDS:
        return run.since(share >= LATER, share)
    return None


def _saturated_gates(run: RunView) -> Found | None:
    """The probe cannot see inside a recurrent cell, but the gradients show how hard it is driven.

    The kernel's gradient is the bias's times the input, so their ratio is about ‖input‖.
    A layer that stacks several cells has a bias for each, and the first meets the input.
    """
    biases = {run.name(row): row for row in reversed(run.biases)}
    for row in run.kernels if run.from_scratch else ():
        gated = run.layer(row).family == "gated_cell" and run.tensors[row].is_main
        if not gated or (bias := biases.get(run.name(row))) is None:
            continue
        size = run.values("grad_norm", row) / run.values("grad_norm", bias)
        drive = np.where(np.isfinite(size), size, np.nan) * run.values("weight_std", row)
        start = run.since(drive > HUGE_DRIVE, drive)
        if start is not None and np.isnan(drive[:start]).all():
            evidence = (
                f"To judge by its gradients, values of about {number(first(drive))} enter its "
                "gates. Past 5 a gate is fully open or shut, and almost no gradient passes."
            )
            advice = "Scale its inputs to about unit variance."
            return Found(evidence, advice, run.steps[start], row, "grad_norm", began=0)
    return None
