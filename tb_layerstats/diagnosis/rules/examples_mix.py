"""In inference mode, [an experiment](experiments.md) shows that one example changes the output of
another.

It is silent on sequences with time first, on contrastive scores and on sets. It is not checked
where the inputs hold indices or an adjacency over rows, or on mixtures that drop tokens.
"""

import dataclasses

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import STALLED, Answer
from tb_layerstats.diagnosis.evidence import experiments
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.storage.record import Layer
from tb_layerstats.task.outcomes import MOVED


@Rule(
    "Examples mix",
    stage="layers",
    scope="task",
    severity="warning",
    picture="mixing",
    causes=STALLED,
    example="""
    class Reader(nn.GRU):
        def forward(self, rows):
            return super().forward(rows.view(-1, 2, 4))[0].flatten(1)
    - model[0] = Reader(4, 16)
    + model[0] = Reader(4, 16, batch_first=True)
    epochs = 2
    """,
)
def examples_mix(run: RunView) -> Answer:
    outcome = run.progress.task.experiments.examples
    if outcome.result != MOVED:
        by_hand = "If they should be independent, compare one's output in two batches by hand."
        return experiments.not_found(run, outcome, by_hand)
    layer = run.layers.get(outcome.layer)
    if layer and layer.family == "batch_norm":
        advice = run.words(
            keras="Do not call batch normalization with training=True at inference.",
            torch="Leave track_running_stats=True, so that inference has statistics of its own.",
        )
    else:
        first = run.words(
            keras="Check",
            torch="If the examples come first, pass batch_first=True to attention and to recurrent "
            "layers. Check",
        )
        advice = (
            f"{first} that no softmax, mean or normalization runs along the batch's axis, and that "
            "no reshape stands in for a transpose."
        )
    found = experiments.found(
        run,
        outcome,
        "In inference mode, changing some examples of a batch moves the outputs of the others",
        "So a prediction depends on what else is in its batch.",
        advice,
        _blames(run, outcome.layer),
    )
    if found.row is not None and not run.tensors[found.row].is_output:
        return found
    # At the very end it may be a softmax along the wrong axis, which another rule explains.
    return dataclasses.replace(found, is_certain=False, shows="unreached_targets")


def _blames(run: RunView, name: str) -> blame.Blame:
    """A layer that cannot mix examples only shows what some function before it has done."""
    layer = run.layers.get(name) or Layer(name)
    if run.history.framework != "torch" and layer.kind.startswith(("Dense", "Conv")):
        return blame.CALL_ALONE
    if run.history.framework != "torch" or layer.family == "batch_norm" or "Softmax" in layer.kind:
        return blame.MIXING | blame.LAYER
    has_axes = layer.family in experiments.RECURRENT or layer.kind == "MultiheadAttention"
    return blame.MIXING | blame.CALL if has_axes else blame.MIXING
