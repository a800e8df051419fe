"""Run by torchrun with two ranks. In the first attempt, they die with keys in the store.

restarted.py FOLDER
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tb_layerstats as ls
from tb_layerstats.backends.torch import private
from tests.backends.torch.loops import batches
from tests.backends.torch.programs.ranks import make, shard


def main(folder):
    attempt, rank = (int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK"))
    store, *_ = next(dist.rendezvous("env://"))
    # Gloo would itself read the dead attempt's addresses, so it gets keys of its own.
    own = dist.PrefixStore(str(attempt), store)
    dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
    private.default_store = lambda: store
    model = shard(make())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(attempt + 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def keys():
        dist.barrier()
        found = [key for key in store.list_keys() if "tb_layerstats" in key]
        dist.barrier()
        return found

    # The second rank sends parts that the first will not ask for before it dies.
    period = 2 if rank or attempt else 1000
    with ls.watch(model, folder / str(attempt), schedule=ls.schedule.steps(period)):
        counts = [len(keys())]
        for x, _ in batches():
            optimizer.zero_grad()
            (model(x).sum() * 0 + attempt + rank).backward()
            optimizer.step()
        if not attempt:
            assert len(keys()) > 2
            os._exit(1)
    counts.append(len(keys()))
    (folder / f"keys-{rank}.json").write_text(json.dumps(counts))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
