"""Each of the first steps trains on the same small batch. That is a good test of a model, and a bug
if it is left in.

It is silent on full batches of a larger set, on epochs of one step, and on one graph.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

SMALL = 64  # A larger batch that always returns is likely to be the whole training set.
SMALL_BESIDE_VALIDATION = 128  # Up to this size it is not, if validation has more examples.
FEWEST_BATCHES = 24  # A loop may take fewer steps with one batch on purpose.


@Rule(
    "Always the same batch",
    stage="data",
    scope="task",
    severity="hint",
    picture="batches",
    blames=blame.DATA,
    example="""
    - x, y = x[:32].repeat(20, 1), y[:32].repeat(20)
    """,
)
def one_batch(run: RunView) -> Answer:
    if gap := missing.data(run):
        return gap
    task = run.progress.task
    batches = task.data.batches
    if not (batches.are_all_alike and batches.distinct > 1 and batches.count >= FEWEST_BATCHES):
        return CLEAR
    is_epoch = run.history.epochs[-1] - run.history.epochs[0] >= run.length - 1
    is_part = batches.size <= min(SMALL_BESIDE_VALIDATION, task.data.overlap.examples - 1)
    if task.loop.has_rollouts or not (is_part or (batches.size <= SMALL and not is_epoch)):
        return CLEAR
    evidence = f"Each of the first {batches.count:,} batches has the same {batches.size} examples."
    how = run.words(
        keras="a generator that starts afresh for each batch, or a take(1)",
        torch="a next(iter(loader)) inside the loop, or a seed that is set at each step",
        lightning="overfit_batches= in the Trainer, or a seed that is set at each step",
    )
    advice = f"Unless they are all of the data, look for {how}."
    return Found(evidence, advice, int(run.steps[0]))
