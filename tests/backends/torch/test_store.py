"""What passes through the job's key-value store, and what stays there."""

import json
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import tb_layerstats as ls
from tb_layerstats.backends.torch.ranks import mailboxes, store
from tests.support import Table, quiet, run_python


@pytest.fixture
def job(monkeypatch):
    """Connects one rank of a job. They all live in this process, and share `job.store`."""

    def connect(rank, ranks=2, restarts=0, node=0):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        monkeypatch.setenv("GROUP_RANK", str(node))
        monkeypatch.setattr(store, "rank", lambda: rank)
        monkeypatch.setattr(store, "world_size", lambda: ranks)
        monkeypatch.setattr(store, "_watches", Counter())
        (one := store.Ranks()).connect(["layer"])
        return one

    connect.store = dist.HashStore()
    monkeypatch.setattr(store.private, "default_store", lambda: connect.store)
    return connect


def test_the_first_rank_reads_255_others_at_once_and_deletes_what_it_has_read(job, monkeypatch):
    first, *others = (job(rank, 256) for rank in range(256))
    first.check_all_watch()
    for each in others:
        each.send(("loss", 1), each.rank)
    reads, multi_get = [], dist.Store.multi_get
    monkeypatch.setattr(dist.Store, "get", None)
    monkeypatch.setattr(dist.Store, "multi_get", lambda *a: reads.append(1) or multi_get(*a))
    assert first.receive(("loss", 1), 0) == list(range(1, 256))
    assert (len(reads), job.store.num_keys()) == (2, 256)


def test_what_comes_too_late_is_deleted_too_and_nothing_outlasts_the_first_rank(job, monkeypatch):
    monkeypatch.setattr(mailboxes, "_PIECE", 16)
    first, second = job(0), job(1)
    assert first.receive(("loss", 1), 0.01) is None
    for step in (1, 2):
        second.send(("loss", step), "piece" * step * 9)
    assert first.receive(("loss", 2), 0) == ["piece" * 18]
    assert job.store.num_keys() == 2
    second.send(("loss", 3), "unread")
    first.announce(4)
    first.close()
    second.send(("loss", 4), "unsent")
    assert job.store.num_keys() == 0


def test_a_rank_that_nobody_reads_stops_sending(job):
    second = job(1)
    for step in range(300):
        second.send(("loss", step), 0)
    assert job.store.num_keys() == 1 + 256


@pytest.mark.parametrize("node", [0, 1])
def test_a_dead_attempt_is_never_read_and_leaves_nothing(node, job):
    """The nodes of one attempt need not agree on how many restarts there have been."""
    first, second = job(0), job(1, node=node)
    for step in (1, 2):
        second.send(("loss", step), "dead")
        if node and step == 1:
            assert first.receive(("loss", 1), 0)
    first.announce(4)
    first = job(0, restarts=1)
    assert first.receive(("loss", 2), 0) is None
    second = job(1, restarts=1 - node, node=node)
    assert job.store.num_keys() == 2 and not second.was_announced(4)
    second.send(("loss", 2), "alive")
    assert first.receive(("loss", 2), 0) == ["alive"]


@pytest.mark.long
@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="the store cannot list its keys")
def test_torchrun_restarts_a_job_whose_keys_are_still_in_the_store(tmp_path):
    options = "--standalone", "--nproc-per-node=2", "--max-restarts=1"
    program = Path(__file__).parent / "programs/restarted.py"
    run_python("-m", "torch.distributed.run", *options, program, tmp_path)
    assert json.loads((tmp_path / "keys-0.json").read_text()) == [2, 0]
    table = Table(tmp_path / "1")
    assert table.over_time("weight_mean", "0", "weight") == {0: 2, 2: 2, 4: 2}
    assert table.traced("loss") == dict.fromkeys(range(1, 5), 1.5)


def llama_3_8b(mesh, narrowed):
    """Its 291 parameters, as one rank holds them. Matrices have fewer columns by that factor."""

    def layer(kind, *shape):
        with torch.device("meta"):
            module = kind(1, 1, False) if kind is nn.Linear else kind(*[1] * len(shape))
        local = torch.randn(shape[0] // mesh.size(), *(n // narrowed for n in shape[1:])) / 50
        module.weight = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)], run_check=False))
        return module

    block = [(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]
    matrices = [layer(nn.Linear, *shape) for shape in [*block * 32, (128256, 4096)]]
    scales = [layer(nn.RMSNorm, 4096) for _ in range(65)]
    return nn.ModuleList([layer(nn.Embedding, 128256, 4096), *matrices, *scales])


@pytest.mark.parametrize("narrowed", [32, pytest.param(1, marks=pytest.mark.long)])
def test_one_of_256_ranks_sends_under_100_kb_for_8_billion_parameters(
    narrowed, tmp_path, monkeypatch
):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    sent, send = [], store.Ranks.send

    def counted(ranks, topic, value):
        sent.append((topic[0], len(pickle.dumps((topic, value)))))
        send(ranks, topic, value)

    monkeypatch.setattr(store.Ranks, "send", counted)
    monkeypatch.setattr(store.Ranks, "all_watch", lambda _: True)
    dist.init_process_group("fake", rank=1, world_size=256, store=dist.HashStore())
    try:
        model = llama_3_8b(DeviceMesh("cpu", list(range(256))), narrowed)
        size = sum(each.numel() for each in model.parameters())
        assert size == pytest.approx(8.03e9 / narrowed, rel=0.01)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        with quiet(), ls.watch(model, tmp_path, schedule=ls.schedule.steps(2)):
            for _ in range(2):
                optimizer.zero_grad()
                shards = (each.to_local() for each in model.parameters())
                sum((each * torch.randn_like(each)).sum() for each in shards).backward()
                optimizer.step()
    finally:
        dist.destroy_process_group()
    start, measured = (size for kind, size in sent if kind == "shards")
    assert start < measured < 99_000
    assert sum(size for kind, size in sent if kind == "trace") < 2 * 1_500
