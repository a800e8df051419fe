"""Most units of a ReLU layer, or all of any trained layer, are zero on the whole probe, and it
lasts. It is an error if all are.

It is silent on sparse features of a frozen or pretrained base, and on one-hot codes. It is not
checked on a probe that is too small to tell.
"""

import math

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import BLOCKED, CLEAR, STUCK, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.advice import either, warm_up
from tb_layerstats.diagnosis.evidence.numbers import first, known, last, percent
from tb_layerstats.diagnosis.evidence.run import RECTIFIERS, RunView
from tb_layerstats.diagnosis.rule import Rule

DEAD = 0.9  # Sound ReLU layers often lose half of their units, but not this share.
SPARSE = 1e-3  # A sound unit may be active for no more than this share of its values.
FEWEST_CHANCES = 8  # With fewer values of each unit, even a layer of zeros may be chance.
BATCH_NORM_STEPS = 1000  # Until moving statistics settle, a unit may be dead only in the probe.


@Rule(
    "Dead units",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("dead_fraction",),
    shows="stuck_units",
    causes=STUCK,
    example="""
    - nn.init.constant_(model[0].bias, -5)
    + nn.init.zeros_(model[0].bias)
    """,
)
def dead_units(run: RunView) -> Answer:
    hits, unsure = [], []
    for row in run.activations:
        dead = run.values("dead_fraction", row)
        if not last(dead) >= DEAD:
            continue
        if (start := run.since(dead >= _limit(run, row, _chances(run, row)), dead)) is not None:
            hits.append((start, row))
        elif run.since(dead >= _limit(run, row, np.inf), dead) is not None:
            unsure.append(row)
    if not hits:
        gap = missing.activations(run) or missing.time_to_develop(run)
        return gap or (_too_few_examples(run, unsure[0]) if unsure else CLEAR)
    start, row = min(hits)
    dead = run.values("dead_fraction", row)
    evidence = f"{percent(last(dead))} of its units are zero on every probe example"
    evidence += f", up from {percent(first(dead))} at the start." if start else "."
    evidence += run.likewise(row, [i for _, i in hits if run.layer(i).activation in RECTIFIERS])
    leaky = run.words(keras="leaky_relu or gelu", torch="nn.LeakyReLU or nn.GELU")
    leaky = f"use {leaky}" * (run.layer(row).activation in RECTIFIERS)
    if run.tensors[row].is_output and run.layer(row).activation in RECTIFIERS:
        softplus = run.words(keras="softplus", torch="nn.Softplus")
        advice = f"Give the output no activation, or {softplus} if it must be positive."
        blames = blame.FUNCTION
    elif start:
        advice = either(f"lower {run.the_rate()}", warm_up(run), leaky)
        blames = blame.OPTIMIZER
    else:
        biases = [i for i in run.biases if i < row][-1:]
        has_bias = any(first(run.values("weight_norm", i)) != 0 for i in biases)
        inputs = "check that its inputs are centered and not all zero"
        advice = either("start its bias at zero" * has_bias, inputs, leaky)
        blames = blame.BIAS.of(run.name(biases[0])) | blame.LAYER if has_bias else blame.LAYER
    return Found(
        evidence,
        advice,
        run.steps[start],
        row,
        "dead_fraction",
        severity="error" if last(dead) == 1 else None,
        # A transformer's signal can bypass its units, so their death does not collapse it.
        causes=("stuck_units", *BLOCKED) if start and run.attention else None,
        blames=blames,
    )


def _too_few_examples(run: RunView, row: int) -> NotChecked:
    reason = (
        f"{percent(last(run.values('dead_fraction', row)))} of the units of {run.label(row)} are "
        "zero on the probe, which has too few examples to tell dead units from sparse ones."
    )
    return NotChecked(reason, "Set probe_size=256, and pass that many examples if you give data=.")


def _limit(run: RunView, row: int, chances: float) -> float:
    """The share of dead units from which this output is in trouble."""
    learns = run.follows_a_kernel(row)
    if chances < FEWEST_CHANCES:
        return np.inf
    if run.has_batch_norm and learns:
        feeding = max((i for i in run.kernels if i < row), default=run.kernels[0])
        if last(run.values("grad_norm", feeding)) > 0 and run.steps[-1] < BATCH_NORM_STEPS:
            return np.inf
    if run.layer(row).activation not in RECTIFIERS:
        # Zeros can be by design: one-hot codes, or a branch that starts switched off.
        own = [i for i, t in enumerate(run.tensors) if t.is_kernel and t.layer == run.name(row)]
        is_still_off = bool(own) and not known(run.values("weight_norm", own)).any()
        # A layer may return more than its result, such as attention's unused bias.
        outputs = [i for i in run.activations if run.name(i) == run.name(row)]
        is_extra = row != outputs[0] and first(run.values("dead_fraction", row)) == 1
        return 1 if learns and not (run.untrained or is_still_off or is_extra) else np.inf
    # Sparse outputs, and sparse features of a model trained elsewhere, are no fault.
    dead_before = not run.from_scratch and first(run.values("dead_fraction", row)) >= DEAD
    if dead_before or not learns or run.tensors[row].is_output:
        return 1
    return max(DEAD, (1 - SPARSE) ** chances)  # A small probe wakes few units of a sparse layer.


def _chances(run: RunView, row: int) -> float:
    """How many values each unit gives on the probe; infinite if that is unknown."""
    sizes = run.values("probe_size", row), run.overall("probe_size"), np.array([np.inf])
    tensor = run.tensors[row]
    positions = abs(math.prod(tensor.shape) / (tensor.units or 1))
    return float(next(last(each) for each in sizes if len(known(each))) * positions)
