"""What finding a PyTorch program's models does in processes of their own."""

import pytest

from tests.attach.commands import PROGRAMS
from tests.support import Table, run_python, start_python

pytestmark = pytest.mark.long
pytest.importorskip("torch")


def test_all_ranks_find_the_same_model(tmp_path):
    processes = [start_python(PROGRAMS / "parallel.py", rank, tmp_path) for rank in (0, 1)]
    try:
        errors = [process.communicate(timeout=240)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    assert "UserWarning" not in "".join(errors)
    ways = ["replicated", "sharded", "unheard"]
    assert sorted(each.name for each in (tmp_path / "found").iterdir()) == ways
    for way in ways:
        found, watched = Table(tmp_path / "found" / way), Table(tmp_path / way)
        assert found.cells == pytest.approx(watched.cells, nan_ok=True), way
        assert found.traced("loss") == watched.traced("loss")


INFERENCE = """
import sys, torch, tb_layerstats as ls
before = set(sys.modules)
ls.auto(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
for step in range(3):
    model(torch.ones(2))
model.eval()
for step in range(3):
    model(torch.ones(2, requires_grad=True)).sum().backward()
heavy = {"torch._dynamo", "tb_layerstats.core", "lightning", "transformers", "numpy.random"}
print(heavy & set(sys.modules) - before)
"""


def test_a_process_that_never_trains_imports_no_watcher(tmp_path):
    assert run_python("-c", INFERENCE, tmp_path) == "set()\n"
    assert not list(tmp_path.iterdir())
