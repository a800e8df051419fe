"""The targets are the inputs one place ahead, and [an experiment](experiments.md) shows that a
later input changes an earlier output that the loss counts.

It is silent on masked language models, on a prefix or an encoder that sees all of its input, and on
heads that look further ahead. It is not checked on mixtures that drop tokens, or on a model that
samples a code for the whole sequence.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import Answer
from tb_layerstats.diagnosis.evidence import experiments
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.outcomes import MOVED


@Rule(
    "The model sees the future",
    stage="layers",
    scope="task",
    severity="error",
    picture="future",
    example="""
    tokens = (torch.randint(1, 3, (640, 9)).cumsum(1) + torch.randint(12, (640, 1))) % 12
    x, y, epochs = tokens[:, :-1], tokens[:, 1:], 2
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(12, 16), nn.Conv1d(16, 12, 3)
        def forward(self, ids):
    -         return self.head(nn.functional.pad(self.table(ids).mT, (1, 1)))
    +         return self.head(nn.functional.pad(self.table(ids).mT, (2, 0)))
    model = Writer()
    """,
)
def future_leak(run: RunView) -> Answer:
    outcome = run.progress.task.experiments.future
    if outcome.result != MOVED:
        by_hand = "If it predicts the next position, change a later input and compare by hand."
        return experiments.not_found(run, outcome, by_hand, experiments.may_have_sequences(run))
    how = run.words(
        keras='use_causal_mask=True for attention, padding="causal" for a convolution, and no '
        "Bidirectional",
        torch="a mask from nn.Transformer.generate_square_subsequent_mask or is_causal=True for "
        "attention, padding only on the left of a convolution, and no bidirectional=True",
        transformers="is_decoder=True in the configuration of an encoder such as BERT, and a "
        "causal pattern in any attention_mask of four axes",
    )
    advice = (
        f"Let each position see only itself and earlier ones: {how}. Nothing may normalize or pool "
        "over time."
    )
    if blame.RESHAPE.source(run.sources, outcome.layer):
        advice = (
            "Split and join attention's heads with a transpose, as in x.view(batch, length, heads, "
            "-1).transpose(1, 2). A reshape alone mixes positions with heads, whatever the mask."
        )
    return experiments.found(
        run,
        outcome,
        "The model predicts the next position, yet changing later inputs moves earlier outputs",
        "So it can read its targets, and its loss says nothing of how well it will generate or "
        "forecast.",
        advice,
        blame.RESHAPE | blame.ATTENTION | experiments.reader(run, outcome.layer),
    )
