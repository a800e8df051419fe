"""Outputs, targets and losses that do not go together. Most of it is certain from one batch."""

import math
from collections.abc import Callable

from tb_layerstats.diagnosis.finding import Severity, Trouble
from tb_layerstats.diagnosis.model import Model, number
from tb_layerstats.diagnosis.progress import progress_of
from tb_layerstats.task.losses import BOUNDS, CATEGORICAL
from tb_layerstats.task.summary import OutputSummary, Values

_Verdict = tuple[str, str, Severity] | None
"""Evidence, advice and severity."""
_SHARES = ("softmax", "sigmoid", "hard_sigmoid")
_SLACK = 1e-3


def output_mismatch(model: Model) -> Trouble | None:
    return _first(model, _unsuited) or _first(model, _out_of_reach) or _rectified_logits(model)


def bad_targets(model: Model) -> Trouble | None:
    return _first(model, _unusable, blames_layer=False) or _never_vary(model)


def shape_mismatch(model: Model) -> Trouble | None:
    return _first(model, _broadcast)


def span(values: Values) -> str:
    """Whole numbers, such as labels, are not rounded."""
    ends = values.low, values.high
    are_whole = all(abs(end) < 1e6 and end % 1 == 0 for end in ends)
    low, high = (f"{int(end):,}" if are_whole else number(end) for end in ends)
    return f"from {low} to {high}"


def _first(
    model: Model, judge: Callable[[Model, OutputSummary], _Verdict], blames_layer: bool = True
) -> Trouble | None:
    for step, fit in progress_of(model).fits():
        if verdict := judge(model, fit):
            return Trouble(model.output_of(fit.layer * blames_layer), "", step, *verdict)
    return None


def _units(fit: OutputSummary) -> int:
    return fit.output_shape[-1] if fit.output_shape else 1


def _unsuited(model: Model, fit: OutputSummary) -> _Verdict:
    loss, gives, expects, term = fit.loss_name, fit.gives, fit.expects, model.term
    binary = term("a sigmoid with binary_crossentropy")
    if _units(fit) == 1 and gives in ("softmax", "log_softmax"):
        evidence = f"It takes a {gives} over one unit, so it gives the same answer for any input."
        if expects == "values" and not 0 <= fit.targets.low <= fit.targets.high <= 1:
            return evidence, "Give the output no activation.", "error"
        return evidence, f"Use {binary}, or one unit for each class.", "error"
    if expects == "several_units":
        evidence = f"It has one unit, and {loss} compares several, so the loss is always 0."
        return evidence, f"Give it one unit for each class, or use {binary}.", "error"
    if expects in CATEGORICAL and gives == "softmax_elsewhere":
        evidence = "Its softmax runs along another axis than that of the classes."
        advice = term("Set the softmax's axis to that of the classes")
        return evidence, f"{advice}.", "error"
    if fit.is_forgiven and gives in ("softmax", "sigmoid") and expects != "probability":
        return None
    if expects == "softmax_logits" and gives in ("softmax", "sigmoid"):
        evidence = (
            f"It ends in a {gives}, and {loss} takes a softmax of that again. So the loss cannot "
            "come near 0, and its gradients are weak."
        )
        return evidence, f"Remove the {gives}, and give the loss the raw scores.", "error"
    if expects == "sigmoid_logits" and gives in _SHARES:
        evidence = (
            f"It ends in a {gives}, and {loss} takes a sigmoid of that again. So the loss sees "
            "only probabilities from 0.5 to 0.73."
        )
        return evidence, f"Remove the {gives}, and give the loss the raw scores.", "error"
    if expects == "log_probabilities" and gives != "log_softmax" and not fit.outputs.nonfinite:
        what = "probabilities" if gives == "softmax" else f"scores {span(fit.outputs)}"
        evidence = f"It gives {what}, and {loss} takes the logarithms of probabilities."
        return (
            evidence,
            f"End the model in {term('log_softmax')}, with no softmax before it.",
            "error",
        )
    if expects in ("probability", "probabilities"):
        return _no_probabilities(model, fit)
    return None


def _no_probabilities(model: Model, fit: OutputSummary) -> _Verdict:
    wanted = "sigmoid" if fit.expects == "probability" else "softmax"
    # A falling loss can drive a sigmoid's input anywhere, but never its output.
    if fit.outputs.low < -_SLACK or fit.outputs.high > 1 + _SLACK or fit.gives in ("relu", "tanh"):
        ending = f"ends in a {fit.gives} and " * (fit.gives in BOUNDS)
        evidence = (
            f"It {ending}gives values {span(fit.outputs)}, and {fit.loss_name} takes "
            "probabilities. Outside 0 to 1 they give no gradient."
        )
        other = model.term("pass from_logits=True to the loss")
        return evidence, f"End it in a {wanted}, or in no activation and {other}.", "error"
    sums = fit.target_sums
    if fit.gives == "softmax" and wanted == "sigmoid" and sums.high >= 2 and fit.targets.high <= 1:
        evidence = (
            f"Its softmax sums to 1, but the targets of an example sum to as much as "
            f"{number(sums.high)}."
        )
        return evidence, "For several labels an example, use a sigmoid.", "error"
    return None


