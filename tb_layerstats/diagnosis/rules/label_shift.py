"""A model that reads tokens from left to right has its targets two or more places ahead, and none
one place ahead. It learns to skip, and its loss stays high.

It is silent on heads that predict several tokens, on copy tasks, and on forecasts of real values.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, MISLED, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import experiments, missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.outcomes import MOVED, STILL


@Rule(
    "Labels shifted too far",
    stage="data",
    scope="task",
    severity="error",
    picture="alignment",
    causes=MISLED,
    blames=blame.TARGETS,
    example="""
    text = torch.randint(1, 3, (640, 10)).cumsum(1).add(torch.randint(16, (640, 1))) % 16
    - x, y = text[:, :8], text[:, 2:]
    + x, y = text[:, :8], text[:, 1:9]
    class Writer(nn.GRU):
        def forward(self, vectors):
            return super().forward(vectors)[0]
    model = nn.Sequential(nn.Embedding(16, 8), Writer(8, 32, batch_first=True), nn.Linear(32, 16))
    class Loss(nn.CrossEntropyLoss):
        def forward(self, scores, targets):
            return super().forward(scores.transpose(1, 2), targets)
    criterion, epochs = Loss(), 1
    """,
)
def label_shift(run: RunView) -> Answer:
    task = run.progress.task
    if task.targets.calls and not task.targets.has_tokens:
        return CLEAR
    if gap := missing.targets(run):
        return gap
    shifts, outcome = task.targets.shifts, task.experiments.far_input
    if not shifts.ahead:
        return missing.EXACT_TARGETS if shifts.is_inexact else CLEAR
    if not shifts.is_declared and outcome.result != MOVED:
        reason = (
            "The targets lie ahead in an input, as in a copy task, and the model was not asked."
        )
        reason = f"{reason} {experiments.why_unknown(run, outcome)}".strip()
        unasked = NotChecked(reason, "Check the shift by hand.")
        return CLEAR if outcome.result == STILL else unasked
    evidence = (
        f"Each target is the input {shifts.ahead} places ahead, and none is the next one. The "
        "model learns to skip tokens."
    )
    advice = "Shift the targets once only. Look in the data, in the model and in the loss."
    if shifts.is_declared:
        advice = "The model shifts its labels by itself, so pass a copy of input_ids as labels."
    return Found(evidence, advice, is_certain=task.targets.are_shifts_settled)
