"""The last hidden layer and the widest outputs are nearly the same for every example, and it
lasts or has given way to no lower loss. Or a penalty has shrunk the kernels, and nothing was
learnt.

It is silent on a constant head or branch, targets with a large mean that the model learns, and
batch normalization whose moving statistics lag.
"""

import math
from dataclasses import replace

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import BLOCKED, CLEAR, STALLED, STUCK, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing, recipe
from tb_layerstats.diagnosis.evidence.advice import (
    either,
    mask_the_padding,
    normalize_first,
    scale_the_inputs,
    warm_up,
)
from tb_layerstats.diagnosis.evidence.numbers import first, largest, last, median, number
from tb_layerstats.diagnosis.evidence.progress import ENOUGH_STEPS, UNLEARNT
from tb_layerstats.diagnosis.evidence.run import LOSS_STANDS, RunView
from tb_layerstats.diagnosis.rule import Rule

NO_SPREAD = 1e-6  # An `activation_spread` under this is little more than rounding.
FAINT, FALL = 1e-3, 100  # So faint a spread counts in a model that once had so many times as much.
WIDER = 8  # An output with so many times fewer values than another is a side output.
LEARNT = 0.1  # With less than this share of the first loss left, the spread fell as it learnt.
STIRRING = 0.1  # Under this share of its peak spread, a model has recovered only if its loss falls.
FAINT_PULL = 1e-3  # Where training's own pass is flat, the first ‖g‖·‖W‖ is this share of the last.
SHRUNK, FADED = 0.1, 0.05  # A penalty leaves these shares of a kernel's norm and of the spread.
SQUEEZED = 1 / 3  # Only a penalty takes most kernels to this share of their norm in 200 steps.
HARDLY_LEARNT = 0.9  # This is the loss as a share of the baseline.


@Rule(
    "Collapsed",
    stage="layers",
    scope="model",
    severity="error",
    picture="layer",
    needs=("activation_spread",),
    shows="collapse",
    causes=BLOCKED,
    example="""
    - optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1)
    + optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-4)
    """,
)
def collapsed(run: RunView) -> Answer:
    if answer := _shrunk_away(run) or _flat(run) or missing.activations(run):
        return answer
    if not np.isnan(run.values("activation_spread", run.outputs)).all():
        return (
            missing.measurements(run, "activation_spread", "spreads across examples", "")
            or missing.time_to_develop(run)
            or CLEAR
        )
    reason = "The log does not say how much the model's output varies across examples."
    cure = "Include the output layer, and give the probe several examples of one shape."
    return missing.finite_values(run) or NotChecked(reason, cure)


