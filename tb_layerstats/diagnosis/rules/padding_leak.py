"""[An experiment](experiments.md) shows that positions which a mask hides change the outputs of
those that it does not. The mask is an input, a vector of lengths, or made by the model itself.

It is silent on the outputs at the hidden positions themselves, and on a model that has no mask.
It is not checked where a model that reads its mask sums or convolves over padding of zeros.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import STALLED, Answer
from tb_layerstats.diagnosis.evidence import experiments
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.outcomes import MOVED


@Rule(
    "Padding leaks",
    stage="layers",
    scope="task",
    severity="warning",
    picture="padding",
    causes=STALLED,
    example="""
    x = torch.randint(1, 4, (640, 8)) * (torch.arange(8) < torch.randint(2, 8, (640, 1)))
    y, epochs = x[:, 0] - 1, 2
    class Reader(nn.MultiheadAttention):
        def forward(self, ids):
            vectors = self.table(ids)
    -         return super().forward(vectors, vectors, vectors, ids != 0)[0][:, 0] + vectors[:, 0]
    +         return super().forward(vectors, vectors, vectors, ids == 0)[0][:, 0] + vectors[:, 0]
    model[0] = Reader(32, 2, batch_first=True)
    model[0].table = nn.Embedding(4, 32)
    """,
)
def padding_leak(run: RunView) -> Answer:
    outcome = run.progress.task.experiments.padding
    if outcome.result != MOVED:
        by_hand = "If it is given a mask, change what that hides and compare by hand."
        return experiments.not_found(run, outcome, by_hand, experiments.may_have_sequences(run))
    advice = run.words(
        keras="Make sure that the mask reaches that layer: convolutions, Flatten and a layer "
        "without supports_masking drop it. In an attention_mask, True marks what is attended to.",
        torch="Give that layer the mask, and check its sense: True hides a position in "
        "key_padding_mask, and keeps it in scaled_dot_product_attention. Pool only over what is "
        "shown, and give recurrent layers a packed sequence.",
    )
    return experiments.found(
        run,
        outcome,
        "Changing only the positions that the mask hides moves the other outputs",
        "So a prediction depends on how its example is padded.",
        advice,
        blame.ATTENTION | blame.CALL,
    )
