"""What the rules on experiments share."""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence.missing import PASS_EXAMPLES
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.task.outcomes import NO_EXAMPLES, STILL, UNKNOWN, Outcome

RECURRENT = ("gated_cell", "simple_rnn")


def found(
    run: RunView, outcome: Outcome, what: str, so: str, advice: str, blames: blame.Blame
) -> Found:
    """`what` is a clause on what moved, and `so` a sentence on what follows."""
    share = outcome.movement
    size = f"{number(100 * share)}% of" if share < 1 else f"{number(share)} times"
    evidence = f"{what} by up to {size} their size.{_where(run, outcome)} {so}"
    row, blames = row_of(run, outcome.layer), blames.of(outcome.layer)
    return Found(evidence, advice, outcome.step, row, began=0, is_certain=True, blames=blames)


def why_unknown(run: RunView, outcome: Outcome) -> str:
    return outcome.reason and outcome.reason + _where(run, outcome)


def _where(run: RunView, outcome: Outcome) -> str:
    return f" It first shows in {run.label(outcome.layer)}." * bool(outcome.layer)


def reader(run: RunView, name: str) -> blame.Blame:
    """A recurrent layer is told which way to read when it is made, and attention when called."""
    layer = run.layers.get(name)
    if layer and layer.kind.startswith("Conv"):
        return blame.FUNCTION | blame.CALL
    return blame.LAYER if layer and layer.family else blame.CALL


def row_of(run: RunView, layer: str) -> int | None:
    """A layer that was not measured gives way to the one around it."""
    while layer:
        for row in (run.output_of(layer), run.row_of(layer)):
            if row is not None:
                return row
        layer = layer.rpartition("#" if "#" in layer else "/")[0]
    return None


def not_found(run: RunView, outcome: Outcome, by_hand: str, applies: bool = True) -> Answer:
    """The answer where nothing has moved. `applies` says if the run could have the trouble."""
    if not outcome.result:
        return NotChecked("The log holds no experiments.", "Record the run again.")
    if outcome.result == UNKNOWN and applies:
        cure = PASS_EXAMPLES if outcome.reason == NO_EXAMPLES else by_hand
        return NotChecked(why_unknown(run, outcome), cure)
    if outcome.result == STILL and outcome.step == 0 and run.starts_switched_off:
        reason = "It was tried only at step 0, when weights of zero could hide it."
        return NotChecked(reason, "Train the model." if run.untrained else by_hand)
    return CLEAR


def may_have_sequences(run: RunView) -> bool:
    """For a run in which no experiment could tell."""
    weights = [tensor for tensor in run.tensors if tensor.role == "weight"]
    if run.attention or any(tensor.purpose == "recurrent" for tensor in weights):
        return True
    if run.activations and not run.progress.task.layers_left_out:
        is_flat = all(len(run.tensors[row].shape) != 2 for row in run.activations)
        # Positions may have been flattened into the batch.
        return not is_flat or any(tensor.purpose == "embedding" for tensor in weights)
    return not any(len(tensor.shape) > 3 for tensor in weights)