def _flat(run: RunView) -> Found | None:
    spread = run.values("activation_spread")
    rows = [row for row in run.activations if not np.isnan(spread[row, -1])]
    outputs = [row for row in rows if run.tensors[row].is_output]
    # A narrow output beside them may be a term of the loss, such as a divergence.
    widths = {row: abs(math.prod(run.tensors[row].shape)) for row in outputs}
    outputs = [row for row in outputs if WIDER * widths[row] > max(widths.values())]
    # The outputs alone would show a head that starts at zero, or has learnt a rare class's rate.
    hidden = [row for row in rows if outputs and row < min([outputs[-1], *run.kernels[-1:]])]
    if not hidden or not run.kernels:
        return None
    ends = largest(spread[[hidden[-1], *outputs]])
    peak = np.fmax.accumulate(ends)
    flat = (ends < NO_SPREAD) | (ends < np.fmin(FAINT, peak / FALL))
    if not flat.any():
        return None
    end = int(np.flatnonzero(flat)[-1])
    start = run.since(flat[: end + 1], ends[: end + 1])
    if start is None or (end + 1 < len(ends) and _has_recovered(run, ends / peak, end)):
        return None
    fell = bool(peak[start] >= FAINT)
    if run.loss_left < (LEARNT if fell else LOSS_STANDS) or _is_flat_only_in_the_probe(run):
        return None
    alive = [row for row in rows if row < hidden[-1] and spread[row, end] >= FAINT]
    row = next(row for row in rows if not alive or row > alive[-1])
    # An attention layer stands for its projections.
    row = next((i for i in run.attention if run.is_inside(row, i) and spread[i, end] < FAINT), row)
    evidence = (
        "From this layer on, the output hardly depends on the input. The share of it that varies "
        f"across examples is {number(spread[row, end])} here, and {number(ends[end])} at the "
        f"model's end{f', down from {number(peak[start])}' if fell else ''}."
    )
    if end + 1 < len(ends):
        evidence += f" That was at step {run.steps[end]:,}, and the loss has not fallen since."
    found = Found(evidence, "", run.steps[start], row, "activation_spread")
    if not fell:
        advice = either("check that the examples differ", scale_the_inputs(run))
        if alive:
            advice = "Look in and just before it for a product with zero, or a large constant term."
        if run.layer(row).family in ("gated_cell", "simple_rnn") and recipe.has_bare_padding(run):
            advice = f"It forgets its input over the padding. {mask_the_padding(run)}"
        found = replace(found, blames=blame.CALL if alive else blame.INPUTS)
        return replace(
            found, advice=advice, shows="weak_signal", causes=("zero_gradient", *STALLED)
        )
    advice = either(f"lower {run.the_rate(run.kernels[-1])}", warm_up(run), normalize_first(run))
    if not run.attention:
        advice += " If the loss has a term that one answer satisfies, such as a KL, weigh it less."
    # It has been under way since the spread was at its peak. A transformer's units die of it.
    began = run.steps[np.nanargmax(ends[:start])] + 1
    return replace(found, advice=advice, began=began, causes=STUCK if run.attention else None)


def _shrunk_away(run: RunView) -> Found | None:
    norms = run.values("weight_norm", run.kernels)
    if not (run.kernels and run.progress.share > HARDLY_LEARNT):
        return None
    left = norms / np.array([[first(each)] for each in norms])
    spread = largest(run.values("activation_spread", run.outputs))
    start = run.since(spread < FADED * np.fmax.accumulate(spread), spread)
    harm = "the model's output hardly depends on its input"
    if start is None or not (left[:, -1] < SHRUNK).any():
        start = run.since(median(left) < SQUEEZED, median(left))
        if start is None or run.steps[start] - run.steps[0] > ENOUGH_STEPS:
            return None
        if not run.progress.has_learnt_nothing:
            return None
        harm = "the model does no better than one that ignores its input"
    index = int(np.argmax(left[:, -1] < (SHRUNK if (left[:, -1] < SHRUNK).any() else SQUEEZED)))
    evidence = (
        f"The norm of its weights has shrunk from {number(first(norms[index]))} to "
        f"{number(last(norms[index]))}, and {harm}."
    )
    decay = run.words(
        keras="the weight decay",
        torch="the weight decay",
        transformers="weight_decay= in TrainingArguments",
    )
    advice = f"Lower {decay}, or any other penalty, a hundredfold."
    found = Found(evidence, advice, run.steps[start], run.kernels[index], "weight_norm")
    # The penalty has acted from the first step, and beside tiny weights any update is large.
    blames = blame.OPTIMIZER_SETTINGS if recipe.decays_weights(run) else None
    return replace(found, began=1, causes=("large_updates", *BLOCKED), blames=blames)


def _has_recovered(run: RunView, shares: np.ndarray, end: int) -> bool:
    """`shares` are of the peak spread, and `end` is the last record that was flat."""
    loss = run.overall("logs/loss")
    return not (shares[-1] < STIRRING and last(loss) > UNLEARNT * last(loss[: end + 1]) > 0)


def _is_flat_only_in_the_probe(run: RunView) -> bool:
    """Zeros that the first step will change, or moving statistics that lag, make it so."""
    early, late = run.pull([run.kernels[0], run.kernels[-1]])
    lags = run.has_batch_norm and not last(early) < FAINT_PULL * last(late)
    return run.is_still_switched_off or lags
