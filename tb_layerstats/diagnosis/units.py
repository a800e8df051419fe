"""Units that carry no signal: dead, saturated, or copies of each other."""

import math

import numpy as np

from tb_layerstats.diagnosis.finding import Severity, Trouble
from tb_layerstats.diagnosis.model import Model, first, known, last, number

DEAD = 0.9
SATURATED_FROM_THE_START, SATURATED_LATER = 0.6, 0.95
SATURATING_DRIVE = 20
SAME_WEIGHTS = 1e-4
_RECTIFIERS = ("relu", "relu6")
_SPARSE = 1e-3
"""A healthy layer may use no more than this share of its units at a time."""
_FEWEST_CHANCES = 8
_BATCH_NORM_STEPS = 1000
"""Until batch normalization's moving statistics settle, a unit may be dead only in the probe."""


def dead_units(model: Model) -> Trouble | None:
    """Nine in ten units of a rectifier, or all units of any trained layer, are always zero."""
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
    evidence = f"{percent(last(dead))} of its units are zero on every probe example"
    evidence += f", up from {percent(first(dead))} at the start." if start else "."
    leaky, softplus = model.term("leaky_relu or gelu"), model.term("softplus")
    if model.tensors[row].is_output and model.layer(row).activation in _RECTIFIERS:
        advice = f"Give the output no activation, or {softplus} if it must be positive."
    elif start:
        advice = f"Lower the learning rate or warm it up, or use {leaky}."
    else:
        advice = (
            "Start its bias at zero, check that its inputs are centered and not all zero, or use "
            f"{leaky}."
        )
    rectifiers = [i for _, i in hits if model.layer(i).activation in _RECTIFIERS]
    evidence += model.likewise(row, rectifiers)
    severity: Severity = "error" if last(dead) == 1 else "warning"
    return Trouble(row, "dead_fraction", model.steps[start], evidence, advice, severity)


def _dead_limit(model: Model, row: int) -> float:
    """The share of dead units from which this output is in trouble."""
    learns, chances = model.follows_a_kernel(row), _chances(model, row)
    if chances < _FEWEST_CHANCES:
        return np.inf
    if model.has_batch_norm and learns:
        feeding = max((i for i in model.kernels if i < row), default=model.kernels[0])
        if last(model.values("grad_norm", feeding)) > 0 and model.steps[-1] < _BATCH_NORM_STEPS:
            return np.inf
    if model.layer(row).activation not in _RECTIFIERS:
        # Zeros can be by design: one-hot codes, or a branch that starts switched off.
        return 1 if learns and not model.untrained else np.inf
    # Sparse outputs, and sparse features of a model trained elsewhere, are no fault.
    dead_before = not model.from_scratch and first(model.values("dead_fraction", row)) >= DEAD
    inherited = dead_before or not learns
    if inherited or model.tensors[row].is_output:
        return 1
    return max(DEAD, (1 - _SPARSE) ** chances)  # A small probe wakes few units of a sparse layer.


def _chances(model: Model, row: int) -> float:
    """How many values each unit gives on the probe; infinite if that is unknown."""
    sizes = model.values("probe_size", row), model.overall("probe_size"), np.array([np.inf])
    tensor = model.tensors[row]
    positions = abs(math.prod(tensor.shape) / (tensor.units or 1))
    return float(next(last(each) for each in sizes if len(known(each))) * positions)


def saturated_units(model: Model) -> Trouble | None:
    """A hidden layer starts saturated and stays so, or saturates while the loss stands still.

    Saturation alone is no fault: it is how tanh layers become confident.
    """
    hits = []
    for row in model.activations:
        if model.tensors[row].is_output or model.layer(row).activation in ("softmax", "relu6"):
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
        f"{percent(last(share))} of its values sit at the ends of its activation's range, where "
        f"almost no gradient passes.{model.likewise(row, [other for _, other in hits])}"
    )
    if start:
        advice = "Lower the learning rate, or normalize what enters the activation."
    elif len({model.name(i) for i in model.kernels if i < row}) <= 1:
        advice = "Scale the model's inputs to about unit variance, or use a smaller initializer."
    else:
        initializer = model.term("kernel_initializer")
        advice = f"Use a smaller {initializer}, or normalize what enters the activation."
    return Trouble(row, "saturated_fraction", model.steps[start], evidence, advice)


def _saturated_gates(model: Model) -> Trouble | None:
    """The probe cannot see inside a recurrent cell, but the gradients show how hard it is driven.

    The kernel's gradient is the bias's times the input, so their ratio is about ‖input‖.
    A layer that stacks several cells has a bias for each, and the first meets the input.
    """
    biases = {model.name(row): row for row in reversed(model.biases)}
    for row in model.kernels if model.from_scratch else ():
        gated = model.layer(row).family == "gated_cell" and model.tensors[row].is_main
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
            return Trouble(row, "grad_norm", model.steps[start], evidence, advice)
    return None


def symmetric_init(model: Model) -> Trouble | None:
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
        f"All {tensor.units:,} units of its {tensor.name} start with {start}"
        f"{'' if model.untrained else ' and are still alike'}, so they act as one."
        f"{model.likewise(row, hits)}"
    )
    advice = "Use a random initializer, such as the default. A constant suits only biases."
    severity: Severity = "warning" if model.untrained and len(alike) == 1 else "error"
    return Trouble(row, "unit_spread", model.steps[0], evidence, advice, severity)


def _stayed_alike(model: Model, row: int) -> bool:
    spread = model.values("unit_spread", row)
    return model.since(spread < 100 * SAME_WEIGHTS, spread) == 0


def _will_stay_alike(model: Model, row: int, alike: list[int]) -> bool:
    """A lone kernel of zeros often starts a branch switched off, and gradients part its units."""
    if model.tensors[row].purpose not in ("matrix", "recurrent"):
        return False
    if model.values("weight_norm", row)[0] > 0:
        return row != model.kernels[-1]
    if not np.isnan(gradient := model.values("grad_norm", row)[0]):
        return bool(gradient == 0)
    following = next((i for i in model.kernels if i > row), None)
    return model.layer(row).activation in _RECTIFIERS or following in alike


def percent(share: float) -> str:
    """Rounds down, so that only all of the units make 100%."""
    return f"{np.floor(100 * share + 1e-4):.0f}%"
