"""A trainable variable gets no gradient. Or a kernel's is exactly zero in every measurement, while
a later layer's is not.

It is silent on frozen layers, and on a head or scale of zeros that blocks only the first step.
"""

import numpy as np

from tb_layerstats.diagnosis.answer import BLOCKED, CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import largest
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule


@Rule(
    "No gradient",
    stage="layers",
    scope="model",
    severity="warning",
    needs=("grad_norm",),
    shows="zero_gradient",
    causes=BLOCKED,
    example="""
    - model[1].register_forward_hook(lambda layer, inputs, output: output.round())
    + # Rounding has no slope, so it belongs after training.
    """,
)
def no_gradient(run: RunView) -> Answer:
    return _disconnected(run) or _zero(run) or missing.gradients(run) or CLEAR


def _disconnected(run: RunView) -> Found | None:
    """The optimizer is handed a variable, but no gradient for it."""
    hits = [row for row in run.weights if run.tensors[row].disconnected]
    if not hits:
        return None
    # The cut lies just after the deepest such layer.
    row = next(i for i in hits if run.name(i) == run.name(hits[-1]))
    key = run.tensors[row].key
    step = next(
        record.moment.step
        for record in run.history.records
        if any(tensor.disconnected and tensor.key == key for tensor in record.layout.tensors)
    )
    evidence = (
        f"Its {run.tensors[row].name} is trainable, but the loss does not depend on it in a way "
        f"that has a gradient.{run.likewise(row, hits[::-1])}"
    )
    cut = run.words(keras="a stop_gradient", torch="a detach(), a torch.no_grad()")
    freeze = run.words(keras="trainable=False", torch="requires_grad=False")
    advice = (
        f"Look just after this layer for {cut}, a cast to integers or an output that no loss "
        f"uses. If it should not learn, set {freeze}."
    )
    if len(hits) == len(run.weights):
        evidence = "No weight had a gradient when the optimizer made its update."
        advice = run.words(
            keras=advice,
            torch="Call zero_grad(), backward() and step() in that order. If you do, look between "
            "the model and the loss for a detach(), a torch.no_grad(), an argmax or a new tensor.",
        )
    return Found(evidence, advice, step, row, "weight_norm", is_root=True, severity="error")


def _zero(run: RunView) -> Found | None:
    sizes = np.fmax(*(run.values(s, run.kernels) for s in ("grad_norm", "grad_mean_norm")))
    peaks = dict(zip(run.kernels, largest(sizes.T), strict=True))
    flowing = [row for row, peak in peaks.items() if peak > 0]
    hits = [row for row, peak in peaks.items() if peak == 0 and flowing and row < flowing[-1]]
    if not hits or run.is_still_switched_off:
        return None
    row = hits[-1]
    size = run.values("grad_norm", row)
    if (start := run.since(size == 0, size)) is None:
        return None
    evidence = (
        f"The gradient of its {run.tensors[row].name} is exactly zero in every measurement, "
        f"while later layers have one.{run.likewise(row, hits[::-1])}"
    )
    advice = (
        "Look just after this layer for a step function such as sign or round, or a product with "
        "zero, and check that its input is not all zeros."
    )
    return Found(evidence, advice, run.steps[start], row, "grad_norm")
