"""Two real processes give the numbers of one, and none of them waits for ever."""

import json
from pathlib import Path

import pytest
import torch

import tb_layerstats as ls
from tb_layerstats.core import variables
from tests.backends.torch import loops
from tests.backends.torch.programs import ranks
from tests.support import Table, start_python, summaries, traced


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The program itself asserts that every scenario ends with the unwatched weights."""
    folder = tmp_path_factory.mktemp("ranks")
    processes = [start_python(Path(ranks.__file__), rank, folder) for rank in (0, 1)]
    try:
        errors = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], [e[-3000:] for e in errors]
    ranks.run(lambda model: model, ls.watch, folder / "one")
    return folder


def said(folder, name, rank=0):
    return json.loads((folder / f"said-{rank}.json").read_text())[name]


def notes(folder, name):
    return " ".join(loops.records(folder / name)[-1].moment.notes)


def cells(folder, name, without=()):
    table = Table(folder / name).cells
    return {key: value for key, value in table.items() if not set(key) & set(without)}


@pytest.mark.parametrize("name", ["ddp", "ddp later"])
def test_data_parallel_ranks_give_the_numbers_of_one_process(folder, name):
    expected = cells(folder, "one", ["val_average_precision"])
    assert cells(folder, name) == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert loops.records(folder / name)[-1].moment.batch_size == loops.BATCH
    assert said(folder, name) == said(folder, name, 1) == []
    assert len(list((folder / name).rglob("*tfevents*"))) == 1


def test_shards_give_the_numbers_of_one_process(folder):
    whole = ["spectral_norm", "stable_rank"]
    expected = cells(folder, "one", ["output", "probe_size", "label_entropy", *whole])
    found = cells(folder, "fsdp", ["output", "probe_size"])
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert (loops.STEPS, "0", "output", "activation_std") in Table(folder / "fsdp")
    assert "a sharded model cannot run" in notes(folder, "fsdp")
    assert 0 < Table(folder / "fsdp")[loops.STEPS, "0", "weight", "epsilon_fraction"] < 1
    assert all(name in notes(folder, "fsdp") for name in whole)
    assert said(folder, "fsdp") == said(folder, "fsdp", 1) == []
    for tag in ("weights/0/weight", "gradients/0/weight"):
        assert summaries(folder / "fsdp")[".", tag][-1][1][:, 2].sum() == 6 * 7


@pytest.mark.parametrize("name", ranks.BUDGETS)
def test_shards_need_no_room_for_copies_on_any_rank(folder, name):
    model, table = ranks.wide(), Table(folder / name)
    truth, optimizer = loops.Truth(model), torch.optim.SGD(model.parameters(), 0.05)
    first = model[2].weight.double().norm().item()
    assert table[0, "2", "weight", "weight_norm"] == pytest.approx(first, rel=1e-5)
    for x, y in loops.batches():
        optimizer.zero_grad()
        heard = model[:3](x.chunk(2)[0]).std(correction=0).item()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        truth.note()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    found = {key[3]: table[key] for key in table.cells if key[:3] == (loops.STEPS, "2", "weight")}
    assert found["grad_std"] == pytest.approx(truth.gradients["2.weight"][-1].std(), rel=1e-4)
    assert table[loops.STEPS, "2", "output", "activation_std"] == pytest.approx(heard, rel=1e-4)
    assert found["grad_sketched"] and said(folder, name) == said(folder, name, 1) == []
    assert (variables.NO_ROOM in notes(folder, name)) == (name == "one has no room")
    if name == "one has no room":
        assert not found.keys() & {"grad_mean_norm", "grad_snr", "update_ratio"}
    else:
        truth.check(table, loops.STEPS, rel=0.02)


def test_under_ddp_only_the_first_rank_keeps_anything(folder):
    first, second = (said(folder, "peaks", rank) for rank in (0, 1))
    assert second[1] - second[0] < 10_000 < first[1] - first[0]


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_the_trace_is_that_of_one_process(folder, name):
    for statistic in ("loss", "grad_global_norm", "learning_rate"):
        expected = traced(folder / "one", statistic)
        assert len(expected) == 4
        assert traced(folder / name, statistic) == pytest.approx(expected, rel=1e-4)
    assert traced(folder / "fsdp alone", "grad_global_norm") == {}


@pytest.mark.parametrize("name", ["ddp spike", "fsdp spike"])
def test_a_leap_on_one_rank_makes_all_of_them_measure(folder, name):
    assert ("spike", 140) in [(f.rule, f.step) for f in ls.diagnose(folder / name)]
    table = Table(folder / name)
    extra = 7 * 32 + 4
    assert [step for step in table.steps if 128 < step < 232] == [extra]
    assert table[extra, "", "", "window"] == 4 and (extra, "", "", "logs/loss") in table
    assert list(table.traced("loss")) == list(range(1, 233))


def test_no_key_is_left_in_the_store(folder):
    assert said(folder, "keys") == []


def test_ranks_that_drift_apart_are_named(folder):
    assert "ranks_differ" in [finding.rule for finding in ls.diagnose(folder / "apart")]
    for name in ("ddp spike", "by hand"):
        assert "ranks_differ" not in [entry.rule for entry in ls.diagnose(folder / name)]


def test_a_lone_watcher_records_what_it_sees(folder):
    losses = ["logs/loss", "logs/val_loss", "val_average_precision"]
    expected = cells(folder, "one", losses)
    assert cells(folder, "ddp alone", losses) == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert "first rank's own" in notes(folder, "ddp alone")


@pytest.mark.parametrize("name", ["fsdp alone", "no reducing"])
def test_without_every_shard_there_is_a_note_and_no_number(folder, name):
    table = Table(folder / name)
    assert "not every rank" in notes(folder, name)
    assert not table.tensors("weight_norm") + table.tensors("grad_global_norm")
    assert table.tensors("logs/loss")


def test_ranks_on_different_schedules_do_not_wait_for_ever(folder):
    assert list(Table(folder / "out of step").over_time("weight_norm", "0", "weight")) == [0]
    assert "not every rank" in notes(folder, "out of step")


def test_a_rank_that_cannot_write_warns_once(folder):
    assert sum("broken" in each for each in said(folder, "no writing")) == 1


def test_gradients_that_the_loop_averages_are_absent(folder):
    assert "averaged over the ranks" in notes(folder, "by hand")
    assert not Table(folder / "by hand").tensors("grad_norm")


def test_sharding_after_watch_is_explained(folder):
    assert ["sharded after watch()" in each for each in said(folder, "fsdp later")] == [True]


def test_ranks_with_uneven_inputs_are_paired_by_the_steps_that_they_share(folder):
    first, second = (json.loads((folder / f"join-{rank}.json").read_text()) for rank in (0, 1))
    wanted = [
        (loss + theirs[at]) / 2 if at < len(theirs) else loss
        for own, theirs in zip(first, second, strict=True)
        for at, loss in enumerate(own)
    ]
    table = Table(folder / "join")
    assert table.traced("loss") == pytest.approx(dict(enumerate(wanted, 1)))
    assert table.tensors("grad_norm") and not ls.diagnose(folder / "join")