def _out_of_reach(model: Model, fit: OutputSummary) -> _Verdict:
    if fit.expects != "values" or fit.broadcasts or fit.is_weighted:
        return None
    outputs, targets = fit.outputs, fit.targets
    own = [each for _, each in progress_of(model).fits() if each.layer == fit.layer]
    # A trained model's loss may be little more than what its range clips off.
    scale = fit.constant_loss if fit.constant_loss > 0 else max(fit.loss, own[0].loss)
    # Any output may end at about 1 once, on its way to larger values.
    stays_pinned = len(own) > 1 and all(_is_pinned(f.outputs, f.targets) for f in own[-2:])
    if fit.reachable_loss > 0.1 * scale:
        low, high = BOUNDS[fit.gives]
        reach = f"from {low} to {high}".replace(" to inf", " up").replace("from -inf", "up")
        evidence = (
            f"Its {fit.gives} gives values {reach}{' that sum to 1' * (fit.gives == 'softmax')}, "
            f"and the targets run {span(targets)}. The loss cannot fall under "
            f"{number(fit.reachable_loss)}."
        )
    elif fit.gives not in BOUNDS and stays_pinned and _is_pinned(outputs, targets):
        evidence = f"Its outputs stay {span(outputs)}, and the targets run {span(targets)}."
    else:
        return None
    return evidence, "Give the output no activation, or scale the targets into its range.", "error"


def _is_pinned(outputs: Values, targets: Values) -> bool:
    """The ends of a sigmoid or a tanh show also where a layer of the user's hides it."""
    at_top = 0.995 < outputs.high <= 1 and outputs.low >= -1 and targets.high > 1.5
    return at_top or (-1 <= outputs.low < -0.995 and outputs.high <= 1 and targets.low < -1.5)


def _rectified_logits(model: Model) -> Trouble | None:
    """Many such models learn all the same, so it takes harm to make this a finding."""
    progress = progress_of(model)
    for fit in progress.latest_fits():
        takes_logits = fit.expects in ("softmax_logits", "sigmoid_logits")
        row = model.output_of(fit.layer)
        is_dead = row is not None and model.values("dead_fraction", row)[-1] > 0
        is_harmed = fit.expects == "sigmoid_logits" or (is_dead and model.steps[-1] > 0)
        if (
            takes_logits
            and fit.gives == "relu"
            and (is_harmed or (progress.share > 0.97 and progress.is_long_enough))
        ):
            evidence = (
                f"It ends in a relu, and {fit.loss_name} takes raw scores. A score that falls to "
                "0 can go no lower, and gets no gradient."
            )
            return Trouble(row, "", 0, evidence, "Remove the last relu.", "error")
    return None


def _unusable(model: Model, fit: OutputSummary) -> _Verdict:
    targets, loss, units = fit.targets, fit.loss_name, _units(fit)
    is_dense = fit.target_sums.mean == fit.target_sums.mean
    if fit.is_weighted:
        return None
    if targets.nonfinite and fit.loss_is_nonfinite:
        trace = model.history.trace
        steps = trace.steps[trace.nonfinite("loss")]
        since = f", and the loss has been so since step {steps[0]:,}" if len(steps) else ""
        return (
            f"Some targets are NaN or Inf{since}.",
            "Drop those examples, or fill them in.",
            "error",
        )
    if fit.goes_negative:
        evidence = (
            f"The targets run {span(targets)}, and {loss} takes 0 to 1. With these it can fall "
            "without end, and learn nothing."
        )
        classes = model.term("a softmax with sparse_categorical_crossentropy")
        advice = f"Scale the targets to 0 to 1. If they are classes, use {classes}."
        if (targets.low, targets.high) in ((-1, 1), (1, 2)):
            advice = "Map the two labels to 0 and 1."
        return evidence, advice, "error"
    if fit.expects in CATEGORICAL and is_dense and (targets.low < 0 or targets.high > 1 + _SLACK):
        evidence = f"The targets run {span(targets)}, and {loss} takes each class's probability."
        return evidence, "Make the targets one-hot, or use a loss that takes labels.", "error"
    if (
        fit.expects in CATEGORICAL
        and not is_dense
        and targets.high >= units
        and fit.loss != fit.loss
        and not fit.outputs.nonfinite
    ):
        evidence = f"The labels run {span(targets)}, and the output has {units:,} units."
        return (
            evidence,
            f"Number the classes from 0, or give it {targets.high + 1:,.0f} units.",
            "error",
        )
    return None


def _never_vary(model: Model) -> Trouble | None:
    progress = progress_of(model)
    stream, fits, losses = progress.task.training, progress.latest_fits(), progress.losses
    if len(fits) != 1 or not fits[0].expects or stream.targets.std != 0 or stream.examples < 64:
        return None
    if (
        model.history.framework == "torch"
        and fits[0].expects == "values"
        and not stream.targets.mean
    ):
        return None  # The residual of an equation is compared with zeros.
    # Later batches could hold a rare class, or the rest of sorted data. The loss would show it.
    stays_low = len(losses) > 100 and losses[len(losses) // 2 :].max() < 1e-3 * losses[0]
    if not (stream.is_whole or (stays_low and model.history.epochs[-1] > 1)):
        return None
    evidence = f"All {stream.examples:,} targets that were seen are {stream.targets.mean:g}."
    advice = "Check how the targets are read and converted, as by a cast to integers."
    return Trouble(None, "", 0, evidence, advice, "error")


def _broadcast(model: Model, fit: OutputSummary) -> _Verdict:
    if not fit.broadcasts:
        return None
    outputs, targets = (
        f"({', '.join(['n', *map(str, shape)])}{',' * (not shape)})"
        for shape in (fit.output_shape, fit.target_shape)
    )
    evidence = (
        f"Its outputs have the shape {outputs} and the targets {targets}, and {fit.loss_name} "
        "broadcasts one against the other. So outputs are compared with targets that are not "
        "their own, and the model learns only their mean."
    )
    reshape = model.term("ops.reshape(y_true, ops.shape(y_pred))")
    advice = f"Give both the same shape in the loss, as with {reshape}."
    if math.prod(fit.output_shape) != math.prod(fit.target_shape):
        evidence = evidence.partition(" So ")[0] + " So several outputs share one target."
        advice = "Give the model one output for each target."
    return evidence, advice, "error"
