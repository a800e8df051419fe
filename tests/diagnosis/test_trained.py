"""A few of the benchmark's models, really trained. `python -m benchmarks.diagnosis` has all."""

import pytest

import tb_layerstats as ls
from benchmarks.diagnosis import healthy, sick

SICK = ["small_init", "adam_too_fast", "stop_gradient", "log_of_zero", "nan_in_data"]
CASES = [*map(sick.CASES.get, SICK), *map(healthy.CASES.get, ["decay_to_zero", "few_steps"])]


@pytest.mark.filterwarnings("ignore:tb_layerstats")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_fault_is_named_once_at_its_layer(case, tmp_path):
    case.run(tmp_path, seed=1)
    findings = ls.diagnose(tmp_path)
    assert case.accepts(findings), findings
    assert all(finding.run == "train" for finding in findings)
