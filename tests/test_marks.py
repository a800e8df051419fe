"""The benchmark of reports judges a finding's line by the marks in its programs."""

import linecache
from pathlib import Path

import pytest

from benchmarks.reports import marks


@pytest.mark.long
def test_a_value_is_followed_into_helpers_but_not_through_a_computation():
    pytest.importorskip("lightning")
    from benchmarks.reports.development.torch_optimizer import language_model_blows_up as report

    marked, uses = (
        {linecache.getline(str(path), number).strip() for path, number in lines}
        for lines in marks.lines_of(report.function)
    )
    assert marked == {"optimizer = sgd(model, 0.02 if fixed else 1.0)  # fault"}
    assert {
        "optimizer.step()",
        "return torch.optim.SGD(model.parameters(), rate, momentum=0.9)",
    } < uses
    assert not {"loss.backward()", "loss = criterion(model(x), y)"} & uses
    assert marks.judge(report.function, f"{Path(marks.__file__)}:1") == marks.WRONG
