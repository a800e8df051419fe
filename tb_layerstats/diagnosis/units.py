"""Units that carry no signal: dead, saturated, or copies of each other."""

import numpy as np

from tb_layerstats.diagnosis.finding import Finding, Severity
from tb_layerstats.diagnosis.model import Model, first, last, number

DEAD = 0.9
SATURATED_FROM_THE_START, SATURATED_LATER = 0.6, 0.95
SATURATING_DRIVE = 20
SAME_WEIGHTS = 1e-4
_RECTIFIERS = ("relu", "relu6")
_BATCH_NORM_STEPS = 1000
"""Until its moving statistics have settled, a unit can be dead in the probe only."""


def dead_units(model: Model) -> Finding | None:
    """Nine in ten of a rectifier's units are always zero; or all of any layer's, in training."""
    hits = []
    for row in model.activations:
        dead = model.values("dead_fraction", row)
        start = model.since(dead >= _dead_limit(model, row), dead) if last(dead) >= DEAD else None
        if start is not None:
            hits.append((start, row))
    if not hits:
        return None
    start, row = min(hits)
    dead = model.values("dead_fraction", row)
    evidence = f"{_percent(last(dead))} of its units are zero on every probe example"
    if start:
        evidence += f", up from {_percent(first(dead))} at the start."
        advice = "Lower the learning rate or warm it up, or use leaky_relu or gelu."
    else:
        evidence += "."
        advice = (
            "Start its bias at zero, check that its inputs are centered and not all zero, or use "
            "leaky_relu or gelu."
        )
    if model.tensors[row].is_output and model.activation(row) in _RECTIFIERS:
        advice = "Give the output no activation, or softplus if it must be positive."
    evidence += model.likewise(row, [i for _, i in hits if model.activation(i) in _RECTIFIERS])
    severity: Severity = "error" if last(dead) == 1 else "warning"
    return model.finding("dead_units", severity, (row, "dead_fraction"), start, evidence, advice)


def _dead_limit(model: Model, row: int) -> float:
    learns = model.follows_a_kernel(row)
    if model.has_batch_norm and learns:
        feeding = max((i for i in model.kernels if i < row), default=model.kernels[0])
        if last(model.values("grad_norm", feeding)) > 0 and model.steps[-1] < _BATCH_NORM_STEPS:
            return np.inf
    if model.activation(row) not in _RECTIFIERS:
        # Zeros can be by design: one-hot codes, or a branch that starts switched off.
        return 1 if learns and not model.untrained else np.inf
    # Sparse outputs, and sparse features of a model trained elsewhere, are no fault.
    dead_before = not model.from_scratch and first(model.values("dead_fraction", row)) >= DEAD
    inherited = dead_before or not learns
    return 1 if inherited or model.tensors[row].is_output else DEAD


def saturated_units(model: Model) -> Finding | None:
    """A hidden layer starts saturated and stays so, or saturates while the loss stands still.

    Saturation alone is no fault: it is how tanh layers become confident.
    """
    hits = []
    for row in model.activations:
        if model.tensors[row].is_output or model.activation(row) in ("softmax", "relu6"):
            continue
        share = model.values("saturated_fraction", row)
        if not last(share) >= SATURATED_FROM_THE_START:
            continue
        if model.from_scratch and model.since(share >= SATURATED_FROM_THE_START, share) == 0:
            hits.append((0, row))
        elif (
            (start := model.since(share >= SATURATED_LATER, share)) is not None
            and first(share) < SATURATED_FROM_THE_START
            and model.loss_left > 0.9
        ):
            hits.append((start, row))
    if not hits:
        return _saturated_gates(model)
    start, row = min(hits)
    share = model.values("saturated_fraction", row)
    evidence = (
        f"{_percent(last(share))} of its values sit at the ends of its activation's range, where "
        f"almost no gradient passes.{model.likewise(row, [other for _, other in hits])}"
    )
    if start:
        advice = "Lower the learning rate, or normalize what enters the activation."
    elif len({model.name(i) for i in model.kernels if i < row}) <= 1:
        advice = "Scale the model's inputs to about unit variance, or use a smaller initializer."
    else:
        advice = "Use a smaller kernel_initializer, or normalize what enters the activation."
    curve = (row, "saturated_fraction")
    return model.finding("saturated_units", "warning", curve, start, evidence, advice)


def _saturated_gates(model: Model) -> Finding | None:
    """The probe cannot see inside a recurrent cell, but the gradients show how hard it is driven.

    The kernel's gradient is the bias's times the input, so their ratio is about ‖input‖.
    """
    biases = {model.name(row): row for row in model.biases}
    for row in model.kernels if model.from_scratch else ():
        gated = model.kind(row) in ("LSTMCell", "GRUCell") and model.tensors[row].name == "kernel"
        if not gated or (bias := biases.get(model.name(row))) is None:
            continue
        size = model.values("grad_norm", row) / model.values("grad_norm", bias)
        drive = np.where(np.isfinite(size), size, np.nan) * model.values("weight_std", row)
        start = model.since(drive > SATURATING_DRIVE, drive)
        if start is not None and np.isnan(drive[:start]).all():
            evidence = (
                f"To judge by its gradients, values of about {number(first(drive))} enter its "
                "gates. Past 5 a gate is fully open or shut, and almost no gradient passes."
            )
            advice = "Scale its inputs to about unit variance."
            curve = (row, "grad_norm")
            return model.finding("saturated_units", "warning", curve, start, evidence, advice)
    return None


def symmetric_init(model: Model) -> Finding | None:
    """A hidden layer's units start with the same weights, and training does not part them."""
    spread = model.values("unit_spread", model.kernels)
    alike = [row for row, own in zip(model.kernels, spread, strict=True) if own[0] < SAME_WEIGHTS]
    hits = [row for row in alike if model.name(row) not in model.outputs]
    if model.untrained:
        hits = [row for row in hits if _will_stay_alike(model, row, alike)]
    else:
        hits = [row for row in hits if _stayed_alike(model, row)]
    if not hits:
        return None
    row = hits[0]
    tensor = model.tensors[row]
    start = "only zeros" if model.values("weight_norm", row)[0] == 0 else "the same weights"
    evidence = (
        f"All {tensor.shape[-1]:,} units of its {tensor.name} start with {start}"
        f"{'' if model.untrained else ' and are still alike'}, so they act as one."
        f"{model.likewise(row, hits)}"
    )
    advice = "Use a random initializer, such as the default. A constant suits only biases."
    severity: Severity = "warning" if model.untrained and len(alike) == 1 else "error"
    return model.finding("symmetric_init", severity, (row, "unit_spread"), 0, evidence, advice)


def _stayed_alike(model: Model, row: int) -> bool:
    spread = model.values("unit_spread", row)
    return model.since(spread < 100 * SAME_WEIGHTS, spread) == 0


def _will_stay_alike(model: Model, row: int, alike: list[int]) -> bool:
    """One kernel of zeros is a common way to start a branch switched off; gradients part it."""
    if not model.tensors[row].name.endswith("kernel"):
        return False
    if model.values("weight_norm", row)[0] > 0:
        return row != model.kernels[-1]
    if not np.isnan(gradient := model.values("grad_norm", row)[0]):
        return bool(gradient == 0)
    following = next((i for i in model.kernels if i > row), None)
    return model.activation(row) in _RECTIFIERS or following in alike


def _percent(share: float) -> str:
    """Never rounds up to 100%."""
    return f"{np.floor(100 * share + 1e-4):.0f}%"
