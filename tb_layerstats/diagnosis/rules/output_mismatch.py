"""The output is not what the loss takes: a softmax over one unit or the wrong axis, one unit for
several classes, probabilities where raw scores or logarithms belong or the reverse, a softmax for
several labels, a harmful ReLU, or an activation whose range leaves out the targets.

It is silent on a softmax into Keras's own `from_logits=True` on TensorFlow, which finds the logits.
"""

from dataclasses import replace

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, Answer, Found, Symptom
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.numbers import number, span
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.losses import BOUNDS, CATEGORICAL
from tb_layerstats.task.summary import OutputSummary

SLACK = 1e-3  # Rounding may take a probability so far outside 0 to 1.
OUT_OF_REACH = 0.1  # A range that keeps the loss over this share of the baseline does harm.
PINNED = 0.995  # Outputs that end between this and 1 have met the end of a sigmoid or a tanh.
BEYOND = 1.5  # Targets of this size are clearly past that end.


@Rule(
    "Output does not suit the loss",
    stage="loss",
    scope="task",
    severity="error",
    picture="outputs",
    causes=MISLED,
    example="""
    - model.append(nn.Softmax(dim=1))
    + # nn.CrossEntropyLoss takes the raw scores.
    """,
)
def output_mismatch(run: RunView) -> Answer:
    for check in (_unsuited, _out_of_range, _out_of_reach, _pinned, _rectified):
        for step, output in run.progress.outputs:
            if found := check(run, output):
                row = run.output_of(output.layer) if found.row is None else found.row
                row = row if found.statistic else _without_function(run, row)
                blames = found.blames or ending_of(run, output, found.row)
                return replace(
                    found, step=step, row=row, began=run.progress.loss_began, blames=blames
                )
    return missing.loss(run) or CLEAR


def _without_function(run: RunView, row: int | None) -> int | None:
    """For a function such as "out/softmax", this is the layer whose output it takes."""
    if row is None:
        return None
    layer, _, function = run.name(row).rpartition("/")
    before = run.output_of(layer) if layer and function == run.layer(row).kind else None
    is_function = run.layer(row).kind == run.layer(row).activation
    return before if is_function and before is not None and before < row else row


def ending_of(run: RunView, output: OutputSummary, relu: int | None) -> blame.Blame:
    """The output's activation or the `relu` before it, or else the loss that it does not suit."""
    loss, row = blame.LOSS.of(output.loss_name), run.output_of(output.layer)
    if relu is not None:
        return blame.FUNCTION.of(run.name(relu))
    is_elsewhere = output.gives == "softmax_elsewhere"
    names = ("softmax", "log_softmax") if is_elsewhere else (output.gives,)
    blames = blame.NOTHING
    if row is not None and output.gives and run.layer(row).activation in names:
        # An axis is set where the layer is made, and so is the activation of one with weights.
        is_set = is_elsewhere or run.row_of(output.layer) is not None
        blames = (blame.LAYER if is_set else blame.FUNCTION).of(output.layer)
    for name in names:
        blames |= blame.ACTIVATION.of(name)
    return blames | loss


def _certain(evidence: str, advice: str, causes: tuple[Symptom, ...] = MISLED) -> Found:
    return Found(evidence, advice, is_certain=True, causes=causes)


def _binary(run: RunView) -> str:
    return run.words(
        keras="a sigmoid with binary_crossentropy", torch="no activation with nn.BCEWithLogitsLoss"
    )


def _has_got_worse(run: RunView) -> bool:
    return run.progress.has_learnt_nothing or run.progress.final_loss > run.progress.first_loss


