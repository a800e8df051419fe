"""The demo, and a few of the diagnosis benchmark's cases."""

import pytest

from benchmarks.diagnosis.pytorch import CASES, findings_of
from demo import char_transformer
from tests.support import Table, quiet

FURTHER = "deep_sigmoid", "negative_bias_cnn", "mlp"


@pytest.mark.parametrize(
    "name", ["detach", *(pytest.param(name, marks=pytest.mark.long) for name in FURTHER)]
)
def test_the_verdict_is_the_one_that_keras_gets(name, tmp_path):
    findings = findings_of(CASES[name], 1, tmp_path)
    assert CASES[name].accepts(findings), findings


def test_the_demo(tmp_path):
    with quiet():
        char_transformer.main(["--logdir", str(tmp_path), "--epochs", "1", "--characters", "4000"])
    assert Table(tmp_path).layers("val_average_precision") == ["next_letter"]
    assert "blocks/1/self_attn" in Table(tmp_path).layers("grad_snr")
