"""Two ranks of one job. With `restart`, the first attempt fails after it has trained."""

import os
import sys
from pathlib import Path

import small
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{attempt}", rank=rank, world_size=2)
print("rank", rank, "begins")
if "restart" in sys.argv:
    small.train(wrap=DistributedDataParallel, checkpoint=Path(f"{rank}.pt"))
    dist.barrier()
    sys.exit(attempt == "0" and rank == 0)
small.train(steps=10**6, is_broken=True, wrap=DistributedDataParallel, checkpoint=Path("saved"))