def _unsuited(run: RunView, output: OutputSummary) -> Found | None:
    loss, gives, expects = output.loss_name, output.gives, output.expects
    binary = _binary(run)
    if output.output_shape[-1:] in ((), (1,)) and gives in ("softmax", "log_softmax"):
        evidence = f"It takes a {gives} over one unit, so it gives the same answer for any input."
        if expects == "values" and not 0 <= output.targets.low <= output.targets.high <= 1:
            return _certain(evidence, "Give the output no activation.")
        return _certain(evidence, f"Use {binary}, or one unit for each class.")
    if expects == "several_units":
        evidence = f"It has one unit, and {loss} compares several, so the loss is always 0."
        advice = f"Give it one unit for each class, or use {binary}."
        found = _certain(evidence, advice, ("nonfinite", *MISLED))
        # One sigmoid unit is a sound output for two classes, so then the loss is what is amiss.
        loss_line = blame.LOSS.of(loss)
        return replace(found, blames=loss_line if gives == "sigmoid" else blame.LAYER | loss_line)
    if expects in CATEGORICAL and gives == "softmax_elsewhere":
        advice = run.words(
            keras="Set the softmax's axis to that of the classes.",
            torch="Pass the classes' dim= to the softmax.",
        )
        return _certain("Its softmax runs along another axis than that of the classes.", advice)
    if output.is_forgiven and gives in ("softmax", "sigmoid") and expects != "probability":
        return None
    remove = f"Remove the {gives}, and give the loss the raw scores."
    if expects == "softmax_logits" and gives in ("softmax", "sigmoid"):
        evidence = (
            f"It ends in a {gives}, and {loss} takes a softmax of that again. So the loss cannot "
            "come near 0, and its gradients are weak."
        )
        return _certain(evidence, remove)
    if expects == "sigmoid_logits" and gives in ("softmax", "sigmoid", "hard_sigmoid"):
        evidence = (
            f"It ends in a {gives}, and {loss} takes a sigmoid of that again. So the loss sees "
            "only probabilities from 0.5 to 0.73."
        )
        return _certain(evidence, remove)
    if expects == "log_probabilities" and gives != "log_softmax" and not output.outputs.nonfinite:
        what = "probabilities" if gives == "softmax" else f"scores {span(output.outputs)}"
        evidence = f"It gives {what}, and {loss} takes the logarithms of probabilities."
        ending = run.words(keras="log_softmax", torch="nn.LogSoftmax")
        advice = f"End the model in {ending}, with no softmax before it."
        # Raw scores can rise without end under such a loss.
        return _certain(evidence, advice, MISLED if gives == "softmax" else ("nonfinite", *MISLED))
    return _no_probabilities(run, output) if expects in ("probability", "probabilities") else None


def _no_probabilities(run: RunView, output: OutputSummary) -> Found | None:
    wanted = "sigmoid" if output.expects == "probability" else "softmax"
    values, gives, most = output.outputs, output.gives, output.target_sums.high
    if values.low < -SLACK or values.high > 1 + SLACK or gives in ("relu", "tanh"):
        ending = f"ends in a {gives} and " * (gives in BOUNDS)
        evidence = (
            f"It {ending}gives values {span(values)}, and {output.loss_name} takes "
            "probabilities. Outside 0 to 1 they give no gradient."
        )
        other = run.words(
            keras="pass from_logits=True to the loss",
            torch="use nn.BCEWithLogitsLoss or nn.CrossEntropyLoss",
        )
        advice = f"End it in a {wanted}, or in no activation and {other}."
        return _certain(evidence, advice, ("nonfinite", "bad_batch", *MISLED))
    if gives == "softmax" and most >= 2 and output.targets.high <= 1 and not output.is_weighted:
        evidence = f"Its softmax sums to 1, but an example's targets sum to up to {number(most)}."
        advice = f"For several labels an example, use {_binary(run)}."
        # Targets that are all the right answers, of which any one will do, can be learnt so.
        if wanted == "sigmoid":
            return _certain(evidence, advice)
        return (
            Found(evidence, advice, causes=("bad_batch", *MISLED)) if _has_got_worse(run) else None
        )
    return None


_WIDEN = "Give the output no activation, or scale the targets into its range."


def _regressions(run: RunView, output: OutputSummary) -> list[OutputSummary]:
    """All summaries of this output, if its loss plainly compares values."""
    if output.expects != "values" or output.broadcasts or output.is_weighted:
        return []
    return [each for _, each in run.progress.outputs if each.layer == output.layer]


