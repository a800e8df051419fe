"""A model that generates tokens trains on padded rows, and does not learn to stop. Its end token is
never a target, or is missing from most of the longest rows while the shorter ones have it.

The end token is the one in the model's configuration, or else that in which the shorter rows end.
It is silent on packed text, on answers of one fixed length, and where only a few rows are cut off.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule
from tb_layerstats.task.targets.summary import Endings
from tb_layerstats.words import listed

FEWEST_ROWS = 32  # Fewer rows may lack it by chance.
PADDED = 0.1  # Packed text has a padded row now and then.
CUT_OFF = 0.2  # Most data has a few rows that are too long, and they do no harm.
USUAL = 0.9  # The shorter rows have the end token if this share of them does.
UNREAD = 0.2  # Where more rows end in a target that cannot be read, rewards weigh them.


@Rule(
    "No end token",
    stage="data",
    scope="task",
    severity="warning",
    picture="endings",
    blames=blame.TARGETS,
    example="""
    text = torch.randint(1, 3, (640, 12)).cumsum(1) % 14 + 2
    ends = torch.randint(4, 12, (640, 1))
    text = text.where(torch.arange(12) < ends, 0).scatter(1, ends, 1)
    - text = text[:, :8]
    + # Rows are kept whole, with their end token.
    x, y = text[:, :-1], text[:, 1:]
    model = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16))
    class Loss(nn.CrossEntropyLoss):
        def forward(self, scores, targets):
            return super().forward(scores.transpose(1, 2), targets)
    criterion, epochs = Loss(ignore_index=0), 1
    """,
)
def end_token(run: RunView) -> Answer:
    targets = run.progress.task.targets
    ends = targets.endings
    if not (ends.rows or ends.unknown):
        return CLEAR if targets.calls and not targets.has_tokens else missing.targets(run) or CLEAR
    if ends.unknown > UNREAD * (ends.rows + ends.unknown):
        reason = (
            "The loss weighs rows by rewards, or smooths their labels, so their ends are unknown."
        )
        return NotChecked(reason, "Look at the labels of a batch by hand.")
    if ends.padded < PADDED * ends.rows:
        return CLEAR
    if ends.rows < FEWEST_ROWS:
        return NotChecked(f"Under {FEWEST_ROWS} rows were seen.", missing.train_longer(run))
    words = _never(ends) or _cut_off(ends)
    return Found(*words, is_certain=targets.is_complete) if words else CLEAR


def _never(ends: Endings) -> tuple[str, str] | None:
    """Rows may have an end of their own, which the configuration has not been told of."""
    is_masked = 2 * ends.masked > ends.padded and (ends.has_own_end or not ends.ended)
    if not (ends.tokens and ends.counts_vary) or (ends.ended and not is_masked):
        return None
    evidence = (
        f"The end token ({listed(list(map(str, ends.tokens)), 3)}) is a target in none of "
        f"{ends.rows:,} rows, so the model does not learn to stop."
    )
    if not is_masked:
        return evidence, (
            "Append it to each example. Many tokenizers do not. If your data ends in another "
            "token, or need not end, say so in the configuration's eos_token_id."
        )
    advice = (
        "Give padding a token of its own, or ignore labels by the attention mask and not by their "
        "value. Check that each example ends in the end token."
    )
    return f"{evidence} It follows the last target, and is ignored like padding.", advice


def _cut_off(ends: Endings) -> tuple[str, str] | None:
    shorter, lacking = ends.rows - ends.longest, ends.longest - ends.longest_ended
    if ends.ended - ends.longest_ended < USUAL * shorter or 2 * lacking <= ends.longest:
        return None
    if lacking < CUT_OFF * ends.rows:
        return None
    evidence = (
        f"Of {ends.rows:,} rows, {lacking:,} have the greatest length and no end token, while the "
        "shorter ones have it. They were cut off, so the model does not learn to end a long one."
    )
    return evidence, "Raise the greatest length, or drop the rows that exceed it."
