"""A trainable variable gets no gradient. Or a kernel's is exactly zero in every measurement, while
a later layer's is not. Or all gradients are, as the loss has no slope. Or the head is frozen
although it is fresh, and the model learns little. Or a Keras model calls fresh layers that it does
not hold.

It is silent on other frozen layers, on experts that a router has not chosen, on a head or scale of
zeros that blocks only the first step, and on the pooler of a Transformers encoder that goes unused.
"""

import functools
import operator
from dataclasses import replace

import numpy as np

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import BLOCKED, CLEAR, STALLED, Answer, Found
from tb_layerstats.diagnosis.evidence import head, missing
from tb_layerstats.diagnosis.evidence.experts import waiting_experts
from tb_layerstats.diagnosis.evidence.numbers import known, largest, number
from tb_layerstats.diagnosis.evidence.run import LASTING, RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.storage.trace import Flag
from tb_layerstats.words import listed

FLAT_STEPS = 16  # A few batches may have nothing to teach, but not so many from the start.
HELD_BACK = 0.5  # With this share of its first loss left, a base has not made up for its head.


@Rule(
    "No gradient",
    stage="layers",
    scope="model",
    severity="warning",
    picture="layer",
    needs=("grad_norm",),
    shows="zero_gradient",
    causes=BLOCKED,
    blames=blame.CUT | blame.CALL,
    example="""
    - model[1].register_forward_hook(lambda layer, inputs, output: output.round())
    + # Rounding has no slope, so it belongs after training.
    """,
)
def no_gradient(run: RunView) -> Answer:
    found = _disconnected(run) or _no_slope(run) or _zero(run) or _frozen_head(run)
    if found and not found.blames and run.history.framework == "torch":
        # There, what follows a layer is not written where the layer is made.
        found = replace(found, blames=blame.CUT | blame.CALL_ALONE)
    return found or _not_held(run) or missing.gradients(run) or CLEAR


def _disconnected(run: RunView) -> Found | None:
    """The optimizer is handed a variable, but no gradient for it."""
    hits = [row for row in run.weights if run.tensors[row].disconnected]
    hits = _without_experts(run, hits)
    if all(_is_in_pooler(run, row) for row in hits):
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
    blames = None
    if run.history.framework == "torch":
        blames = blame.CUT | blame.HANDED_OUT | blame.CALL_ALONE
    elif blocks := _blocks_cut_off(run, row, hits):
        cuts = (blame.CUT.of(each) for each in blocks)
        blames = functools.reduce(operator.or_, cuts, blame.CUT) | blame.CALL.of(blocks[-1])
    if _was_not_called(run, row):
        blames = blame.LAYER
        advice = f"No call of this layer was seen. If it is not meant to be used, set {freeze}."
    if len(hits) == len(run.weights):
        evidence = "No weight had a gradient when the optimizer made its update."
        blames = blame.CLEARING | blame.CUT | blame.LOSS | blame.IDLE_BACKWARD
        advice = run.words(
            keras=advice,
            torch="Call zero_grad(), backward() and step() in that order. If you do, look between "
            "the model and the loss for a detach(), a torch.no_grad(), an argmax or a new tensor.",
        )
    return Found(
        evidence, advice, step, row, "weight_norm", is_root=True, severity="error", blames=blames
    )


def _blocks_cut_off(run: RunView, row: int, hits: list[int]) -> list[str]:
    """The layers around this one, from the innermost, that hold several and get no gradient at all.

    The cut is then likelier to follow the block than to lie in it.
    """
    lost, blocks = set(map(run.name, hits)), []
    for name in blame.around(run.name(row)):
        held = {each for each in map(run.name, run.weights) if each.startswith(f"{name}/")}
        blocks += [name] if len(held) > 1 and held <= lost else []
    return blocks


def _not_held(run: RunView) -> Found | None:
    """In PyTorch such layers get gradients, and are `not_optimized`."""
    names = run.progress.task.loop.unregistered
    if not names or run.history.framework == "torch" or len(run.models) > 1:
        return None
    evidence = (
        f"The model calls {listed(names, 4)}, which it does not hold. Those weights are not among "
        "its trainable_weights, so they keep their first values and are not saved."
    )
    advice = run.words(
        keras="Call the layers directly and not from a Lambda, or make them attributes of the "
        "layer that calls them, in its __init__(). If they should not learn, set trainable=False.",
        torch="",
    )
    return Found(
        evidence,
        advice,
        is_root=True,
        severity="error",
        blames=blame.CALL.of(names[0]),
        picture="loop",
    )


def _without_experts(run: RunView, rows: list[int]) -> list[int]:
    waiting = waiting_experts(run) if rows else ()
    return [row for row in rows if row not in waiting]


def _is_in_pooler(run: RunView, row: int) -> bool:
    """Transformers gives an encoder a pooler, whether or not the program takes that output."""
    parent = run.layers.get(run.name(row).rpartition("/")[0])
    return parent is not None and parent.kind.endswith("Pooler")