def _out_of_range(run: RunView, output: OutputSummary) -> Found | None:
    if not output.reachable_loss > 0 or not (own := _regressions(run, output)):
        return None
    # A trained model's loss may be little more than what its range clips off.
    has_baseline = output.constant_loss > 0
    scale = output.constant_loss if has_baseline else max(output.loss, own[0].loss)
    if not output.reachable_loss > OUT_OF_REACH * scale:
        return None
    # Among the few examples of a preview, one stray target could weigh far more than it will.
    (low, high), targets = BOUNDS[output.gives], output.targets
    is_gross = not low <= targets.mean - targets.std / 2 <= targets.mean + targets.std / 2 <= high
    is_certain = (has_baseline or output is own[0]) and (is_gross or bool(run.history.statistics))
    evidence = (
        f"Its {output.gives} gives values {_reach(output)}, and the targets run "
        f"{span(output.targets)}. The loss cannot fall under "
        f"{number(output.reachable_loss)}."
    )
    return Found(evidence, _WIDEN, is_certain=is_certain)


def _out_of_reach(run: RunView, output: OutputSummary) -> Found | None:
    """The same for a loss of no known kind, whose trials show that it wants the targets' values."""
    if not output.out_of_reach > OUT_OF_REACH:
        return None
    evidence = (
        f"Its {output.gives} gives values {_reach(output)}, and the targets run "
        f"{span(output.targets)}. {output.loss_name} is lowest for outputs beyond that range."
    )
    return _certain(evidence, _WIDEN)


def _reach(output: OutputSummary) -> str:
    low, high = BOUNDS[output.gives]
    reach = f"from {low} to {high}".replace(" to inf", " up").replace("from -inf", "up")
    return reach + " that sum to 1" * (output.gives == "softmax")


def _pinned(run: RunView, output: OutputSummary) -> Found | None:
    """The ends of a sigmoid or a tanh show also where a layer of the user's hides it."""
    if output.gives in BOUNDS or not _is_pinned(output):
        return None
    # Any output may end at about 1 once, on its way to larger values.
    latest = _regressions(run, output)[-2:]
    if len(latest) < 2 or not all(map(_is_pinned, latest)):
        return None
    ranges = f"{span(output.outputs)}, and the targets run {span(output.targets)}"
    return Found(f"Its outputs stay {ranges}.", _WIDEN)


def _is_pinned(output: OutputSummary) -> bool:
    values, targets = output.outputs, output.targets
    at_top = values.high > PINNED and targets.high > BEYOND
    at_bottom = values.low < -PINNED and targets.low < -BEYOND
    return values.low >= -1 and values.high <= 1 and (at_top or at_bottom)


def _rectified(run: RunView, output: OutputSummary) -> Found | None:
    """Under a softmax many such models learn all the same, so there it takes harm."""
    row, is_binary = run.output_of(output.layer), output.expects == "sigmoid_logits"
    if (before := relu_before_softmax(run, output)) is not None:
        row = before
    elif output.gives != "relu" or output.expects not in ("softmax_logits", "sigmoid_logits"):
        return None
    # Outputs that only look rectified may turn negative later.
    is_declared = row is not None and run.layer(row).activation == "relu"
    if not (is_declared or any(output is each for each in run.progress.latest_outputs)):
        return None
    is_dead = row is not None and run.values("dead_fraction", row)[-1] > 0 and run.steps[-1] > 0
    if not (is_binary or is_dead or run.progress.has_learnt_nothing):
        return None
    taker = output.loss_name if before is None else f"the {output.gives} after it"
    evidence = (
        f"It ends in a relu, and {taker} takes raw scores. A score that falls to 0 can go no "
        "lower, and gets no gradient."
    )
    return Found(
        evidence, "Remove the last relu.", row=before, is_certain=is_binary and is_declared
    )


def relu_before_softmax(run: RunView, output: OutputSummary) -> int | None:
    """The row of a ReLU whose output goes straight into the model's last softmax, if any."""
    row = run.output_of(output.layer)
    if row is None or output.gives not in ("softmax", "log_softmax"):
        return None
    before = max((each for each in run.activations if each < row), default=None)
    if before is None or any(tensor.is_kernel for tensor in run.tensors[before:row]):
        return None
    is_rectified = run.layer(before).activation == "relu"
    return before if is_rectified and run.tensors[before].shape == run.tensors[row].shape else None
