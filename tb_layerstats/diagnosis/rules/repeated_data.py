"""Every rank trains on the same batches, or each batch comes several times in a row, once from each
of a loader's workers.

It is silent on ranks that hold different parts of a model, on one graph or grid that all ranks
share, on short epochs, and on a loop that takes several steps with a batch.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence import missing
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

FEWEST_BATCHES = 8  # Fewer show no pattern.
SAME_WEIGHTS = 1e-4  # Ranks whose weights differ by a smaller share of their norm hold one model.


@Rule(
    "Repeated batches",
    stage="data",
    scope="task",
    severity="warning",
    picture="batches",
    blames=blame.DATA,
    example="""
    torch.distributed.init_process_group("gloo")  # Start it with torchrun.
    + x, y = (each[torch.distributed.get_rank() :: 2] for each in (x, y))
    model = nn.parallel.DistributedDataParallel(model)
    validate = torch.distributed.barrier  # The ranks wait for each other after each epoch.
    """,
)
def repeated_data(run: RunView) -> Answer:
    if gap := missing.data(run):
        return gap
    batches, loop = run.progress.task.data.batches, run.progress.task.loop
    if batches.count < FEWEST_BATCHES:
        return NotChecked(f"Under {FEWEST_BATCHES} batches were seen.", missing.train_longer(run))
    is_one_model = batches.is_data_parallel or loop.ranks_apart < SAME_WEIGHTS
    if is_one_model and 0 < batches.alike_ranks == batches.ranks - 1:
        evidence = (
            f"In their first {batches.compared:,} batches, all {batches.ranks:,} ranks train on "
            "the same examples. They average equal gradients, so the others add nothing."
        )
        return Found(evidence, _for_ranks(run), int(run.steps[0]))
    if batches.times_in_a_row > 1:
        evidence = (
            f"Each of the first batches comes {batches.times_in_a_row} times in a row, as when "
            "every worker of a loader reads all of the data, or draws the same random numbers."
        )
        advice = run.words(
            keras="Give each worker or reader its own share of the data, and its own seed.",
            torch="Give each worker its own share of the data, and its own seed, by the id in "
            "torch.utils.data.get_worker_info().",
        )
        return Found(evidence, advice, int(run.steps[0]))
    if loop.ranks > 1 and (
        not batches.ranks or (batches.ranks > 1 and batches.compared < FEWEST_BATCHES)
    ):
        return NotChecked("The ranks' batches were not compared.", "Watch on every rank.")
    return CLEAR


def _for_ranks(run: RunView) -> str:
    return run.words(
        keras="Give each process its own share of the data.",
        torch="Give each rank its own share of the data, as DistributedSampler does. Where batches "
        "are drawn at random, add the rank to the seed.",
        transformers="Let the Trainer make the loader, or give each rank a share of the data.",
        lightning="Leave use_distributed_sampler=True in the Trainer, and split an iterable data "
        "set by global_rank.",
    )