def _was_not_called(run: RunView, row: int) -> bool:
    """The probe runs at inference, and gives no output for a layer that only holds weights."""
    has_all = run.activations and not (run.history.listens or run.progress.task.layers_left_out)
    is_plain = run.tensors[row].is_main and not run.layer(row).is_own
    return bool(has_all and is_plain and run.output_of(run.name(row)) is None)


def _sizes(run: RunView, rows: list[int]) -> np.ndarray:
    """The larger norm of each measurement: the last gradient's, or that of the window's mean."""
    return np.fmax(run.values("grad_norm", rows), run.values("grad_mean_norm", rows))


def _no_slope(run: RunView) -> Found | None:
    measured, trace = known(largest(_sizes(run, run.weights))), run.history.trace
    traced = trace.rows["grad_global_norm"][trace.has("grad_global_norm")]
    is_whole = len(run.models) == 1 and len(run.weights) == sum(t.trainable for t in run.tensors)
    traced = traced if is_whole else traced[:0]
    is_lasting = len(measured) >= LASTING or (len(measured) and len(traced) >= FLAT_STEPS)
    if not is_lasting or run.length < FLAT_STEPS or measured.any() or traced.any():
        return None
    if run.progress.task.layers_left_out and not len(traced):
        return None
    if run.outputs and (run.values("dead_fraction", run.outputs) == 1).all():
        return None  # A dead model without biases gets no gradient from any loss.
    evidence = "The loss has no slope: every gradient is exactly zero, even the last layer's."
    losses = run.progress.losses
    if len(losses) > 1 and np.ptp(losses) == 0:
        evidence += f" The loss is {number(losses[0])} in every step."
    advice = (
        "Look in the loss for a factor, a weight or a mask that is 0, for two terms that cancel, "
        "and for rounding or clipping of the outputs. The learning rate is not to blame."
    )
    return Found(
        evidence,
        advice,
        run.steps[0],
        None,
        "grad_global_norm",
        severity="error",
        blames=blame.LOSS,
    )


def _frozen_head(run: RunView) -> Found | None:
    progress = run.progress
    if (row := head.frozen_head(run)) is None or not progress.is_long_enough:
        return None
    if run.history.trace.flagged(Flag.SEVERAL_OPTIMIZERS).any() or missing.steady_data(run):
        return None
    own, others = head.origins(run, row)
    is_stuck = progress.has_learnt_nothing and not progress.is_still_falling
    is_plain = own == {"fresh"} and "trained" in others and run.loss_left > HELD_BACK
    if not (is_plain or (is_stuck and (own == {"fresh"} or head.is_freshly_drawn(run, row)))):
        return None
    evidence = (
        "It is the model's head, and is frozen at the random weights that it was made with. The "
        f"loss has gone from {number(progress.first_loss)} to {number(progress.final_loss)}."
    )
    advice = run.words(
        keras="Freeze only the base: set this layer's trainable=True, and compile() again.",
        torch="Set requires_grad=True on it before making the optimizer. With PEFT, name it in "
        "modules_to_save=, or give the task_type=.",
    )
    # Where the whole model is random, a fixed head may be meant, so any other cause goes first.
    found = Found(
        evidence, advice, run.steps[-1], row, shows="no_progress", causes=STALLED, picture="loss"
    )
    if is_plain:
        found = replace(found, step=run.steps[0], is_root=True, shows=None)
    return replace(found, severity="error" if is_stuck else "warning", blames=blame.FREEZING)


def _zero(run: RunView) -> Found | None:
    peaks = dict(zip(run.kernels, largest(_sizes(run, run.kernels).T), strict=True))
    flowing = [row for row, peak in peaks.items() if peak > 0]
    hits = [row for row, peak in peaks.items() if peak == 0 and flowing and row < flowing[-1]]
    if not (hits := _without_experts(run, hits)) or run.is_still_switched_off:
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
    # With one step, a recurrent kernel only ever multiplies the first state, which is zero.
    if run.tensors[row].purpose == "recurrent" and run.name(row) in map(run.name, flowing):
        evidence, advice = _one_step(run, row, flowing)
    return Found(evidence, advice, run.steps[start], row, "grad_norm")


def _one_step(run: RunView, row: int, flowing: list[int]) -> tuple[str, str]:
    name = run.tensors[row].name
    fact = f"Its inputs get a gradient and its {name} gets none, so it remembers nothing"
    if any(run.tensors[other].purpose == "recurrent" for other in flowing):
        evidence = f"{fact}: here the sequences have one step, or the loss reads only their first."
        return evidence, (
            "If it runs backwards, take its output at the sequence's start. Otherwise check the "
            "shape of its input."
        )
    layout = run.words(
        keras="(batch, steps, features)",
        torch="(steps, batch, features), or with batch_first=True (batch, steps, features)",
    )
    evidence = f"The sequences have one step, or the loss reads only their first. {fact}."
    return evidence, f"Give it several steps in the shape {layout}, or use a dense layer."
