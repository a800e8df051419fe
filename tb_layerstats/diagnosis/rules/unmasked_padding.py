"""Over a quarter of an embedding's input is zeros at one end, and no layer masks them."""

import math

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence.advice import mask_the_padding
from tb_layerstats.diagnosis.evidence.recipe import PADDING
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule


@Rule(
    "Unmasked padding",
    stage="data",
    scope="task",
    severity="hint",
    picture="positions",
    blames=blame.LAYER,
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
    evidence = f"{share:.0%} of the input looks like padding, and no layer masks it."
    return Found(evidence, mask_the_padding(run), row=tables[0])
