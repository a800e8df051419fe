"""A sample of another rank's weights differs from the first rank's.

It is silent on buffers and shards.
"""

from tb_layerstats.diagnosis import blame
from tb_layerstats.diagnosis.answer import CLEAR, Answer, Found, NotChecked
from tb_layerstats.diagnosis.evidence.numbers import number
from tb_layerstats.diagnosis.evidence.run import RunView
from tb_layerstats.diagnosis.rule import Rule

APART = 1e-4  # As a share of the weights' norm, this is far beyond rounding.


@Rule(
    "Ranks differ",
    stage="loop",
    scope="task",
    severity="error",
    picture="ranks",
    framework="torch",
    blames=blame.INPUTS,
    example="""
    torch.distributed.init_process_group("gloo")  # Start it with torchrun.
    x, y = (each[torch.distributed.get_rank() :: 2] for each in (x, y))
    wrapper = nn.parallel.DistributedDataParallel(model)
    def train_step(inputs, targets):
        optimizer.zero_grad()
    -     criterion(wrapper.module(inputs), targets).backward()
    +     criterion(wrapper(inputs), targets).backward()
        optimizer.step()
    validate = torch.distributed.barrier  # The ranks wait for each other after each epoch.
    """,
)
def ranks_differ(run: RunView) -> Answer:
    tasks = run.progress.tasks
    gaps = [(step, task.loop.ranks_apart) for step, task in tasks if task.loop.ranks_apart >= 0]
    if not gaps and run.progress.task.loop.ranks > 1:
        cure = "Unless they are shards, watch on every rank."
        return NotChecked("The ranks' weights were not compared.", cure)
    # Only the latest counts, since some loops average their ranks now and then.
    if not gaps or gaps[-1][1] < APART:
        return CLEAR
    evidence = (
        f"Another rank's weights differ from the first's by {number(gaps[-1][1])} of their norm. "
        "Each trains a model of its own."
    )
    advice = (
        "Call the DistributedDataParallel wrapper, not its .module, and leave no_sync() before "
        "each update's last backward pass."
    )
    return Found(evidence, advice, next(step for step, gap in gaps if gap >= APART))
