"""One of two ranks. It trains in three ways, each time under `watch` and then without.

python parallel.py RANK FOLDER
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import tb_layerstats as ls
from tb_layerstats.attach.session import Session
from tb_layerstats.attach.torch import attached
from tests.backends.torch.loops import Unwatched, batches, train
from tests.backends.torch.programs.ranks import make, shard

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
warnings.filterwarnings("ignore")
warnings.filterwarnings("always", "tb_layerstats")
DATA = [(x.chunk(2)[rank], y.chunk(2)[rank]) for x, y in batches()]


def program(way, watch):
    model = make()
    if not rank:  # What one rank does alone must not make it decide otherwise.
        model(DATA[0][0])
    model = shard(model) if way == "sharded" else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    recorder = watch(model, folder / way)
    call = (lambda x: model.forward(x)) if way == "unheard" else model
    train(call, optimizer, F.cross_entropy, DATA)
    recorder.close()
    return [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()], optimizer


for way in "replicated", "sharded", "unheard":
    weights, _ = program(way, ls.watch)
    with attached(Session(str(folder / "found"), name=way)):
        found, optimizer = program(way, Unwatched)  # The last record reads the optimizer.
    assert found == weights
    dist.barrier()
dist.destroy_process_group()
