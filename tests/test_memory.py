import sys

import pytest

from tb_layerstats import memory
from tb_layerstats.memory import HOST, Memory, Usage, host_usage

GB = 10**9
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of its limits")


@pytest.mark.parametrize(
    ("peak", "free", "budget"),
    [(GB, 9 * GB, 64_000_000), (40 * GB, 40 * GB, 2 * GB), (79 * GB, GB, GB // 2), (GB, -5, 0)],
)
def test_the_budget_of_an_accelerator(peak, free, budget):
    found = Memory(lambda device: Usage(peak // 2, peak, free))
    assert found.budget("gpu") == 0
    found.has_updated = True
    assert found.budget("gpu") == budget
    assert peak // 2 <= found.room("gpu") <= peak // 2 + budget


def test_only_training_moves_the_peak():
    usage = {"gpu": Usage(GB, 40 * GB)}
    found = Memory(usage.get)
    found.has_updated, budgets = True, []
    with found.measuring():
        budgets.append(found.budget("gpu"))
        usage["gpu"] = Usage(GB, 42 * GB)
    budgets.append(found.budget("gpu"))
    for peak in (GB, 60 * GB):  # The program resets the counter, and later takes a longer batch.
        usage["gpu"] = Usage(GB, peak)
        budgets.append(found.budget("gpu"))
    assert budgets == [2 * GB, 2 * GB, 2 * GB, 3 * GB]


@on_linux
def test_the_limit_of_a_group_above_ours_counts(tmp_path, monkeypatch):
    (tmp_path / "job" / "task").mkdir(parents=True)
    files = {
        "own": "0::/job/task\n",
        "job/task/memory.max": "max\n",
        "job/memory.max": f"{GB}\n",
        "job/memory.stat": f"anon {GB - 30_000_000}\nfile {GB}\nshmem 10000000\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "host_usage", host_usage)
    in_use, peak, free = host_usage()
    assert 0 < in_use <= peak and free + peak - in_use == 20_000_000
    assert 0 < Memory().budget(HOST) <= 10_000_000
