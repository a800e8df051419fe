"""A few of the benchmark's models, really trained. `python -m benchmarks.diagnosis` has all."""

import pytest

import tb_layerstats as ls

SICK = [
    pytest.param("small_init", marks=pytest.mark.long),
    "adam_too_fast",
    "stop_gradient",
    "log_of_zero",
    "nan_in_data",
]
HEALTHY = [pytest.param("decay_to_zero", marks=pytest.mark.long), "few_steps"]


@pytest.mark.filterwarnings("ignore:tb_layerstats")
@pytest.mark.parametrize("name", [*SICK, *HEALTHY])
def test_the_fault_is_named_once_at_its_layer(name, tmp_path):
    from benchmarks.diagnosis import healthy, sick  # These import Keras.

    case = (sick.CASES | healthy.CASES)[name]
    case.run(tmp_path, seed=1)
    findings = ls.diagnose(tmp_path)
    assert case.accepts(findings), findings
    assert all(finding.run == "train" for finding in findings)
