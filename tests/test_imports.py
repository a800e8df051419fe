"""TensorBoard loads the plugin at every start, and readers should not wait for TensorFlow."""

import pytest

import tb_layerstats as ls
from tests.support import ROOT, run_python

READING = f"""
import sys
import tb_layerstats as ls
import tb_layerstats.cli, tb_layerstats.plugin.routes
logs = {str(ROOT / "tests/fixtures/format-1")!r}
ls.read(logs), ls.diagnose(logs), ls.estimators.Adaptive()([1, 2], [0, 1]), ls.schedule.steps(1)
ls.figures.information_plane(logs), ls.report(logs)._repr_html_()
print(sorted({{"tensorflow", "keras", "torch", "matplotlib.pyplot"}} & set(sys.modules)))
"""
WATCHING = """
import sys, torch
import tb_layerstats as ls
model, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.randn(8, 2)
optimizer, finders = torch.optim.Adam(model.parameters()), list(sys.meta_path)
with ls.watch(model, sys.argv[1]) as recorder:
    torch.nn.functional.cross_entropy(model(x), torch.arange(8) % 2).backward()
    optimizer.step()
    recorder.record()
    heavy = {"tensorflow", "keras", "matplotlib", "networkx", "fsspec", "torch.export._trace"}
    assert not heavy & set(sys.modules), heavy & set(sys.modules)
    exported = torch.export.export(model, (x,), strict=True).module()
    start = sys.modules["torch.export._trace"]._export_to_torch_ir
assert sys.modules["torch.export._trace"]._export_to_torch_ir is start.__wrapped__
print(torch.equal(exported(x), model(x)), sys.meta_path == finders)
"""


def test_reading_imports_neither_tensorflow_nor_keras():
    assert run_python("-c", READING).strip() == "[]"


@pytest.mark.long
def test_watching_imports_nothing_heavy_and_a_later_export_works(tmp_path):
    pytest.importorskip("torch")
    assert run_python("-c", WATCHING, str(tmp_path)).split()[-2:] == ["True", "True"]


def test_every_public_name_loads():
    assert all(getattr(ls, name).__doc__ for name in dir(ls))
