"""Much of an embedding's input is zeros at one end, and no layer masks them."""

import math

from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

PADDING = 0.25  # A smaller share of padding does little harm, and may be a real token.


@Rule(
    "Unmasked padding",
    stage="data",
    scope="task",
    severity="hint",
    example="""
    x = nn.functional.pad(torch.randint(1, 4, (640, 4)), (0, 4))
    y = x[:, 0] - 1
    class Reader(nn.GRU):
        def forward(self, vectors):
            return super().forward(vectors)[1][0]
    - table = nn.Embedding(4, 8)
    + table = nn.Embedding(4, 8, padding_idx=0)
    model, epochs = nn.Sequential(table, Reader(8, 32, batch_first=True), model[-1]), 3
    """,
)
def unmasked_padding(run: RunView) -> Answer:
    task = run.progress.task
    tables = [row for row in run.kernels if run.tensors[row].purpose == "embedding"]
    if not tables or task.masks or task.training.padding <= PADDING:
        return CLEAR
    if math.isnan(share := task.training.padding):
        return NotChecked("No sequences of integers were seen.", "Check the masking by hand.")
    advice = run.words(
        keras="Pass mask_zero=True to the Embedding.",
        torch="Use pack_padded_sequence, and padding_idx=0.",
    )
    evidence = f"{share:.0%} of the input looks like padding, and no layer masks it."
    return Found(evidence, advice, row=tables[0])
